"""One cell of the sweep: a run, the record of what it was trained with, and its scores."""

import json
import math
from collections import deque
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from harness.checkpoints import resume
from harness.checkpoints.folders import checkpoints
from harness.checkpoints.models import find_model
from harness.checkpoints.runs import NAMING, changes, code_fingerprints, edited_code
from harness.devices import autocast, pick_device, pick_dtype
from harness.distributed import World
from harness.errors import UserError, note, warn
from harness.files import read_json, write_file, write_json
from harness.settings import Config
from harness.tokenizer.vocabularies import kind_of, make_tokenizer
from prepare import open_corpus
from prepare.bins.pieces import read_pieces
from prepare.bins.preview import SCANNED, make_plans, make_reader
from prepare.dataset import find_dataset
from prepare.recipe import identity
from prepare.sources.choose import split_files
from sample import generate, load_model, read_start
from train import estimate_loss, train

FORMAT = 1  # of RECORD
RECORD = "cell.json"
EXCERPT, STRETCHES = ".excerpt.jsonl", 100  # beside a corpus's cells: the text that they share, and its parts
# What cells must share to be compared: the settings that name a run, and those that pick its batches and its best step.
SHARED = [key for key in NAMING if key not in ("source", "tokenizer")]
SHARED += ["batch_size", "gradient_accumulation_steps", "eval_interval", "eval_iters"]
SAMPLING = ["start", "max_new_tokens", "temperature", "top_k", "top_p"]


def values(cfg: Config, keys: list[str]) -> dict[str, Any]:
    return {key: getattr(cfg, key) for key in keys}


def differences(record: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """What has changed since a cell was trained, in these settings or in the code."""
    return [*changes(record["settings"], settings).values(), *edited_code(record).values()]


def write_excerpt(cfg: Config) -> None:
    """max_chars keeps only the first documents, so take even stretches of them all. With none needed, it is empty."""
    path, rows, cap = cfg.folder.with_name(EXCERPT), list[Any](), cfg.max_chars or 0
    if not path.exists() and any(path.parent.glob(f"*/{RECORD}")):  # release 0.1.0's, and a row shares one text
        warn(f"the cells in {path.parent} go on as they began: max_chars keeps only the start of their corpus")
        return
    reader = make_reader(split_files([str(cfg.source)], cfg)[0], cfg)
    [last] = deque(read_pieces(reader, SCANNED), maxlen=1)
    if 0 < cap < (total := last.place.chars + len(last.text)) and last.place.chars > last.place.offset:  # not one text
        length, period = cap // STRETCHES, math.ceil(total / STRETCHES)
        note(f"{cfg.source}: taking {STRETCHES} stretches of {length:,} characters from all over {total:,}")
        for piece in read_pieces(reader, SCANNED):
            starts = range(-(piece.place.chars % period), len(piece.text), period)
            rows += [piece.messages or piece.text[max(0, at) : at + length] for at in starts if at > -length]
    content = "".join(f"{json.dumps(row)}\n" for row in rows if row).encode()
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)


def on_excerpt(cfg: Config) -> Config:
    """The settings of a cell's run. A corpus's own validation files stay in use."""
    if not ((path := cfg.folder.with_name(EXCERPT)).exists() and path.stat().st_size):
        return cfg
    val = [file.name for file in split_files([str(cfg.source)], cfg)[1]]
    return replace(cfg, source=str(path), val_source=val, fields=cfg.fields if val else [])


def held_out(cfg: Config) -> list[str]:
    """The validation split as text, which is the same whatever the tokenizer."""
    [plan] = make_plans(cfg)
    if plan.row:
        cure = "Use plain text, or pick one field with --text_field."
        raise UserError(f"{cfg.source} holds chats, which each tokenizer would cut at another place.\n{cure}")
    return [piece.text for piece in plan.side("val")]


@dataclass
class Cell:
    corpus: str
    scheme: str
    cfg: Config  # of its run

    def __str__(self) -> str:
        return f"{self.corpus} × {self.scheme}"

    @property
    def folder(self) -> Path:
        return self.cfg.folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides its scores. Files go by their contents, so they may move but not change."""
        name = str(self.cfg.tokenizer)
        tokenizer = make_tokenizer(name).fingerprint if kind_of(name) == "file" else name
        return values(self.cfg, SHARED) | {"text": identity(str(self.cfg.source), self.cfg), "tokenizer": tokenizer}

    def record(self) -> dict[str, Any]:
        return read_json(self.folder / RECORD, FORMAT) if (self.folder / RECORD).exists() else {}

    def conflict(self) -> str:
        """How the work already in its folder differs from what is asked for now, if it does."""
        record = self.record()
        if not record.get("result") and not checkpoints(self.folder):
            return ""
        return ", ".join(differences(record, self.settings)) if record else "not by the sweep"

    def finished(self) -> bool:
        record = self.record()
        return bool(record.get("result")) and record["sampling"] == values(self.cfg, SAMPLING)

    def run(self, texts: list[str], afresh: bool) -> dict[str, Any]:
        """Train or resume, then score. What the run says goes to its log."""
        record: dict[str, Any] = {"format": FORMAT, "settings": self.settings, "code": code_fingerprints()}
        record["sampling"] = values(self.cfg, SAMPLING)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a", 1, "utf-8", "backslashreplace") as log, redirect_stderr(log):
            find_dataset(cfg := on_excerpt(self.cfg))  # first, so that a missing tokenizer costs no earlier result
            if afresh:
                resume.clear(self.folder)
            if afresh or not (trained := self.record().get("result")):  # with a result, it only samples again
                write_json(self.folder / RECORD, record)
                trained = train(cfg)
            result = {"corpus": self.corpus, "scheme": self.scheme} | self.score(texts) | {"steps": trained["steps"]}
        write_json(self.folder / RECORD, record | {"result": result})
        return result

    @torch.no_grad()
    def score(self, texts: list[str]) -> dict[str, Any]:
        """The best model's loss on all the held-out text, whatever eval_iters is, and a sample."""
        cfg, saved = on_excerpt(self.cfg), find_model(str(self.folder / "best"))
        device, tokenizer = pick_device(cfg.device), saved.tokenizer()
        model, generator = load_model(saved, device), torch.Generator(device).manual_seed(cfg.seed)
        prompt = tokenizer.encode_prompt(read_start(cfg.start, cfg.encoding))
        with closing(open_corpus(cfg, tokenizer)) as corpus, autocast(device, pick_dtype(cfg.dtype, device)):
            loss = estimate_loss(replace(cfg, eval_iters=0), World(device), corpus, model)["val_loss"]
            targets = corpus.parts[0].val[0].tokens - 1
            sample = [token for [token] in generate(model, prompt, cfg, generator, tokenizer.vocab_size)]

        text, encoded = "".join(texts), tokenizer.encode_batch(texts)
        decoded, bits = "".join(map(tokenizer.decode, encoded)), loss * targets / math.log(2)
        size = len(text.encode(errors="surrogatepass"))
        return {
            "vocab_size": tokenizer.vocab_size,
            "tokens_per_char": sum(map(len, encoded)) / len(text),
            "val_loss": loss,
            "bits_per_char": bits / len(text),
            "bpb": bits / size,
            "sample": tokenizer.decode(prompt + sample),
            "lossy": decoded != text,
            "lost_chars": max(0, len(text) - len(decoded)),
            "val_chars": len(text),
            "val_bytes": size,
            "best_step": read_json(saved.folder / "config.json")["step"],
            "params": model.count_parameters(),
            "source": self.cfg.source,
            "tokenizer": cfg.tokenizer,
            "quick": cfg.quick,
        }
