"""Runs on disk: model folders, checkpoints, and going on from them."""

from harness import compat

compat.keep_old_names(globals())
