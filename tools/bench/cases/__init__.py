"""The table of cases. A case runs nanomill beside a peer, and yields the rows of its table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from tools.bench.cases.bench import Bench
from tools.bench.cases.generate import generation
from tools.bench.cases.lora import finetuning
from tools.bench.cases.races import race_nanogpt
from tools.bench.cases.steps import DELTA, FINEWEB, GEMMA, QWEN, SMOLLM, SOFTCAP, long_context, overhead, training
from tools.bench.cases.subwords import NARROW, WIDE, one_minute, race_nanochat
from tools.bench.results import Row


@dataclass
class Case:
    title: str
    measure: Callable[[Bench], Iterator[Row]]
    needs_transformers: bool = True


CASES = {
    "race": Case("Time to nanoGPT's loss", race_nanogpt, needs_transformers=False),
    "subwords": Case("Time to nanochat's loss", partial(race_nanochat, NARROW), needs_transformers=False),
    "wide": Case("Time to nanochat's loss, at width 256", partial(race_nanochat, WIDE), needs_transformers=False),
    "smollm": Case("SmolLM2-135M, length 1024", partial(training, SMOLLM)),
    "softcap": Case("Qwen3's vocabulary, softcap", partial(training, SOFTCAP)),
    "gemma": Case("Six layers of Gemma 3 1B, length 1024", partial(training, GEMMA)),
    "delta": Case("Four layers of Qwen3.5-2B, length 1024", partial(training, DELTA)),
    "context": Case("A window of 128 beside full attention", long_context, needs_transformers=False),
    "lora": Case("LoRA on chats", finetuning),
    "generate": Case("Greedy generation", generation),
    "overhead": Case("Data, guards, logging and checkpoints", overhead, needs_transformers=False),
    "fineweb": Case("The FineWeb config", partial(training, FINEWEB, also="deterministic")),
    "qwen": Case("Qwen3-1.7B, length 8192", partial(training, QWEN, also="fp8")),
    "minute": Case("Loss after one minute", one_minute, needs_transformers=False),
}
GPU_CASES = ["fineweb", "qwen", "lora", "generate", "minute"]  # what matters most comes first, in case time runs out
CPU_CASES = ["race", "subwords", "smollm", "softcap", "gemma", "delta", "context", "lora", "generate", "overhead"]


def default_cases(device: torch.device) -> list[str]:
    return GPU_CASES if device.type == "cuda" else CPU_CASES
