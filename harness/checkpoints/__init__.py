"""Runs on disk: model folders, checkpoints, and going on from them."""
