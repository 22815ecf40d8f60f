"""The benchmark, which measures nanomill beside its peers. docs/benchmark.md gives the method.

command.py runs the cases that were asked for. A case, in cases/, makes a job for each side and turns their results
into rows. jobs.py runs each job in a process of its own, and workers/ holds what those processes do.

This file imports nothing, because a peer's process loads it too.
"""
