"""Measure nanomill beside its peers, in turns, in processes of their own. Run nothing else meanwhile.

python -m tools.bench --nanogpt=../nanoGPT --nanochat=../nanochat     every case for this device
python -m tools.bench smollm generate                                 some of them
python -m tools.bench --check                                         test a GPU, then measure it; needs no network
"""

import harness  # noqa: F401 (sets thread defaults, so it comes before torch)

# isort: split
import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.devices import pick_device, pick_dtype
from harness.errors import RunError, UserError, choose, note, warn
from harness.files import write_json
from tools.bench import races, report
from tools.bench.cases import QWEN, SMOLLM, SOFTCAP, Bench, finetuning, generation, overhead, training
from tools.bench.workers import ROOT, JobFailed

FORMAT = 1  # of results.json
CASES: dict[str, tuple[str, Any]] = {  # a title, and a function of a Bench that yields the rows of its table
    "race": ("Time to nanoGPT's loss", races.race),
    "subwords": ("Time to nanochat's loss", races.subwords),
    "smollm": ("SmolLM2-135M, length 1024", partial(training, flags=SMOLLM)),
    "softcap": ("Qwen3's vocabulary, softcap", partial(training, flags=SOFTCAP)),
    "lora": ("LoRA on chats", finetuning),
    "generate": ("Greedy generation, the same tokens", generation),
    "overhead": ("Data, guards, logging and checkpoints", overhead),
    "fineweb": ("The FineWeb config", partial(training, flags="fineweb.py")),
    "qwen": ("Qwen3-1.7B, length 8192", partial(training, flags=QWEN)),
}
GPU_CASES = ["fineweb", "qwen"]  # CUDA's by default; other devices get the rest
CHECKOUTS = {"nanogpt": ("nanoGPT", "config/train_shakespeare_char.py"), "nanochat": ("nanochat", "nanochat/gpt.py")}


def parse() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__, formatter_class=layout)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (the device's own)")
    parser.add_argument("--nanogpt", type=Path, metavar="PATH", help="a checkout of nanoGPT, to race on the CPU")
    parser.add_argument("--nanochat", type=Path, metavar="PATH", help="a checkout of nanochat, likewise")
    parser.add_argument("--corpus", action="append", dest="corpora", help="a text to race nanochat on (python-stdlib)")
    parser.add_argument("--source", help="the text to race nanoGPT on (Tiny Shakespeare, downloaded)")
    parser.add_argument("--model", default="openai-community/gpt2", help="the model that generates (%(default)s)")
    parser.add_argument("--base", default=Bench.base, help="the model that LoRA adapts (%(default)s)")
    parser.add_argument("--chats", default=Bench.chats, help="what it is adapted to (GSM8K, downloaded)")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (the best there is; with --check, cuda)")
    parser.add_argument("--uncompiled", action="store_true", help="leave out the rows with transformers compiled")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which test the benchmark and measure nothing")
    parser.add_argument("--check", action="store_true", help="run tests/test_gpu.py, then a GPU's cases --uncompiled")
    parser.add_argument("--out_dir", type=Path, default=Path("out/bench"), help="for the results (%(default)s)")
    args = parser.parse_intermixed_args()
    for name in args.cases:
        choose("case", name, CASES)
    if args.check:
        args.device, args.cases, args.uncompiled = args.device or "cuda", args.cases or GPU_CASES, True
        args.toy |= not args.device.startswith("cuda")
    for flag, (name, file) in CHECKOUTS.items():
        if path := getattr(args, flag):
            if args.device not in (None, "cpu"):
                raise UserError(f"{name}'s recipe is for a CPU.\nLeave out --device, or --{flag}.")
            vars(args).update({"device": "cpu", flag: (path := path.expanduser().resolve())})
            if not (path / file).is_file():
                raise UserError(f"{path} is not a checkout of {name}.\nClone karpathy/{name}, and name it.")
    return args


def run_gpu_tests(device: str) -> dict[str, Any]:
    if not (ROOT / "tests").is_dir() or not importlib.util.find_spec("pytest"):
        raise UserError('--check needs pytest and a clone of the repository.\nIn one, run: pip install -e ".[dev]"')
    workers = [f"-n={4 if device.startswith('cuda') else 2}"] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-m", "gpu", *workers, "-rA", "--show-capture=no", "tests/test_gpu.py"]
    note(f"testing {device}")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"NANOMILL_DEVICE": device}, capture_output=True)
    note(output := (done.stdout + done.stderr).decode(errors="replace"))
    return {"status": done.returncode, "output": output.splitlines()}


def main() -> None:
    args = parse()
    device = pick_device(args.device)
    names = args.cases or [name for name in CASES if (name in GPU_CASES) == (device.type == "cuda")]
    tests = run_gpu_tests(args.device) if args.check else {}
    if set(names) - {"race", "subwords", "overhead"} and not importlib.util.find_spec("transformers"):
        raise UserError("the benchmark's peer, transformers, is not installed.\nRun: pip install transformers")
    folder, dtype = args.out_dir.expanduser().resolve(), pick_dtype(None, device)
    folder.mkdir(parents=True, exist_ok=True)
    hardware = report.hardware(device, dtype)
    torch.cuda.empty_cache()  # the workers need the room
    print(report.describe(hardware), flush=True)
    cases: dict[str, Any] = {}
    results = {"format": FORMAT, "toy": args.toy, "hardware": hardware, "tests": tests, "contests": cases}
    failed: dict[str, Exception] = {"the tests": RunError()} if tests.get("status") else {}
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "compiled"))  # nobody starts with a warm cache
        choices = {key: vars(args)[key] for key in (*CHECKOUTS, "corpora", "source", "model", "toy", "base", "chats")}
        peaks = {key: hardware[key] for key in ("peak_flops", "peak_bytes_per_s")}
        bench = Bench(device, dtype, scratch=Path(scratch), compiled=not args.uncompiled, **choices, **peaks)
        for name in dict.fromkeys(names):
            note(f"\nrunning {name}")
            title, measure = CASES[name]
            cases[name] = {"title": title, "rows": []}
            try:
                for row in measure(bench):
                    cases[name]["rows"].append(row)
            except (JobFailed, RunError, UserError) as error:  # the others may still run, offline or on a small GPU
                cases[name]["error"], failed[name] = str(error), error
                warn(f"{name} failed: {error}")
            print(f"\n{report.table(cases[name])}", flush=True)
            write_json(folder / "results.json", results)
    report.chart(results, folder / "chart.png")
    note(f"\nwrote results.json and chart.png in {folder}")
    if failed:
        kind = UserError if all(isinstance(error, UserError) for error in failed.values()) else RunError
        cure = "\nWithout a network, --source, --model, --base and --chats take local copies." * (kind is UserError)
        raise kind(f"{', '.join(failed)} failed; the causes are above.{cure}")
