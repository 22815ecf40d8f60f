"""Tells apart the versions of the source that made some runs, and shows how they differ."""

import difflib

from harness.runs.code import differ_in_meaning, read_copy
from tools.comparison.runs import LoggedRun

LONGEST_DIFF = 200  # lines


def source_of(run: LoggedRun, name: str) -> bytes:
    return read_copy(run.folder / "code" / name, run.code.get(name, "")) or b""


def edited_files(one: LoggedRun, other: LoggedRun) -> list[str]:
    """Returns the files that differ by more than comments and layout. If a copy is lost, the hashes decide."""
    names = []
    for name in sorted(one.code | other.code):
        if one.code.get(name) == other.code.get(name):
            continue
        old = source_of(one, name)
        new = source_of(other, name)
        if not old or not new or differ_in_meaning(old, new):
            names.append(name)
    return names


def first_of_each_version(runs: list[LoggedRun]) -> list[LoggedRun]:
    firsts: list[LoggedRun] = []
    for run in runs:
        if all(edited_files(first, run) for first in firsts):
            firsts.append(run)
    return firsts


def version_of(run: LoggedRun, firsts: list[LoggedRun]) -> str:
    """Returns "A" for the first version of the code, "B" for the second, and so on."""
    number = next(i for i, first in enumerate(firsts) if not edited_files(first, run))
    return chr(ord("A") + number) if number < 26 else str(number + 1)


def code_diff(firsts: list[LoggedRun]) -> str:
    """Takes a run of each version, and returns the changes from the first one's code to each other's."""
    original = firsts[0]
    lines = []
    for run in firsts[1:]:
        lines.append(f"\nFrom code A ({original.folder}) to code {version_of(run, firsts)} ({run.folder}):")
        if not original.code or not run.code:
            lines.append("One of them has no copy of its source.")
            continue
        changes: list[str] = []
        for name in edited_files(original, run):
            old = source_of(original, name).decode(errors="replace").splitlines()
            new = source_of(run, name).decode(errors="replace").splitlines()
            changes += difflib.unified_diff(old, new, name, name, n=2, lineterm="")
        lines += changes[:LONGEST_DIFF]
        if len(changes) > LONGEST_DIFF:
            lines.append(f"For the rest: diff -ru {original.folder / 'code'} {run.folder / 'code'}")
    return "\n".join(lines)
