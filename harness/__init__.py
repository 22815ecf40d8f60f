"""What the loop stands on: settings, tokenizers, checkpoints, devices and processes, formats and reporting.

    settings/, runs/, checkpoints/     what a run is, its folder, and what it saves
    tokenizer/, hf/, families/         tokenizers, Hugging Face models, and the parts that only imported models need
    report/                            logs, pictures and dashboards
    errors, files, signals             messages and exit statuses, atomic writes, and stopping safely
    devices, hardware, cgroups         the device and precision, and how much memory and speed there is
    distributed, parallel, buckets     torchrun's processes, DDP and FSDP2, and the optimizer's work across them
    sizes, memory, fitting, retrying   a model's size, its memory estimate, and settings under which it fits
    budget                             turns --max_minutes into steps
    compiling, fused_loss, fp8, lora   what is applied to the model from outside, for speed or memory
    scoring, decoding, encoding        scoring texts and tasks, faster generation on a CPU, and bytes to text

Import this before torch, whose libraries read the variables below as they load. The user's own values win.
"""

import os
from pathlib import Path

# An idle OpenMP thread spins for milliseconds by default. Beside another busy process it spins on the core that
# its partner needs, and every operation then costs a scheduler's time slice. A short spin costs little alone,
# except in a virtual machine that is slow to wake a thread. There, set GOMP_SPINCOUNT=300000.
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
