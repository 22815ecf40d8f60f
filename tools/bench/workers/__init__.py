"""What the benchmark's processes do. A job is a function that takes a description of its work and a `Turns`.

Only ours.py imports nanomill, so that its settings for threads and pages never help a peer. The peers' own libraries
are imported inside their functions, so that the benchmark starts without them.
"""
