"""The parts that only an imported family needs. Each file adds its own to model.py's tables, as yours could."""

from harness.families import gemma3, qwen3_5  # noqa: F401
