"""How a run goes: the progress bar, metrics.jsonl, loss.png and wandb."""

from harness import compat

compat.keep_old_names(globals())
