"""The benchmark's flags."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Options:
    """What the command line asks for. command.py has each flag's line of help."""

    cases: list[str] = field(default_factory=list)
    nanogpt: Path | None = None
    nanochat: Path | None = None
    nanochat_rates: int | None = None
    corpora: list[str] = field(default_factory=list)
    source: str | None = None
    model: str = "openai-community/gpt2"
    base: str = "HuggingFaceTB/SmolLM2-135M"
    chats: str = "hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet"
    device: str | None = None
    uncompiled: bool = False
    toy: bool = False
    check: bool = False
    out_dir: Path = Path("out/bench")
