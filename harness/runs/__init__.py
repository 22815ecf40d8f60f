"""A run: which one a command means, its record, and its folder.

command.py  reads config files and flags, and picks the run's folder
run.py      opens that run, new or stopped, and resolves its settings
record.py   what is stored about a run, in record.json and in each checkpoint's state.json
edits.py    how a command differs from a stored run
code.py     the run's copy of its source
folder.py   clears or sets aside what nanomill wrote in the run's folder
blends.py   the weighted means of a fine-tuned model and its original
"""
