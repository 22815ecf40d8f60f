"""How a run goes: the progress bar, metrics.jsonl, loss.png and wandb."""
