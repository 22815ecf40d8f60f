"""Generate text from a model.

python sample.py                        the newest run under out/
python sample.py RUN --start="Once"     a run, checkpoint, model folder or hub id, from a prompt
python sample.py MODEL --chat=True      in conversation
"""

from harness import compat  # harness sets thread defaults, so it comes before torch

# isort: split
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import chosen_model
from harness.devices import autocast, pick_device, pick_dtype
from harness.encoding import read_text_file
from harness.errors import RunError, UserError, note, printable, run_command
from harness.frozen import quantize
from harness.scoring import Device, score_text
from harness.settings import Config
from harness.settings.cli import checked_flags, parse_args
from harness.settings.defaults import window_for
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import chat_prompt
from model import Cache, ModelConfig, Transformer

Broadcast = Callable[[Tensor], Tensor]  # processes that sample together must all go on with the same tokens
Messages = list[dict[str, Any]]  # each has a role and a content


def sample_next(logits: Tensor, cfg: Config, generator: torch.Generator) -> Tensor:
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
    agree: Broadcast = torch.clone,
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
        chosen = agree(sample_next(logits.nan_to_num(), cfg, generator).where(logits.sum().isfinite(), -1))
        if -1 in (ids := chosen.tolist()):  # the one wait for the GPU
            raise RunError("the model's logits are not finite.\nUse an earlier checkpoint, or --dtype=float32.")
        tokens = torch.cat([tokens, unread := chosen[:, None]], dim=1)
        yield ids


def continue_text(
    model: Transformer,
    tokenizer: Tokenizer,
    prompt: list[int],
    cfg: Config,
    generator: torch.Generator,
    count: int = 1,
    agree: Broadcast = torch.clone,
) -> Iterator[list[str]]:
    """Yield each sample's new text, in whole characters, until all have reached a stop token."""
    decoders, going = [tokenizer.decoder() for _ in range(count)], [True] * count
    for decoder in decoders:
        for token in prompt[-8:]:  # some tokenizers drop the space that starts a text, so this must not be the start
            decoder.step(token)
    for tokens in generate(model, prompt, cfg, generator, tokenizer.vocab_size, count, agree):
        going = [alive and token not in tokenizer.stop_ids for alive, token in zip(going, tokens, strict=True)]
        if not any(going):
            break
        yield [decoders[i].step(tokens[i]) if going[i] else "" for i in range(count)]
    yield [decoder.flush() for decoder in decoders]


def load_model(saved: SavedModel, device: Device = "cpu", dtype: torch.dtype = torch.float32) -> Transformer:
    """A saved model, ready to be sampled or scored."""
    model = Transformer(ModelConfig(**saved.model_settings()), init=False)
    if model.config.quantize:
        quantize(model, saved, device, dtype)
    saved.fill(model, model.blanks(), device, dtype)
    return model.eval()


class LanguageModel:
    """What `load` returns. Each method takes settings, such as temperature=0, for that call."""

    def __init__(self, cfg: Config, saved: SavedModel | None = None) -> None:
        self.cfg, self.device, saved = cfg, pick_device(cfg.device), saved or chosen_model(cfg)
        self.dtype, self.tokenizer = pick_dtype(cfg.dtype, self.device), saved.tokenizer()
        saved.settings |= {"quantize": cfg.quantize} if cfg.quantize else {}
        self.model = load_model(saved, self.device, self.dtype)
        self.generator = torch.Generator(self.device).manual_seed(cfg.seed)

    def stream(self, ids: list[int], count: int = 1, **settings: Any) -> Iterator[list[str]]:
        cfg = replace(self.cfg, **checked_flags(settings))
        if "seed" in settings:
            self.generator.manual_seed(cfg.seed)
        with autocast(self.device, self.dtype):
            yield from continue_text(self.model, self.tokenizer, ids, cfg, self.generator, count)

    def generate(self, prompt: str = "", **settings: Any) -> str:
        """The continuation, without the prompt."""
        return "".join(deltas[0] for deltas in self.stream(self.tokenizer.encode_prompt(prompt), **settings))

    def chat(self, messages: str | Messages, system: str | None = None, **settings: Any) -> str:
        """The answer to one turn of the user's, or to a conversation."""
        ids = chat_prompt(self.tokenizer, conversation(messages, system or self.cfg.system))
        return "".join(deltas[0] for deltas in self.stream(ids, **settings))

    def score(self, text: str, **settings: Any) -> dict[str, Any]:
        """loss, perplexity, bpb and tokens, as tools.evaluate prints them."""
        cfg = replace(self.cfg, **checked_flags(settings))
        window = window_for(cfg.block_size, vars(self.model.config))
        with autocast(self.device, self.dtype):
            return score_text(self.model, self.tokenizer, text, window, self.device, cfg.batch_size)


