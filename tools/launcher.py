"""The installed `nanomill` command. It runs the same files that a checkout does."""

import runpy
import sys

COMMANDS = {
    "train": ("train", "prepare the data if needed, then train or resume"),
    "sample": ("sample", "generate text, or chat"),
    "prepare": ("prepare", "write token bins only"),
    "evaluate": ("tools.evaluate", "score a model on a text or a task"),
    "export": ("tools.export", "write a Hugging Face model folder"),
    "sweep": ("tools.sweep", "train a grid of corpora and tokenizers"),
    "plot": ("tools.plot", "overlay runs' curves"),
    "bench": ("tools.bench", "measure speed and memory beside the peers"),
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name not in COMMANDS:
        unknown = "" if name in ("-h", "--help") else f"error: unknown command {name}.\n"
        listed = "".join(f"\n  {key:<10}{text}" for key, (_, text) in COMMANDS.items())
        print(f"{unknown}usage: nanomill COMMAND [--help]\n{listed}", file=sys.stderr if unknown else sys.stdout)
        sys.exit(2 if unknown else 0)
    del sys.argv[1]
    prefix = str(__package__).removesuffix("tools")  # "nanomill." when installed
    runpy.run_module(prefix + COMMANDS[name][0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":  # torchrun -m nanomill.tools.launcher train ...
    main()
