"""Commands around a run. Each is started as `python -m tools.NAME`.

evaluate.py   scores a model on a text or a task
export.py     writes a Hugging Face folder or a GGUF file
merge.py      averages models, or adds a difference to one
plot.py       compares runs
sweep/        trains a grid of runs, and compares them
bench/        measures speed and memory

comparison/ holds what plot and sweep share. launcher.py and packaging/ make the installed command and package.
"""