def load(model: str | Path | None = None, **settings: Any) -> LanguageModel:
    """A run, checkpoint, model folder, export or hub id; unset, the newest run under out/."""
    return LanguageModel(Config(**checked_flags(settings | ({"init_from": model} if model else {}))))


def show(samples: Iterator[list[str]], start: str = "") -> str:
    """Print the first sample as it comes, and the others, drawn in the same batch, after it. Return the first."""
    print(printable(start), end="", flush=True)
    steps = []
    for deltas in samples:
        print(printable(deltas[0]), end="", flush=True)
        steps.append(deltas)
    first, *others = ("".join(pieces) for pieces in zip(*steps, strict=True))
    print(printable("".join(f"\n{'-' * 15}\n{start}{text}" for text in others)), flush=True)
    return first


def converse(model: Transformer, tokenizer: Tokenizer, cfg: Config, generator: torch.Generator) -> None:
    """Answer each line of standard input, remembering the conversation."""
    messages: Messages = []
    typed = sys.stdin.isatty()
    while True:
        print("> " * typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if not line.strip():
            continue
        try:
            tokenizer.check(line.strip())
        except UserError as error:
            if not typed:
                raise
            note(f"error: {error}")
            continue
        messages.append({"role": "user", "content": line.strip()})
        room = model.config.block_size - min(cfg.max_new_tokens, model.config.block_size // 4)
        while len(prompt := chat_prompt(tokenizer, conversation(messages, cfg.system))) > room and len(messages) > 1:
            del messages[:2]  # forget the oldest exchange whole
        answer = show(continue_text(model, tokenizer, prompt, cfg, generator))
        messages.append({"role": "assistant", "content": answer})


def conversation(messages: str | Messages, system: str | None) -> Messages:
    """A text is one turn of the user's. The system prompt goes first, in place of any that is there."""
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    if not turns or not all(isinstance(turn, dict) and turn.keys() >= {"role", "content"} for turn in turns):
        raise UserError('these are not messages.\nGive a text, or a list of {"role": ..., "content": ...}.')
    return [{"role": "system", "content": system}, *turns[turns[0]["role"] == "system" :]] if system else turns


def read_start(start: str, encoding: str | None) -> str:
    return read_text_file(Path(start[5:]).expanduser(), encoding) if start.startswith("FILE:") else start


def main() -> None:
    common = "start num_samples max_new_tokens temperature top_k top_p chat system seed init_from out_dir device dtype"
    cfg = parse_args(about=__doc__, sections=common.split(), takes_model=True)
    start, loaded = read_start(cfg.start, cfg.encoding), LanguageModel(cfg)
    if not (cfg.chat or cfg.system):
        show(loaded.stream(loaded.tokenizer.encode_prompt(start), cfg.num_samples), start)
    elif start:
        show(loaded.stream(chat_prompt(loaded.tokenizer, conversation(start, cfg.system)), cfg.num_samples))
    else:
        with autocast(loaded.device, loaded.dtype):
            converse(loaded.model, loaded.tokenizer, cfg, loaded.generator)


compat.keep_old_names(globals())
if __name__ == "__main__":
    run_command(main)
