"""What the benchmark shows: the machine and its limits, a table for each case, and a chart."""

import io
import platform
import re
import timeit
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from harness import devices
from harness.files import write_file
from harness.report.logger import provenance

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
    facts |= {
        "device": devices.device_name(device),
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "system": platform.platform(terse=True),
        "dtype": str(dtype).removeprefix("torch."),
        "measured_flops": measured,
        "peak_flops": (device.type == "cuda" and devices.peak_flops(device, dtype)) or measured,
        "peak_bytes_per_s": long.nbytes / fastest(long.sum),
    }
    if device.type == "cuda":
        square = long = product = torch.empty(0)
        torch.cuda.empty_cache()  # the workers need the room
    return facts


def describe(facts: dict[str, Any]) -> str:
    versions = ", ".join(
        f"{key} {facts['versions'][key]}" for key in ("torch", "transformers") if key in facts["versions"]
    )
    published = f" (published: {facts['peak_flops'] / 1e9:,.0f})" * (facts["peak_flops"] != facts["measured_flops"])
    return (
        f"{facts['device']}, {facts['processor']}, {facts['dtype']}, {versions}\n"
        f"measured peak: {facts['measured_flops'] / 1e9:,.0f} GFLOP/s{published}, "
        f"{facts['peak_bytes_per_s'] / 1e9:,.0f} GB/s from memory"
    )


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
    """The race as loss against time, and the other cases as bars of their ratios."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    rows = [(case["title"], row) for case in results["contests"].values() for row in case["rows"]]
    racers = [row for _, row in rows if "loss" in row]
    pairs = [(title, row) for title, row in rows if "loss" not in row and row.keys() & {"speed_ratio", "overhead"}]
    figure = Figure(figsize=(12 if racers and pairs else 7, 4.6), layout="constrained")
    panels = list(figure.subplots(1, max(1, bool(racers) + bool(pairs)), squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    if racers:
        panel = panels.pop(0)
        for row, shape in zip(racers, cycle("Xos^Dv")):
            label = f"{row['name']}: {row['loss']:.3f} in {row['train_s']:.1f} s"
            colour = "C0" if row["name"].startswith("nanomill") else "0.35"
            panel.plot(row["train_s"], row["loss"], shape, color=colour, markersize=9, label=label)
        panel.set(xscale="log", xlabel="training time (s)", ylabel="validation loss (nats a character)")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.legend(fontsize="small", markerscale=0.7)
        panel.grid(alpha=0.25, which="both")
    if pairs:
        ratios = [row.get("speed_ratio") or 1 - row["overhead"] for _, row in pairs]
        bars = panels[0].barh(range(len(pairs)), ratios, tick_label=[f"{title}\n{row['name']}" for title, row in pairs])
        memory = [f" in {row['memory_ratio']:.2f} of the memory" if "memory_ratio" in row else "" for _, row in pairs]
        panels[0].bar_label(
            bars, [f"{r:.2f}x{m}" for r, m in zip(ratios, memory, strict=True)], padding=4, size="small"
        )
        panels[0].axvline(1, color="0.35", linewidth=1, zorder=0)
        panels[0].set(xlabel="speed, as a multiple of the peer's", xlim=(0, 1.7 * max(ratios)))
        panels[0].tick_params(axis="y", labelsize="small")
        panels[0].invert_yaxis()
    facts = results["hardware"]
    figure.suptitle(f"{facts['device']}, {facts['processor']}" + ", at toy sizes" * results["toy"], fontsize="medium")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_file(to, picture.getvalue())
