"""One cell of the sweep: an ordinary run, which is then scored on the text that its corpus holds out."""

import math
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from harness.checkpoints.folders import checkpoints
from harness.checkpoints.migrate import read_model_config
from harness.checkpoints.models import find_model
from harness.devices import pick_device, pick_dtype
from harness.distributed import World
from harness.files import Json
from harness.runs.folder import clear
from harness.settings import Config
from harness.settings.defaults import Facts, resolve
from harness.tokenizer import Tokenizer
from model import Transformer
from prepare import open_corpus
from prepare.dataset import choose_tokenizer, find_dataset
from prepare.recipe import identity
from sample import Sampler, load_model, read_start
from tools.sweep.record import CellRecord, Scores, edited_inputs, edited_run, read_record, write_record
from tools.sweep.settings import SweepSettings
from tools.sweep.texts import excerpt_settings
from train import estimate_loss, train


@dataclass
class Cell:
    corpus: str
    scheme: str
    given: Json  # the sweep's training settings, with this cell's source, tokenizer and out_dir
    settings: SweepSettings

    def __str__(self) -> str:
        return f"{self.corpus} × {self.scheme}"

    @cached_property
    def cfg(self) -> Config:
        """Its settings before the corpus is known. They are good for reading the text, and for scoring."""
        return resolve(self.given, Facts())

    def run_config(self) -> Config:
        """Returns the same, but pointed at the corpus's excerpt if one has been written."""
        return replace(self.cfg, **excerpt_settings(self.cfg))

    @property
    def folder(self) -> Path:
        return self.cfg.folder

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @cached_property
    def text_hash(self) -> str:
        return identity(self.given["source"], self.cfg)

    @property
    def reading(self) -> Json:
        """How every corpus of the grid is read, as far as an excerpt hides that from a run."""
        return {"fields": self.cfg.fields, "val_source": self.cfg.val_source}

    @cached_property
    def inputs(self) -> Json:
        """What it reads. The corpus and a tokenizer's file go by their contents, so they may move but not change."""
        tokenizer = choose_tokenizer(self.cfg, given=None)
        return self.reading | {"text": self.text_hash, "tokenizer": tokenizer.identity}

    @property
    def sampling(self) -> Json:
        """The settings of its sample, which may change without its being trained again."""
        return {
            "start": self.settings.start,
            "max_new_tokens": self.cfg.max_new_tokens,
            "temperature": self.cfg.temperature,
            "top_k": self.cfg.top_k,
            "top_p": self.cfg.top_p,
        }

    def conflicts(self) -> list[str]:
        """Returns the ways in which the work in its folder differs from what is asked for now."""
        record = read_record(self.folder)
        has_checkpoint = bool(checkpoints(self.folder))
        if not record:
            return ["not by the sweep"] if has_checkpoint else []
        if not record.result and not has_checkpoint:
            return []
        return edited_run(self.folder, self.given) + edited_inputs(record, self.inputs)

    def is_finished(self) -> bool:
        record = read_record(self.folder)
        if not record or not record.result:
            return False
        return record.sampling == self.sampling

    def run(self, texts: list[str]) -> Scores:
        """Trains or resumes the run, and scores it on the held-out texts. What the run prints goes to its log."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
        with log, redirect_stderr(log):
            steps = self.finish_training()
            scores = self.score(texts, steps)
        write_record(self.folder, CellRecord(self.inputs, self.sampling, scores))
        return scores

    def finish_training(self) -> int:
        """Trains the run unless it has been scored before, and returns its length in steps."""
        unscored = CellRecord(self.inputs, self.sampling, result=None)
        find_dataset(self.run_config())  # first, so that a missing tokenizer costs no earlier result
        if self.settings.force:
            clear(self.folder)
        else:
            earlier = read_record(self.folder)
            if earlier and earlier.result:  # only the sample is to be drawn again
                return earlier.result.steps
        write_record(self.folder, unscored)
        return train(self.given | excerpt_settings(self.cfg))["steps"]

    def score(self, texts: list[str], steps: int) -> Scores:
        """Scores the best model on all the held-out text, whatever eval_iters is, and draws a sample."""
        cfg = replace(self.run_config(), eval_rows=0)
        device = pick_device(cfg.device)
        world = World(device, pick_dtype(cfg.dtype, device))
        saved = find_model(str(self.folder / "best"))
        tokenizer = saved.tokenizer()
        model = load_model(saved, device)

        with closing(open_corpus(cfg, tokenizer)) as corpus:
            loss = estimate_loss(model, corpus, cfg, world)["val_loss"]
            targets = corpus.parts[0].val[0].tokens - 1  # all but the first token
        bits = loss * targets / math.log(2)

        text = "".join(texts)
        text_bytes = len(text.encode(errors="surrogatepass"))
        encoded = tokenizer.encode_batch(texts)
        decoded = "".join(tokenizer.decode(ids) for ids in encoded)
        return Scores(
            corpus=self.corpus,
            scheme=self.scheme,
            vocab_size=tokenizer.vocab_size,
            tokens_per_char=sum(len(ids) for ids in encoded) / len(text),
            val_loss=loss,
            bits_per_char=bits / len(text),
            bpb=bits / text_bytes,
            sample=self.draw_sample(model, tokenizer, world),
            lossy=decoded != text,
            lost_chars=max(0, len(text) - len(decoded)),
            val_chars=len(text),
            val_bytes=text_bytes,
            best_step=read_model_config(saved.folder)["step"],
            params=model.count_parameters(),
            source=self.given["source"],
            tokenizer=self.given["tokenizer"],
            quick=self.settings.quick,
            steps=steps,
        )

    def draw_sample(self, model: Transformer, tokenizer: Tokenizer, world: World) -> str:
        """Returns the prompt and max_new_tokens more tokens. The end of a document does not stop it."""
        prompt = tokenizer.encode_prompt(read_start(self.settings.start, self.cfg.encoding))
        generator = torch.Generator(world.device).manual_seed(self.cfg.seed)
        sampler = Sampler(model, tokenizer, self.cfg, generator)
        with world.inference(model):
            drawn = [tokens[0] for tokens in sampler.generate(prompt)]
        return tokenizer.decode(prompt + drawn)
