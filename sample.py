"""Generate text from a model.

python sample.py                        the newest run under out/
python sample.py RUN --start="Once"     a run, checkpoint, model folder or hub id, from a prompt
python sample.py MODEL --chat=True      in conversation
"""

import harness  # noqa: F401 (it sets the threads' defaults, so it comes before torch)

# isort: split
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor

from harness import devices, lora
from harness.checkpoints.adapters import AdaptedModel
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.loading import load_for_inference
from harness.checkpoints.models import chosen_model
from harness.checkpoints.probe import check_same_code
from harness.decoding import speed_up_decoding
from harness.encoding import read_text_file
from harness.errors import RunError, UserError, note, printable, run_command
from harness.files import Json
from harness.fused_loss import FusedLoss
from harness.hf.target import ExportSettings, check_target, export
from harness.scoring import encode_chats, score_rows, score_text
from harness.settings import MachineSettings, ModelChoice, SamplingSettings, Size
from harness.settings.checks import check_context
from harness.settings.cli import check_call, command_table, parse_command, read_given_and_model, stack
from harness.settings.defaults import sampling_defaults
from harness.settings.schema import pick
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import chat_prompt
from model import Cache, ModelConfig, Transformer, loss_terms

Messages = list[Json]  # each has a role and a content


# ---- Generating ----


