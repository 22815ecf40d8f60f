"""What the tests of whole runs share: a corpus, real subprocesses, and readers of a run's folder."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from harness.checkpoints.folders import checkpoints
from harness.checkpoints.tensors import stored_tensors
from harness.runs.command import parse_train_args
from harness.settings.cli import read_config, stack
from harness.settings.defaults import Facts, resolve
from harness.tokenizer.chat import chat_format
from model import PRESETS, ModelConfig, Transformer
from train import train

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TINY = {
    "source": "corpus.txt", "tokenizer": "char", "out_dir": "run", "device": "cpu",
    "n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 16, "batch_size": 4,
    "max_iters": 20, "eval_interval": 10, "eval_iters": 2, "log_interval": 1,
}  # fmt: skip


def write_corpus(path, sentences=300, seed=0):
    """Sentences from a small grammar, so that there is something to learn."""
    pick = random.Random(seed).choice
    nouns, verbs = ["miller", "wheel", "river", "stone", "café", "sack"], ["turns", "grinds", "feeds", "lifts"]
    text = "".join(f"the {pick(nouns)} {pick(verbs)} the {pick(nouns)}.\n" for _ in range(sentences))
    path.write_text(text, encoding="utf-8")


def random_model(arch="gpt", seed=0, **changes):
    """A small model with every weight away from its start, where zeros would hide mistakes."""
    shape = {"vocab_size": 50, "block_size": 48, "n_layer": 2, "n_head": 4, "n_embd": 32}
    preset = {key: min(value, 6) if key.endswith("window") else value for key, value in PRESETS[arch].items()}
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(**shape | preset | changes))
    for p in model.parameters():
        p.data += 0.2 * torch.randn(p.shape)
    return model


def render_chat(tokenizer, messages):
    """A conversation's ids, and a mask that is true where they carry loss."""
    [(ids, mask)] = chat_format(tokenizer).encode([chat_format(tokenizer).render(messages)])
    return ids.tolist(), mask.tolist()


def train_from_args(*argv):
    """Train as `python train.py ARGV` would, in this process."""
    arguments = parse_train_args(argv)
    return train(*arguments.words, **arguments.flags)


def config_of(*configs, vocab_size=50, **flags):
    """The resolved settings of a new run from scratch, without a corpus or a machine."""
    layers = [config if isinstance(config, dict) else read_config(config) for config in configs]
    return resolve(stack([*layers, flags]), Facts(vocab_size=vocab_size))


def flags(**changes):
    return [f"--{key}={value}" for key, value in (TINY | changes).items()]


def start(*args, ranks=1, script="train.py", log="log.txt", **options):
    """Start a command in a process group of its own, under torchrun on loopback if there are several ranks."""
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    with Path(log).open("w") as file:
        command = [sys.executable, *(launcher if ranks > 1 else []), str(ROOT / script), *args]
        return subprocess.Popen(command, stdout=file, stderr=file, env=env, start_new_session=True, **options)


def finish(process, status=0, log="log.txt"):
    """Wait for a started command, check how it ended, and return what it printed."""
    try:
        process.wait(timeout=400)
    finally:
        kill(process)
    output = Path(log).read_text(encoding="utf-8")
    assert process.returncode == status, output
    return output


def kill(process):
    """SIGKILL a started command and its workers, as a machine that is taken away would."""

    if process.poll() is None:
        process.send_signal(signal.SIGSTOP)  # it must start no more workers
        family = psutil.Process(process.pid).children(recursive=True)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.kill()
        process.wait()
        wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):

    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        if (process and process.poll() is not None) or time.monotonic() > deadline:
            if process:
                kill(process)
            raise AssertionError(f"it never happened:\n{Path('log.txt').read_text(encoding='utf-8')}")
        time.sleep(0.002)


def events(run, event):
    path = Path(run, "metrics.jsonl")
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    rows = [json.loads(line, parse_constant=lambda name: 1 / 0) for line in lines]  # strict JSON has no NaN
    return [row for row in rows if row["event"] == event]


def losses(run):
    return [row["loss"] for row in events(run, "step")]


def tensors(folder):
    return {f"{stem}/{name}": t[:] for stem in ("model", "optimizer") for name, t in stored_tensors(Path(folder), stem)}


def saved_steps(run):
    return [int(folder.name[5:]) for folder in checkpoints(Path(run))]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(run, reference):
    """The same bits in the weights and the optimizer, and the same curves with each step once."""
    for ours, theirs in [
        (checkpoints(Path(run))[-1], checkpoints(Path(reference))[-1]),
        *((Path(run, name), Path(reference, name)) for name in ("final", "best")),
    ]:
        assert tensors(ours)
        torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=0, atol=0)
    for event, key in [
        ("step", "loss"),
        ("step", "lr"),
        ("eval", "val_loss"),
        ("sample", "text"),
        ("skip", "position"),
    ]:
        ours, theirs = ([(row["step"], row[key]) for row in events(folder, event)] for folder in (run, reference))
        assert ours == theirs
    ours, theirs = (json.loads(Path(folder, "result.json").read_text()) for folder in (run, reference))
    unlike = dict.fromkeys(["elapsed_s", "train_s", "out_dir"])
    assert ours | unlike == theirs | unlike
