"""Tells the user what a run will need, and how it goes.

plan.py        the plan that --dry_run gives, and that a real run starts by printing
groups.py      prints the optimizer's parameter groups
logger.py      Report, which the training loop calls. It writes the rows of metrics.jsonl, and makes the result
history.py     what Report keeps in a checkpoint, and the rule for divergence
blends.py      chooses among a fine-tune's blends with its original, and makes their table
metrics.py     reads, appends to and rewinds metrics.jsonl
dashboards.py  TensorBoard and Weights & Biases
plots.py       loss.png, and the pictures of tools.plot
columns.py     aligns a table for a terminal
"""