class Sample:
    """Turns one sample's tokens into text as they come, up to a stop token or one of the `stop` texts."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: list[str]) -> None:
        self.stop_ids = tokenizer.stop_ids
        self.stop = [text for text in stop if text]
        self.stopped = False
        self.held = ""  # the latest characters, which may yet turn out to begin a `stop`
        self.decoder = tokenizer.decoder()
        for token in prompt[-8:]:  # some tokenizers drop the space that starts a text, so this must not be the start
            self.decoder.step(token)

    def add(self, token: int) -> str:
        """Returns the text that this token makes certain."""
        if self.stopped or token in self.stop_ids:
            self.stopped = True
            return ""
        text = self.held + self.decoder.step(token)
        ends = [text.index(stop) for stop in self.stop if stop in text]
        if ends:
            self.stopped = True
            self.held = ""
            self.decoder.flush()
            return text[: min(ends)]
        longest = max(map(len, self.stop), default=1)
        certain = max(0, len(text) - (longest - 1))
        self.held = text[certain:]
        return text[:certain]

    def rest(self) -> str:
        return self.held + self.decoder.flush()


@dataclass
class Sampler:
    """Draws text from a model. The caller sets eval mode and autocast, as `devices.inference` does."""

    model: Transformer
    tokenizer: Tokenizer
    cfg: SamplingSettings
    generator: torch.Generator
    broadcast: Callable[[Tensor], Tensor] = torch.clone  # processes that sample together must draw the same tokens

    def pick_tokens(self, logits: Tensor, context: Tensor) -> Tensor:
        """Returns one token for each row of (B, V) logits, which follow the (B, T) tokens of `context`."""
        cfg = self.cfg
        if cfg.repetition_penalty != 1:  # as in CTRL (Keskar et al., 2019)
            seen = logits.gather(1, context)
            lowered = torch.where(seen > 0, seen / cfg.repetition_penalty, seen * cfg.repetition_penalty)
            logits = logits.scatter(1, context, lowered)
        if cfg.temperature == 0:
            return logits.argmax(dim=1)
        vocab_size = logits.size(1)
        logits, ids = logits.topk(min(cfg.top_k or vocab_size, vocab_size))  # the likeliest first
        logits = logits - logits[:, :1]  # or a tiny temperature would overflow them
        probs = (logits / max(cfg.temperature, 1e-30)).softmax(dim=1)
        if cfg.top_p < 1:
            likelier = probs.cumsum(dim=1) - probs
            probs[likelier >= cfg.top_p] = 0
        if cfg.min_p:
            probs[probs < cfg.min_p * probs[:, :1]] = 0
        choice = torch.multinomial(probs, 1, generator=self.generator)
        return ids.gather(1, choice)[:, 0]

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int = 1) -> Iterator[list[int]]:
        """Yields the next token of each of `count` samples, max_new_tokens times."""
        context = longest_context(self.model.config)
        tokens = torch.tensor([prompt[-context:]] * count, device=self.generator.device)  # (count, T)
        unread = tokens  # those that the cache does not hold yet
        cache = Cache(capacity=min(context, len(prompt) + self.cfg.max_new_tokens))
        last_position = (slice(None), -1)

        for _ in range(self.cfg.max_new_tokens):
            if cache.position == context:  # full: read the latest three quarters afresh, which makes room for a while
                tokens = tokens[:, -(context - context // 4) :]
                unread = tokens
                cache = Cache(capacity=context)
            logits = self.model(unread, cache=cache, keep=last_position)
            logits = logits[:, : self.tokenizer.vocab_size]  # any rows after those are padding

            # Logits that are not finite are marked by token -1, so that the host waits for a GPU only once a token.
            picked = self.pick_tokens(logits.nan_to_num(), tokens)
            picked = self.broadcast(picked.where(logits.sum().isfinite(), -1))
            ids = picked.tolist()
            if -1 in ids:
                raise RunError("the model's logits are not finite.\nUse an earlier checkpoint, or --dtype=float32.")
            yield ids
            unread = picked[:, None]
            tokens = torch.cat([tokens, unread], dim=1)

    def stream(self, prompt: list[int], count: int = 1, is_reply: bool = False) -> Iterator[list[str]]:
        """Yields each sample's next piece of text, in whole characters, until all have stopped."""
        samples = [Sample(self.tokenizer, prompt, self.cfg.stop) for _ in range(count)]
        for tokens in self.generate(prompt, count):
            yield [sample.add(token) for sample, token in zip(samples, tokens, strict=True)]
            if all(sample.stopped for sample in samples):
                break
        yield [sample.rest() for sample in samples]
        if is_reply and not all(sample.stopped for sample in samples):
            note(f"\n[the reply was cut short, at max_new_tokens={self.cfg.max_new_tokens}]")

    def complete(self, prompt: list[int], count: int = 1, is_reply: bool = False) -> list[str]:
        """Returns the samples, without their prompt."""
        steps = list(self.stream(prompt, count, is_reply))
        return ["".join(pieces) for pieces in zip(*steps, strict=True)]

    def encode_chat(self, messages: str | Messages) -> list[int]:
        """Returns the prompt that asks for the next answer. A text is one turn of the user's."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else checked_messages(messages)
        if self.cfg.system:  # it takes the place of any that is there
            if turns[0]["role"] == "system":
                del turns[0]
            turns.insert(0, {"role": "system", "content": self.cfg.system})
        return chat_prompt(self.tokenizer, turns, self.cfg.thinking)


def checked_messages(turns: object) -> Messages:
    """Returns a copy of a list of messages, and refuses anything else."""

    def is_message(turn: object) -> bool:
        return isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content", 0), str | None)

    if not isinstance(turns, Sequence) or not turns or not all(is_message(turn) for turn in turns):
        raise UserError('these are not messages.\nGive a text, or a list of {"role": ..., "content": ...}.')
    return list(turns)


def longest_context(config: ModelConfig) -> int:
    """Returns how many positions one cache can read. A window with rotary positions slides on for ever."""
    layers = config.layers()
    has_windows = all(0 < layer.window < config.block_size for layer in layers)
    positions = {layer.positions for layer in layers} | {config.positions}
    slides = has_windows and positions == {"rope"}
    return sys.maxsize if slides else config.block_size


# ---- Loading, and use from Python ----


@dataclass(kw_only=True)
class GenerateSettings(SamplingSettings):
    """A field without help, here and below, means what training's setting of that name does."""

    seed: int = 1337
    num_samples: Annotated[Size, "samples to draw"] = 1


@dataclass(kw_only=True)
class ScoreSettings:
    block_size: int | None = None  # None: all the context that the model has
    batch_size: int = 16


