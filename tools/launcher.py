"""This is the installed `nanomill` command. It runs the same files that a checkout does."""

import runpy
import sys
from dataclasses import dataclass


@dataclass
class Command:
    module: str
    summary: str


COMMANDS = {
    "train": Command("train", "prepare the data if needed, then train or resume"),
    "sample": Command("sample", "generate text, or chat"),
    "prepare": Command("prepare", "write token bins only"),
    "evaluate": Command("tools.evaluate", "score a model on a text or a task"),
    "export": Command("tools.export", "write a Hugging Face folder, or a GGUF file"),
    "merge": Command("tools.merge", "average two models, or add to one the difference of two others"),
    "sweep": Command("tools.sweep", "train a grid of settings, or of corpora and tokenizers"),
    "plot": Command("tools.plot", "compare runs, in a table and a picture"),
    "bench": Command("tools.bench", "measure speed and memory beside the peers"),
}


def usage() -> str:
    """Returns the help text, which lists the commands."""
    lines = ["usage: nanomill COMMAND [--help]", ""]
    for name, command in COMMANDS.items():
        lines.append(f"  {name:<10}{command.summary}")
    return "\n".join(lines)


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(usage())
        sys.exit(0)
    if name not in COMMANDS:
        print(f"error: unknown command {name}.\n{usage()}", file=sys.stderr)
        sys.exit(2)
    del sys.argv[1]  # the command sees only its own arguments
    prefix = str(__package__).removesuffix("tools")  # "nanomill." when installed, and "" in a checkout
    runpy.run_module(prefix + COMMANDS[name].module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":  # torchrun -m nanomill.tools.launcher train ...
    main()
