"""What the loop stands on: settings, tokenizers, checkpoints, devices and processes, formats and reporting.

Import this before torch, whose libraries read these variables as they load. The user's own values win.
"""

import os
from pathlib import Path

# An idle OpenMP thread spins for milliseconds by default. Beside another busy process it spins on the core that
# its partner needs, and every operation then costs a scheduler's time slice. A short spin costs little alone.
SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "1"}  # GNU's OpenMP; LLVM's and Intel's, in milliseconds

# A large tensor gets fresh memory each time, and in small pages the faults can cost more than the arithmetic.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}

DEFAULTS: dict[str, str] = {}
if "OMP_WAIT_POLICY" not in os.environ:
    DEFAULTS |= SPIN
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    DEFAULTS |= HUGE_PAGES

ADDED_TO_ENVIRONMENT = {key: value for key, value in DEFAULTS.items() if key not in os.environ}
os.environ.update(ADDED_TO_ENVIRONMENT)
