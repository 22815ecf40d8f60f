"""Generate text from a model.

python sample.py                                   the newest run under out/
python sample.py --out_dir=RUN --start="Once"      a given run, from a prompt
python sample.py --init_from=MODEL --chat=True     a hub id or a folder, in conversation
"""

import harness  # noqa: F401 (sets thread defaults, so it comes before torch)

# isort: split
import codecs
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from harness.checkpoints.models import chosen_model
from harness.devices import autocast, pick_device, pick_dtype
from harness.errors import RunError, UserError, note, run_command
from harness.settings import Config
from harness.settings.cli import parse_args
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import chat_prompt
from model import Cache, Transformer, load_model

Agree = Callable[[Tensor], Tensor]  # sees each draw: processes that sample together must all go on with the same one


def draw(logits: Tensor, cfg: Config, generator: torch.Generator) -> Tensor:
    """One token from each row of (B, V) logits."""
    if cfg.temperature == 0:
        return logits.argmax(dim=1)
    logits, ids = logits.topk(min(cfg.top_k or logits.size(1), logits.size(1)))  # the likeliest first
    probs = ((logits - logits[:, :1]) / max(cfg.temperature, 1e-30)).softmax(dim=1)
    if cfg.top_p < 1:
        probs[probs.cumsum(dim=1) - probs >= cfg.top_p] = 0
    return ids.gather(1, torch.multinomial(probs, 1, generator=generator))[:, 0]


@torch.no_grad()
def generate(
    model: Transformer,
    prompt: list[int],
    cfg: Config,
    generator: torch.Generator,
    vocab_size: int,
    count: int = 1,
    agree: Agree = torch.clone,
) -> Iterator[list[int]]:
    """Yield the next token of each of `count` samples, max_new_tokens times. Ids from `vocab_size` on are padding."""
    context = model.reach()
    tokens = unread = torch.tensor([prompt[-context:]] * count, device=generator.device)
    cache = Cache(min(context, len(prompt) + cfg.max_new_tokens))
    for _ in range(cfg.max_new_tokens):
        if cache.position == context:  # full: read the latest three quarters afresh, which makes room for a while
            tokens = unread = tokens[:, -(context - context // 4) :]
            cache = Cache(context)
        logits = model(unread, cache=cache, keep=(slice(None), -1))[:, :vocab_size]
        if not logits.sum().isfinite():
            raise RunError("the model's logits are not finite.\nUse an earlier checkpoint, or --dtype=float32.")
        unread = agree(draw(logits, cfg, generator))[:, None]
        tokens = torch.cat([tokens, unread], dim=1)
        yield unread[:, 0].tolist()


def continue_text(
    model: Transformer,
    tokenizer: Tokenizer,
    prompt: list[int],
    cfg: Config,
    generator: torch.Generator,
    count: int = 1,
    agree: Agree = torch.clone,
) -> Iterator[list[str]]:
    """Yield what each sample gains, in whole characters, until all have reached an end marker."""
    decoders, going = [tokenizer.decoder() for _ in range(count)], [True] * count
    for decoder in decoders:
        for token in prompt[-8:]:  # some tokenizers drop the space that starts a text, so this must not be the start
            decoder.step(token)
    for tokens in generate(model, prompt, cfg, generator, tokenizer.vocab_size, count, agree):
        going = [alive and token not in tokenizer.stop_ids for alive, token in zip(going, tokens, strict=True)]
        if not any(going):
            break
        yield [
            decoder.step(token) if alive else "" for decoder, token, alive in zip(decoders, tokens, going, strict=True)
        ]
    yield [decoder.flush() for decoder in decoders]


def show(samples: Iterator[list[str]], start: str = "") -> str:
    """Print the first sample as it comes, and the others, drawn in the same batch, after it. Return the first."""
    print(start, end="", flush=True)
    gains = []
    for gain in samples:
        print(gain[0], end="", flush=True)
        gains.append(gain)
    first, *others = ("".join(pieces) for pieces in zip(*gains, strict=True))
    print("".join(f"\n{'-' * 15}\n{start}{text}" for text in others), flush=True)
    return first


def converse(model: Transformer, tokenizer: Tokenizer, cfg: Config, generator: torch.Generator) -> None:
    """Answer each line of standard input, remembering the conversation."""
    messages: list[dict[str, str]] = []
    typed = sys.stdin.isatty()
    while True:
        print("> " * typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if not line.strip():
            continue
        try:
            tokenizer.encode(line.strip(), strict=True)
        except UserError as error:
            if not typed:
                raise
            note(f"error: {error}")
            continue
        messages.append({"role": "user", "content": line.strip()})
        room = model.config.block_size - min(cfg.max_new_tokens, model.config.block_size // 4)
        while len(prompt := chat_prompt(tokenizer, messages)) > room and len(messages) > 1:
            del messages[:2]  # forget the oldest exchange whole
        answer = show(continue_text(model, tokenizer, prompt, cfg, generator))
        messages.append({"role": "assistant", "content": answer})


def read_start(start: str, encoding: str | None) -> str:
    if not start.startswith("FILE:"):
        return start
    path = Path(start.removeprefix("FILE:")).expanduser()
    try:
        wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding or ("utf-16" if wide else "utf-8-sig"))
    except (OSError, UnicodeError, LookupError) as error:
        raise UserError(
            f"cannot read the prompt in {path}: {error}.\nCheck the path, or pass its --encoding."
        ) from None


def main() -> None:
    cfg = parse_args(about=__doc__, sections=["out_dir", "init_from", "seed", "device", "dtype", "Sampling"])
    device = pick_device(cfg.device)
    dtype, start = pick_dtype(cfg.dtype, device), read_start(cfg.start, cfg.encoding)
    saved = chosen_model(cfg)
    tokenizer = saved.tokenizer()
    prompt = tokenizer.encode_prompt(start)  # before the weights load, since it may refuse a character
    model = load_model(saved, device, dtype)
    generator = torch.Generator(device).manual_seed(cfg.seed)
    with autocast(device, dtype):
        if cfg.chat and not start:
            converse(model, tokenizer, cfg, generator)
            return
        if cfg.chat:
            prompt, start = chat_prompt(tokenizer, [{"role": "user", "content": start}]), ""
        show(continue_text(model, tokenizer, prompt, cfg, generator, cfg.num_samples), start)


if __name__ == "__main__":
    run_command(main)
