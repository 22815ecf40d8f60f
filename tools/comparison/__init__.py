"""Compares runs, for tools.plot and tools.sweep: what sets them apart, which is best, and by how much."""
