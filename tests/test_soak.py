"""SIGKILL at random moments. For the full soak: NANOMILL_KILLS=100 python -m pytest -s tests/test_soak.py"""

import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import LOOPBACK, ROOT, assert_same_run, events, flags, wait_until

import train

# Each start is a fork of a server that has imported torch and run nothing, since a kill in an import proves nothing.
forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["train", "torch._dynamo", "torch.distributed.fsdp", "matplotlib.figure", "pytest"])
RUN = {"arch": "qwen3", "dropout": 0.1, "tokenizer": "bpe300", "gradient_accumulation_steps": 2, "max_iters": 16}
RUN |= {"save_interval": 2, "eval_interval": 4, "prompts": "the", "sample_interval": 8, "max_new_tokens": 4}


def command(args, env):
    os.environ.update(env)
    os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["train.py", *args]
    train.run_command(train.main)


def start_ranks(ranks, **changes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = LOOPBACK | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(ranks),
        }
    args = flags(**RUN | changes)
    processes = [
        forks.Process(target=command, args=(args, env | {"RANK": str(rank)}), daemon=True) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def statuses(processes):
    for process in processes:
        process.join(300)
    return {process.exitcode for process in processes}


def kill_at_random(chance, ranks, changes, run, data, seconds):
    """Start the command, kill it as it prepares, saves, or trains for up to `seconds`, and say what it was doing."""

    def prepared():
        return any(data.glob("[!.]*/meta.json"))

    starts, preparing = len(events(run, "start")), not prepared() and not any(data.glob(".*.draft"))
    processes = start_ranks(ranks, out_dir=run, data_dir=data, **changes)
    try:
        if preparing:
            wait_until(lambda: prepared() or any(data.glob(".*.draft")))
            time.sleep(chance.uniform(0, 0.03))
        else:
            wait_until(lambda: len(events(run, "start")) > starts or not processes[0].is_alive())
            time.sleep(chance.uniform(0, seconds))
            if chance.random() < 0.3:
                wait_until(lambda: any(run.glob("checkpoints/.*.draft/*")) or not processes[0].is_alive())
    finally:
        for process in chance.sample(processes, ranks):
            process.kill()
    if -signal.SIGKILL not in (ended := statuses(processes)):
        assert ended == {0}, Path("log.txt").read_text()
        return None
    return "preparing" if not prepared() else "saving" if any(run.rglob(".*.draft")) else "training"


LORA = dict.fromkeys(["tokenizer", "n_layer", "n_head", "n_embd"]) | {"init_from": "base", "lora_rank": 2}
KINDS = {"one": (1, {}, 0.4), "lora": (1, LORA, 0.2), "ddp": (2, {}, 0.2), "fsdp": (2, {"fsdp": True}, 0.2)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_is_killed_again_and_again_ends_on_the_same_bits(workspace, monkeypatch, kind):
    def ends_well(**settings):
        assert statuses(start_ranks(ranks, **settings)) == {0}, Path("log.txt").read_text()

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ranks, changes, share = KINDS[kind]
    chance, wanted = random.Random(kind), round(share * int(os.environ.get("NANOMILL_KILLS", 15)))
    if kind == "lora":
        ends_well(out_dir="base", max_iters=4)
    ends_well(out_dir="whole", **changes)
    seconds = json.loads(Path("whole/result.json").read_text())["elapsed_s"] / 2
    kills, runs = Counter(), 0
    while kills.total() < wanted:
        runs += 1
        run, data = Path(f"run{runs}"), Path(f"data{runs}")
        for _ in range(min(8, wanted - kills.total())):
            if not (run / "result.json").exists() and (
                moment := kill_at_random(chance, ranks, changes, run, data, seconds)
            ):
                kills[moment] += 1
        ends_well(out_dir=run, data_dir=data, **changes)
        assert_same_run(run, "whole")
    print(f"{kills.total()} kills in {runs} runs: {dict(kills)}")
