"""Measure nanomill beside its peers, in turns, in processes of their own. Run nothing else meanwhile.

python -m tools.bench --nanogpt=../nanoGPT --nanochat=../nanochat     every case for this device
python -m tools.bench smollm generate                                 some of them
python -m tools.bench --check                                         test a GPU, then measure it; needs no network
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from harness.devices import pick_device, pick_dtype
from harness.errors import RunError, UserError, choose, note, warn
from harness.files import write_json
from harness.settings import ROOT
from tools.bench import report
from tools.bench.cases import CASES, GPU_CASES, default_cases
from tools.bench.cases.bench import Bench, OutOfTime
from tools.bench.machine import measure_hardware
from tools.bench.options import Options
from tools.bench.results import Contest, GpuTests, Results

LAST_START_S = 480  # into --check. No job should take two minutes, so it ends within ten


def make_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__, formatter_class=layout)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (the device's own)")
    parser.add_argument("--nanogpt", type=Path, metavar="PATH", help="a checkout of nanoGPT, to race on the CPU")
    parser.add_argument("--nanochat", type=Path, metavar="PATH", help="a checkout of nanochat, to race")
    parser.add_argument("--nanochat_rates", type=int, metavar="N", help="its rates' multiple (the best of 1, 2 and 3)")
    parser.add_argument("--corpus", action="append", dest="corpora", help="a text to race nanochat on (python-stdlib)")
    parser.add_argument("--source", help="the text to race nanoGPT on (Tiny Shakespeare, downloaded)")
    parser.add_argument("--model", help="the model that generates (%(default)s)")
    parser.add_argument("--base", help="the model that LoRA adapts (%(default)s)")
    parser.add_argument("--chats", help="what it is adapted to (GSM8K, downloaded)")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (the best there is; with --check, cuda)")
    parser.add_argument("--uncompiled", action="store_true", help="leave out the rows with transformers compiled")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which test the benchmark and measure nothing")
    parser.add_argument("--check", action="store_true", help="run tests/test_gpu.py, then a GPU's cases --uncompiled")
    parser.add_argument("--out_dir", type=Path, help="for the results (%(default)s)")
    parser.set_defaults(
        corpora=[], model=Options.model, base=Options.base, chats=Options.chats, out_dir=Options.out_dir
    )
    return parser


def read_options() -> Options:
    """Returns the command line's options, checked, and with what --check and the checkouts imply."""
    options = Options(**vars(make_parser().parse_intermixed_args()))
    for name in options.cases:
        choose("case", name, CASES)

    if options.check:
        options.device = options.device or "cuda"
        options.cases = options.cases or GPU_CASES
        options.uncompiled = True
        if not options.device.startswith("cuda"):
            options.toy = True

    if options.nanogpt:
        if options.device not in (None, "cpu"):
            raise UserError("nanoGPT's recipe is for a CPU.\nLeave out --device, or --nanogpt.")
        options.nanogpt = find_checkout("nanoGPT", options.nanogpt, "config/train_shakespeare_char.py")
        options.device = "cpu"
    if options.nanochat:
        options.nanochat = find_checkout("nanochat", options.nanochat, "nanochat/gpt.py")
    return options


def find_checkout(name: str, path: Path, known_file: str) -> Path:
    """Returns the absolute path of a peer's checkout, which is recognised by one of its files."""
    path = path.expanduser().resolve()
    if not (path / known_file).is_file():
        raise UserError(f"{path} is not a checkout of {name}.\nClone karpathy/{name}, and name it.")
    return path


def run_gpu_tests(device: str) -> GpuTests:
    if not (ROOT / "tests").is_dir() or not find_spec("pytest"):
        raise UserError('--check needs pytest and a clone of the repository.\nIn one, run: pip install -e ".[dev]"')
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-rA", "--show-capture=no", "tests/test_gpu.py"]
    if find_spec("xdist"):
        command += ["-n=auto", "--maxprocesses=8" if device.startswith("cuda") else "--maxprocesses=2"]

    note(f"testing {device}")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"NANOMILL_DEVICE": device}, capture_output=True)
    output = (done.stdout + done.stderr).decode(errors="replace")
    note(output)
    return GpuTests(done.returncode, output.splitlines())


def run_case(name: str, bench: Bench) -> Contest:
    """Returns a case's rows and any error. The other cases may still run, offline or on a small GPU."""
    note(f"\nrunning {name}")
    case = CASES[name]
    contest = Contest(case.title)
    try:
        for row in case.measure(bench):
            contest.rows.append(row)
    except OutOfTime:
        contest.out_of_time = True
        warn(f"the check has no time left to finish {name}. Run: python -m tools.bench --check {name}")
    except (RunError, UserError) as error:
        contest.error = error
        warn(f"{name} failed: {error}")
    return contest


def raise_if_failed(results: Results) -> None:
    """Ends the command with an error that names what failed. It is a UserError if the input alone was at fault."""
    errors: dict[str, Exception] = {}
    if results.tests and results.tests.status:
        errors["the tests"] = RunError()
    for name, contest in results.contests.items():
        if contest.error:
            errors[name] = contest.error
    if not errors:
        return

    problem = f"{', '.join(errors)} failed; the causes are above."
    if all(isinstance(error, UserError) for error in errors.values()):
        raise UserError(f"{problem}\nWithout a network, --source, --model, --base and --chats take local copies.")
    raise RunError(problem)


def main() -> None:
    began = time.monotonic()
    options = read_options()
    device = pick_device(options.device)
    dtype = pick_dtype(None, device)
    names = options.cases or default_cases(device)
    tests = run_gpu_tests(str(options.device)) if options.check else None
    if any(CASES[name].needs_transformers for name in names) and not find_spec("transformers"):
        raise UserError("the benchmark's peer, transformers, is not installed.\nRun: pip install transformers")

    folder = options.out_dir.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    hardware = measure_hardware(device, dtype)
    torch.cuda.empty_cache()  # the workers need the room
    print(report.describe(hardware), flush=True)

    results = Results(options.toy, hardware, tests)
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "compiled"))  # nobody starts with a warm cache
        bench = Bench(options, device, dtype, hardware, Path(scratch))
        if options.check:
            bench.last_start = began + LAST_START_S
        for name in dict.fromkeys(names):
            results.contests[name] = run_case(name, bench)
            print(f"\n{report.table(results.contests[name])}", flush=True)
            write_json(folder / "results.json", results.as_json())
    report.chart(results, folder / "chart.png")
    note(f"\nwrote results.json and chart.png in {folder}")
    raise_if_failed(results)
