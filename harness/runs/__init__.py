"""A run: which one a command means, its record, and its folder."""
