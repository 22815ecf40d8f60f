"""What the benchmark shows: the machine and its limits, a table for each case, and a chart."""

import platform
import re
import timeit
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from harness import devices
from harness.report.logger import provenance
from harness.report.plots import picture

PEERS = ("torch", "transformers")
COLUMNS = {
    "loss": ("loss", "{:.3f}"),
    "train_s": ("training", "{:.2f} s"),
    "process_s": ("process", "{:.1f} s"),
    "tokens_per_s": ("tokens/s", "{:,.1f}"),
    "share_of_peak": ("of peak", "{:.0%}"),
    "memory_gb": ("memory", "{:.2f} GB"),
    "planned_gb": ("planned", "{:.2f} GB"),
    "speed_ratio": ("speed", "{:.2f}x"),
    "memory_ratio": ("memory", "{:.2f}x"),
    "overhead": ("overhead", "{:.1%}"),
}


def hardware(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The machine, with its limits as measured now. A GPU's published peak is used where known, as MFU has it."""

    def fastest(work: Callable[[], torch.Tensor]) -> float:
        times: list[float] = []
        while sum(times) < 3:  # long enough to meet a quiet moment on a shared machine
            times.append(timeit.timeit(lambda: work().flatten()[0].item(), number=1))  # `item` waits for a GPU
        return min(times)

    size = 8192 if device.type == "cuda" else 1024
    square, long = torch.rand(size, size, dtype=dtype, device=device), torch.ones(2**27, device=device)
    product = torch.empty_like(square)
    measured = 2 * size**3 / fastest(lambda: torch.mm(square, square, out=product))
    facts, info = provenance(), Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    processor = names[0] if names else platform.processor() or platform.machine()
    with suppress(PackageNotFoundError):
        facts["versions"]["transformers"] = version("transformers")
    return facts | {
        "device": devices.device_name(device),
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "system": platform.platform(terse=True),
        "dtype": str(dtype).removeprefix("torch."),
        "measured_flops": measured,
        "peak_flops": (device.type == "cuda" and devices.peak_flops(device, dtype)) or measured,
        "peak_bytes_per_s": long.nbytes / fastest(long.sum),
    }


def describe(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{key} {number}" for key, number in facts["versions"].items() if key in PEERS)
    published = f" (published: {facts['peak_flops'] / 1e9:,.0f})" * (facts["peak_flops"] != facts["measured_flops"])
    peaks = f"{facts['measured_flops'] / 1e9:,.0f} GFLOP/s{published}, {facts['peak_bytes_per_s'] / 1e9:,.0f} GB/s"
    return f"{facts['device']}, {facts['processor']}, {facts['dtype']}, {versions}\nmeasured peak: {peaks} from memory"


def table(contest: dict[str, Any]) -> str:
    rows = contest["rows"]
    keys = [key for key in COLUMNS if any(key in row for row in rows)]
    lines = [["", *(COLUMNS[key][0] for key in keys)]]
    lines += [[row["name"], *(COLUMNS[key][1].format(row[key]) if key in row else "" for key in keys)] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    text = ["  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines]
    failed = ["  failed"] * ("error" in contest)
    return "\n".join([contest["title"], *filter(None, text), *failed])


def chart(results: dict[str, Any], to: Path) -> None:
    """A bar for each row that has a ratio to its peer."""
    rows = {f"{case['title']}\n{row['name']}": row for case in results["contests"].values() for row in case["rows"]}
    rows = {name: row for name, row in rows.items() if row.keys() & {"speed_ratio", "overhead"}}
    ratios = [row.get("speed_ratio") or 1 - row["overhead"] for row in rows.values()]
    memory = [f" in {row['memory_ratio']:.2f} of the memory" if "memory_ratio" in row else "" for row in rows.values()]
    with picture(to, 9, 1.5 + 0.45 * len(rows), {"font.size": 9}) as figure:
        panel, facts = figure.subplots(), results["hardware"]
        bars = panel.barh(list(rows), [ratio - 1 for ratio in ratios], left=1)
        panel.bar_label(bars, [f"{ratio:.2f}x{text}" for ratio, text in zip(ratios, memory, strict=True)], padding=4)
        panel.set(xscale="log", xlim=(0.2, 4 * max([1, *ratios])), xlabel="speed, as a multiple of the peer's")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.invert_yaxis()
        figure.suptitle(f"{facts['device']}, {facts['processor']}" + ", at toy sizes" * results["toy"])
