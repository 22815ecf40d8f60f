"""Measure nanomill beside its peers, in turns, in processes of their own. Run nothing else meanwhile.

python -m tools.bench --nanogpt=../nanoGPT     every contest for this device
python -m tools.bench smollm generate          some of them
"""

import harness  # noqa: F401 (sets thread defaults, so it comes before torch)

# isort: split
import argparse
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness.devices import pick_device, pick_dtype
from harness.errors import RunError, UserError, note, run_command, warn
from harness.files import write_json
from harness.settings.cli import choose
from tools import bench_report
from tools.bench_contests import Bench, Row, generation, overhead, race, training
from tools.bench_turns import JobFailed

FORMAT = 1  # of results.json
ADAMW = "--optimizer=adamw --learning_rate=1e-4 --batch_size=1 --tie_embeddings"
SMOLLM = f"{ADAMW} --arch=llama --n_layer=30 --n_embd=576 --n_hidden=1536 --n_head=9 --n_kv_head=3 --block_size=1024"
SMOLLM += " --tokenizer=bpe49152"
QWEN = f"{ADAMW} --arch=qwen3 --tokenizer=bpe151936"
SOFTCAP = f"{QWEN} --n_layer=4 --n_embd=256 --n_hidden=768 --n_head=4 --n_kv_head=2 --block_size=2048 --softcap=30"
QWEN += " --n_layer=28 --n_embd=2048 --n_hidden=6144 --n_head=16 --n_kv_head=8 --block_size=8192"
QWEN += " --gradient_accumulation_steps=4 --activation_checkpointing"


class Contest(NamedTuple):
    run: Callable[[Bench], Iterator[Row]]
    title: str
    target: str
    gpu: bool = False  # whether it is one of a CUDA card's, or else of the other devices'


CONTESTS = {
    "race": Contest(race, "Time to nanoGPT's loss", "40 times sooner in any shape; 1.53 at its shape in its time"),
    "smollm": Contest(
        partial(training, flags=SMOLLM), "SmolLM2-135M, length 1024", "1.15 times, in 0.85 of the memory"
    ),
    "softcap": Contest(
        partial(training, flags=SOFTCAP), "Qwen3's vocabulary, softcap", "2.2 times, in 0.3 of the memory"
    ),
    "generate": Contest(generation, "Greedy generation, the same tokens", "1.8 times"),
    "overhead": Contest(overhead, "Data, guards, logging and checkpoints", "under 3% of the time"),
    "fineweb": Contest(partial(training, flags="fineweb.py"), "The FineWeb config", "45% of an H100, 1.5 times", True),
    "qwen": Contest(partial(training, flags=QWEN), "Qwen3-1.7B, length 8192", "45% of an H100, 1.5 times", True),
}


def parse() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__, formatter_class=layout)
    parser.add_argument("contests", nargs="*", metavar="CONTEST", help=f"{', '.join(CONTESTS)} (the device's own)")
    parser.add_argument("--nanogpt", type=Path, metavar="PATH", help="a checkout of nanoGPT, to race on the CPU")
    parser.add_argument("--source", help="the text to race on (Tiny Shakespeare, downloaded)")
    parser.add_argument("--model", default="openai-community/gpt2", help="the model that generates (%(default)s)")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (the best there is)")
    parser.add_argument("--uncompiled", action="store_true", help="leave out the rows with transformers compiled")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which test the benchmark and measure nothing")
    parser.add_argument(
        "--out_dir", type=Path, default=Path("out/bench"), help="for the JSON and the chart (%(default)s)"
    )
    args = parser.parse_intermixed_args()
    for name in args.contests:
        choose("contest", name, CONTESTS)
    if args.nanogpt:
        if args.device not in (None, "cpu"):
            raise UserError("nanoGPT's recipe is for a CPU.\nLeave out --device, or --nanogpt.")
        args.device = "cpu"
        args.nanogpt = args.nanogpt.expanduser().resolve()
        if not all((args.nanogpt / name).is_file() for name in ("train.py", "config/train_shakespeare_char.py")):
            raise UserError(
                f"{args.nanogpt} is not a checkout of nanoGPT.\nClone karpathy/nanoGPT, and name its folder."
            )
    return args


def main() -> None:
    args = parse()
    device = pick_device(args.device)
    names = args.contests or [name for name, contest in CONTESTS.items() if contest.gpu == (device.type == "cuda")]
    if set(names) - {"race", "overhead"} and not importlib.util.find_spec("transformers"):
        raise UserError("the benchmark's peer, transformers, is not installed.\nRun: pip install transformers")
    folder, dtype = args.out_dir.expanduser().resolve(), pick_dtype(None, device)
    folder.mkdir(parents=True, exist_ok=True)
    hardware = bench_report.hardware(device, dtype)
    print(bench_report.describe(hardware), flush=True)
    results: dict[str, Any] = {"format": FORMAT, "toy": args.toy, "hardware": hardware, "contests": {}}
    failed: dict[str, Exception] = {}
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "compiled"))  # nobody starts with a warm cache
        choices = {key: getattr(args, key) for key in ("nanogpt", "source", "model", "toy")}
        peaks = {key: hardware[key] for key in ("peak_flops", "peak_bytes_per_s")}
        bench = Bench(device, dtype, scratch=Path(scratch), compiled=not args.uncompiled, **choices, **peaks)
        for name in dict.fromkeys(names):
            contest = CONTESTS[name]
            note(f"\nrunning {name}")
            entry: dict[str, Any] = {"title": contest.title, "target": contest.target, "rows": []}
            results["contests"][name] = entry
            try:
                for row in contest.run(bench):
                    entry["rows"].append(row)
            except (JobFailed, RunError, UserError) as error:  # the others may still run, offline or on a small card
                entry["error"], failed[name] = str(error), error
                warn(f"{name} failed: {error}")
            print(f"\n{bench_report.table(entry)}", flush=True)
            write_json(folder / "results.json", results)
    bench_report.chart(results, folder / "chart.png")
    note(f"\nwrote results.json and chart.png in {folder}")
    if failed:
        kind = UserError if all(isinstance(error, UserError) for error in failed.values()) else RunError
        cure = "\nWithout a network, --source and --model take local copies." * (kind is UserError)
        raise kind(f"{', '.join(failed)} failed; the causes are above.{cure}")


if __name__ == "__main__":
    run_command(main)
