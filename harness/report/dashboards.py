"""Sends the rows of metrics.jsonl to TensorBoard and to Weights & Biases."""

import os
import textwrap
from pathlib import Path

from harness.files import Json
from harness.report.metrics import read_rows
from harness.settings import Config
from harness.settings.keys import flatten


def scalars(row: Json) -> dict[str, float]:
    """Returns the numbers that a dashboard draws of a row."""
    if row["event"] not in ("step", "eval", "text"):
        return {}
    prefix = f"{row['name']}/" if row["event"] == "text" else ""
    numbers = {}
    for key, value in row.items():
        if key not in ("step", "tokens", "train_s") and isinstance(value, int | float):
            numbers[prefix + key] = value
    return numbers


class TensorBoard:
    def __init__(self, run: Path) -> None:
        """Writes the event file anew from metrics.jsonl, since an earlier one may hold steps that are now undone."""
        from torch.utils.tensorboard import SummaryWriter

        for old in run.glob("tensorboard/events.out.tfevents.*.nanomill"):
            old.unlink()
        self.writer = SummaryWriter(run / "tensorboard", filename_suffix=".nanomill", flush_secs=10)
        for row in read_rows(run / "metrics.jsonl"):
            self.log(row)

    def log(self, row: Json) -> None:
        for key, value in scalars(row).items():
            self.writer.add_scalar(key, value, row["step"])
        if row["event"] == "sample":
            as_code = textwrap.indent(row["text"], "    ")  # or it would be read as Markdown
            self.writer.add_text(f"samples/{row['prompt']}", as_code, row["step"])

    def close(self, failed: bool) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, cfg: Config, run_id: str) -> None:
        import wandb

        os.environ.setdefault("WANDB_FINISH_TIMEOUT", "30")  # seconds. Unset, it retries a failing server for ever
        name = cfg.wandb_run_name or cfg.folder.name
        self.run = wandb.init(project=cfg.wandb_project, name=name, id=run_id, resume="allow", config=flatten(cfg))
        self.run.define_metric("*", step_metric="step")  # its own counter would drop steps that are done again

    def log(self, row: Json) -> None:
        numbers = scalars(row)
        if numbers:
            self.run.log(numbers | {"step": row["step"]})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))
