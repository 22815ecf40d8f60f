"""A worker process. Its one argument is the file in which jobs.py has pickled the call to make."""

import os
import pickle
import sys
from pathlib import Path

from tools.bench.workers.turns import Turns

to_benchmark = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # whatever else is printed, by Python or by a library's C code, goes to standard error
turns = Turns(sys.stdin.buffer, to_benchmark)

call = pickle.loads(Path(sys.argv[1]).read_bytes())
turns.send(call(turns))