@dataclass(kw_only=True)
class LoadSettings(GenerateSettings, ScoreSettings, MachineSettings, ModelChoice):
    quantize: Literal["nf4"] | None = None
    softcap: float | None = None  # None: the model's own


def load_model(
    saved: SavedModel, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, quantize: bool = False
) -> Transformer:
    """Returns a saved model, ready to be sampled or scored."""
    check_same_code(saved.folder)
    model = Transformer(saved.config(), init=False)
    model.head_loss = FusedLoss(loss_terms)
    if isinstance(saved, AdaptedModel):  # a LoRA run's
        lora.add_adapters(model, saved.lora.rank, saved.lora.alpha)
        quantize = quantize or bool(saved.lora.quantize)
    if quantize:
        lora.quantize(model, saved.weights(), device, dtype)
    load_for_inference(model, saved, device, dtype)
    speed_up_decoding(model)
    return model.eval()


class LanguageModel:
    """What `load` returns. Each method also takes settings for that one call, such as temperature=0."""

    def __init__(self, given: Json, saved: SavedModel) -> None:
        cfg = pick(LoadSettings, given)
        self.given = given
        self.saved = saved
        self.device = devices.pick_device(cfg.device)
        self.dtype = devices.pick_dtype(cfg.dtype, self.device)
        self.tokenizer = saved.tokenizer()
        self.model = load_model(saved, self.device, self.dtype, quantize=bool(cfg.quantize))
        if cfg.softcap is not None:
            self.model.config.softcap = cfg.softcap
        self.generator = torch.Generator(self.device).manual_seed(cfg.seed)

    def settings(self, **settings: object) -> GenerateSettings:
        """Returns one call's settings. Its own come first, then `load`'s, then the model's, and last the defaults."""
        given = stack([self.given, check_call(GenerateSettings, settings)])
        chat = bool(given.get("chat") or given.get("system"))
        return pick(GenerateSettings, sampling_defaults(self.tokenizer, chat) | given | {"chat": chat})

    def sampler(self, **settings: object) -> Sampler:
        cfg = self.settings(**settings)
        if "seed" in settings:
            self.generator.manual_seed(cfg.seed)
        return Sampler(self.model, self.tokenizer, cfg, self.generator)

    def inference(self) -> AbstractContextManager[None]:
        return devices.inference(self.model, self.device, self.dtype)

    def generate(self, prompt: str | Sequence[str] = "", **settings: object) -> str | list[str]:
        """Returns the continuation, without the prompt. Several prompts or samples give a list, prompt by prompt."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(prompts, Sequence) or not all(isinstance(text, str) for text in prompts):
            raise UserError("generate takes a text, or a list of texts.\nFor messages, call chat.")
        sampler = self.sampler(**settings)
        count = self.settings(**settings).num_samples
        as_chat = bool(settings.get("chat") or settings.get("system"))
        samples = []
        with self.inference():
            for text in prompts:
                ids = sampler.encode_chat(text) if as_chat else self.tokenizer.encode_prompt(text)
                samples += sampler.complete(ids, count, is_reply=as_chat)
        return samples[0] if isinstance(prompt, str) and count == 1 else samples

    def chat(self, messages: str | Messages, system: str | None = None, **settings: object) -> str | list[str]:
        """Returns the answer to one turn of the user's, or to a conversation. Several samples give a list."""
        settings |= {"chat": True, "system": system or self.given.get("system")}
        sampler = self.sampler(**settings)
        count = self.settings(**settings).num_samples
        with self.inference():
            answers = sampler.complete(sampler.encode_chat(messages), count, is_reply=True)
        return answers[0] if count == 1 else answers

    def score(self, text: str | Messages, **settings: object) -> dict[str, float]:
        """Returns loss, perplexity, bpb and tokens, as tools.evaluate does: of a text, or of a chat's answers."""
        cfg = pick(ScoreSettings, stack([self.given, check_call(ScoreSettings, settings)]))
        block_size = cfg.block_size or self.model.config.block_size
        check_context(block_size, vars(self.model.config))
        with self.inference():
            if isinstance(text, str):
                return score_text(self.model, self.tokenizer, text, block_size, self.device, cfg.batch_size)
            rows = encode_chats(self.tokenizer, [checked_messages(text)], block_size)
            return score_rows(self.model, self.tokenizer, rows, self.device, cfg.batch_size)

    def export(self, to: str | Path, **settings: object) -> None:
        """Writes the model as it is stored to a folder or to NAME.gguf, with the settings of tools.export."""
        cfg = pick(ExportSettings, stack([check_call(ExportSettings, settings | {"to": to})]))
        check_target(cfg)
        export(self.saved, cfg)


