"""A model and chats for a machine with no network. The weights are random, so they are good only for timing."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import torch

from harness.hf import export
from harness.tokenizer.vocabularies import make_tokenizer
from tools.bench.cases.bench import Bench, config_for
from tools.bench.cases.steps import SMOLLM
from tools.bench.jobs import peer_job
from tools.bench.options import Options
from tools.bench.workers import huggingface

CHATS = 3000


def model_named(name: str, bench: Bench) -> str:
    """Returns the name, unless --check would have to download it: then a folder with a random SmolLM2."""
    if not bench.options.check or name not in (Options.model, Options.base):
        return name
    folder = bench.scratch / "random-model"
    if not folder.exists():
        cfg = config_for(bench.given("random-model", SMOLLM), tokenizer_size=512 if bench.options.toy else 49152)
        config = export.model_config("llama", asdict(cfg.model), torch.float32)
        bench.run({"random weights": peer_job(huggingface.write_model, huggingface.ModelWork(config, folder))})
        make_tokenizer("byte").save_for_transformers(folder)
    return str(folder)


def chats_named(name: str, bench: Bench) -> str:
    """Returns the name, unless --check would have to download it: then a file of sums, of many lengths."""
    if not bench.options.check or name != Options.chats:
        return name
    generator = random.Random(0)
    lines = []
    for _ in range(CHATS):
        numbers = generator.choices(range(100), k=generator.randint(2, 6 if bench.options.toy else 80))
        question = " + ".join(str(number) for number in numbers)
        lines.append(json.dumps({"question": question, "answer": f"{question} = {sum(numbers)}"}))
    path = Path(bench.scratch, "sums.jsonl")
    path.write_text("\n".join(lines))
    return str(path)
