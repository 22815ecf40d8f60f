"""What the loop stands on: settings, tokenizers, checkpoints, devices and processes, formats and reporting.

Import this before torch, whose libraries read these variables as they load. The user's own values win.
"""

import os

# An idle OpenMP thread spins for milliseconds by default. Beside another busy process it spins on the core that
# its partner needs, and every operation then costs a scheduler's time slice. A short spin keeps the speed alone.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # GNU's OpenMP, on Linux
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # LLVM's and Intel's, in milliseconds