def load(model: str | Path | None = None, **settings: object) -> LanguageModel:
    """Loads a run, checkpoint, model folder, export or hub id. Without one, it takes the newest run under out/."""
    given = stack([check_call(LoadSettings, settings)])
    choice = pick(ModelChoice, given | {"model_name": str(model) if model else None})
    return LanguageModel(given, chosen_model(choice))


# ---- The command ----


@dataclass(kw_only=True)
class SampleSettings(LoadSettings):
    start: Annotated[str, "the prompt, or FILE:path; empty starts a new document"] = ""
    encoding: str | None = None  # of that file


def show(samples: Iterator[list[str]], start: str = "") -> str:
    """Prints the first sample as it comes, and then the others, drawn in the same batch. Returns the first."""
    print(printable(start), end="", flush=True)
    steps = []
    for pieces in samples:
        print(printable(pieces[0]), end="", flush=True)
        steps.append(pieces)
    print(flush=True)

    texts = ["".join(pieces) for pieces in zip(*steps, strict=True)]
    for text in texts[1:]:
        print("-" * 15)
        print(printable(start + text), flush=True)
    return texts[0]


def user_turns(tokenizer: Tokenizer) -> Iterator[str]:
    """Yields the lines of standard input. At a terminal, one that the tokenizer cannot read is only refused."""
    at_terminal = sys.stdin.isatty()
    while True:
        if at_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        turn = line.strip()
        try:
            tokenizer.check(turn)
        except UserError as error:
            if not at_terminal:
                raise
            note(f"error: {error}")
            continue
        if turn:
            yield turn


def converse(sampler: Sampler) -> None:
    """Answers each line of standard input, remembering as much of the conversation as the context holds."""
    block_size = sampler.model.config.block_size
    room = block_size - min(sampler.cfg.max_new_tokens, block_size // 4)  # the rest is left for the answer
    messages: Messages = []
    for turn in user_turns(sampler.tokenizer):
        messages.append({"role": "user", "content": turn})
        prompt = sampler.encode_chat(messages)
        while len(prompt) > room and len(messages) > 1:
            del messages[:2]  # forget the oldest exchange whole
            prompt = sampler.encode_chat(messages)
        answer = show(sampler.stream(prompt, is_reply=True))
        written = sampler.tokenizer.decode(prompt[-3:]) + answer  # some templates open the thinking themselves
        if written.rfind("<think>") > written.rfind("</think>"):  # it was cut short while thinking
            answer = ""
        messages.append({"role": "assistant", "content": answer})


def read_start(start: str, encoding: str | None) -> str:
    if start.startswith("FILE:"):
        return read_text_file(Path(start.removeprefix("FILE:")).expanduser(), encoding)
    return start


def main() -> None:
    shown = "start num_samples max_new_tokens temperature chat system Sampling seed init_from out_dir device dtype"
    table = command_table(SampleSettings)
    arguments = parse_command(None, __doc__, table, shown.split())
    given = read_given_and_model(arguments, table)
    cfg = pick(SampleSettings, given)
    start = read_start(cfg.start, cfg.encoding)
    loaded = LanguageModel(given, chosen_model(cfg))
    sampler = loaded.sampler()

    with loaded.inference():
        if not cfg.chat and not cfg.system:
            show(sampler.stream(loaded.tokenizer.encode_prompt(start), cfg.num_samples), start)
        elif start:
            show(sampler.stream(sampler.encode_chat(start), cfg.num_samples, is_reply=True))
        else:
            converse(sampler)


if __name__ == "__main__":
    run_command(main)
