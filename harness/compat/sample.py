"""The released names of sample.py."""

from sample import Broadcast as Agree  # noqa: F401
from sample import sample_next as draw  # noqa: F401
