"""Compares runs, for tools.plot and tools.sweep: what sets them apart, which is best, and by how much.

runs.py       reads a run's folder
code.py       tells the versions of the runs' source apart
variants.py   groups the runs by settings and code, and tests the best one's lead against the seeds' noise
table.py      prints a comparison
pictures.py   draws it
"""
