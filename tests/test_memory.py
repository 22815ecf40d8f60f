"""The memory that a run finds, and what it does when that runs out all the same."""

import gc
import signal
import sys
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from corpora import save
from helpers import assert_same_run, config_of, events, finish, flags, losses, saved_steps, start
from test_fit import documents_of
from test_processes import with_fault
from test_resume import after_calls, stop_at

import data
import model
import optim
from harness import cgroups, fitting, hardware
from harness.compiling import compile_blocks
from harness.distributed import World
from harness.errors import RunError, Stopped
from harness.memory import MemoryEstimate
from harness.runs.run import Run
from harness.sizes import model_size
from train import train

GB = 10**9
CPU = World(torch.device("cpu"))
GPU = World(torch.device("cuda"), torch.bfloat16)
LARGE = {"n_layer": 12, "n_embd": 768, "block_size": 1024, "batch_size": 64, "compile": False, "dry_run": True}


# ---- What is free ----


def fitted(world, stored=None):
    return fitting.fit(config_of(LARGE), world, LARGE, stored or {})


def choices(cfg):
    return {key: getattr(cfg, key) for key in fitting.FITTED}


def planned(cfg, world):
    return MemoryEstimate(cfg, world, model_size(cfg)).total()


def mock_gpu(monkeypatch, others, ours=0):
    """A card of 24 GB, of which CUDA, other programs and this process hold some."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((23.6 - others - ours) * GB, 24 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: ours * GB)


def mock_host(monkeypatch, total, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total * GB, available=available * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=GB // 2))
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", Path("none"))


def test_a_gpu_is_fitted_by_what_other_programs_leave(monkeypatch):
    mock_gpu(monkeypatch, others=0)
    alone = fitted(GPU)
    mock_gpu(monkeypatch, others=0, ours=20)
    assert fitted(GPU) == alone
    mock_gpu(monkeypatch, others=14)
    assert planned(fitted(GPU), GPU) < 9.6 * GB < planned(alone, GPU)
    assert fitted(GPU, stored=choices(alone)) == fitted(GPU)
    mock_gpu(monkeypatch, others=23)
    assert "other programs" in fitting.memory_problem(fitted(GPU), GPU)


def test_a_resumed_run_keeps_its_choices_while_they_just_fit(monkeypatch):
    mock_gpu(monkeypatch, others=0)
    alone = fitted(GPU)
    mock_gpu(monkeypatch, others=23.59 - planned(alone, GPU) / GB)
    assert fitted(GPU, stored=choices(alone)) == alone != fitted(GPU)


def test_a_busy_host_tightens_a_new_run_but_neither_changes_nor_refuses_one(monkeypatch):
    mock_host(monkeypatch, total=32, available=31)
    alone = fitted(CPU)
    mock_host(monkeypatch, total=32, available=8)
    assert planned(fitted(CPU), CPU) < 8.5 * GB < planned(alone, CPU)
    assert fitted(CPU, stored=choices(alone)) == alone
    mock_host(monkeypatch, total=32, available=0.1)
    assert fitting.memory_problem(fitted(CPU), CPU) is None


SLURM_V2 = {
    "self": "0::/slurm/job_7/step_0",
    "slurm/memory.max": "max",
    "slurm/job_7/memory.max": 24 * GB,
    "slurm/job_7/memory.current": 23 * GB,
    "slurm/job_7/memory.stat": f"anon {20 * GB}\nfile {3 * GB}\ninactive_file {2 * GB}\nactive_file {GB}",
    "slurm/job_7/step_0/memory.max": "max",
    "slurm/job_8/memory.max": GB,
}
SLURM_V1 = {
    "self": "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/other/memory.limit_in_bytes": GB,
    "memory/slurm/job_7/memory.limit_in_bytes": 24 * GB,
    "memory/slurm/job_7/memory.usage_in_bytes": 23 * GB,
    "memory/slurm/job_7/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GB}\ntotal_active_file {GB}",
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": 30 * GB,
}
CONTAINER_V2 = {"self": "0::/", "memory.max": 24 * GB, "memory.current": 20 * GB}
CONTAINER_V1 = {
    "self": "4:memory:/docker/f00d",
    "memory/memory.limit_in_bytes": 24 * GB,
    "memory/memory.usage_in_bytes": 20 * GB,
}


@pytest.mark.parametrize("files", [SLURM_V2, SLURM_V1, CONTAINER_V2, CONTAINER_V1])
def test_a_jobs_own_limit_and_use_are_found(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    mock_host(monkeypatch, total=512, available=400)
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert hardware.host_bytes() == 24 * GB
    assert hardware.spare_host_bytes() == 4 * GB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert hardware.host_bytes() == 6 * GB
    assert hardware.spare_host_bytes() == GB


# ---- What is planned ----


def test_chats_are_not_padded_and_any_number_and_length_of_them_share_one_graph():
    graphs = []

    class Block(torch.nn.Module):
        def forward(self, x, context):
            return x + context.documents.bounds.diff().max() + 1000 * context.documents.longest

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    block = Block()
    compile_blocks(SimpleNamespace(blocks=[block]), config_of(compile=True))
    with torch.compiler.set_stance(force_backend=backend):
        for chats in (2, 3, 9, 288):
            documents = documents_of([[576 // chats] * chats])
            assert len(documents.bounds) == chats + 1
            assert block(torch.zeros(1), model.Context(None, documents=documents)) == 1001 * (576 // chats)
    assert len(graphs) == 1


def test_the_warm_up_compiles_all_that_a_run_on_chats_needs(workspace, monkeypatch):
    source = save(Path("chats.jsonl"), [{"question": "Why? " * (1 + i % 9), "answer": "So."} for i in range(90)])
    graphs = []
    monkeypatch.setattr(fitting, "compiler_works", lambda device: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(0) or graph))
    after_calls(monkeypatch, Run, "begin", 1, lambda: graphs.append("begun"))
    train(source=source, tokenizer="byte", n_embd=16, block_size=128, batch_size=2, max_iters=9, compile=True)
    assert len(graphs) > 1 and graphs[-1] == "begun"


def test_the_loss_takes_as_many_rows_as_the_memory_allows(monkeypatch):
    def loss_rows(**changes):
        given = LARGE | {"micro_batch_size": 16, "recomputed_blocks": 0, "offload_optimizer": False} | changes
        return fitting.fit(config_of(given, vocab_size=151_936), GPU, given, {}).loss_rows

    rows = [loss_rows(memory_gb=gb) for gb in range(10, 30)]
    assert rows == sorted(rows) and len(set(rows)) > 2 and all(count % 256 == 0 for count in rows)
    assert loss_rows(loss_rows=300) == 300


def test_the_plan_has_flash_attentions_rows_for_short_chats():
    cfg = config_of(LARGE, batch_size=16)
    plain = planned(cfg, GPU)
    cfg.chats_in_a_row = 288 / 16
    assert planned(cfg, GPU) - plain >= torch.empty(288 * 128, 12, 64, device="meta").nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="the allowance for the C allocator is that of Linux")
def test_a_cpu_run_stays_within_its_plan(workspace):
    shape = {"n_layer": 4, "n_embd": 128, "block_size": 128, "batch_size": 64, "max_iters": 6, "eval_interval": 2}
    finish(start(*flags(**shape, memory_gb=1.0, eval_iters=1)))
    assert events("run", "step")[-1]["peak_memory_gb"] <= 1.0


# ---- Running out all the same ----


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def limit_rows(monkeypatch, most, from_row=0):
    """Makes a training pass run out of memory with more rows than `most`, from a position in the data on."""
    batch = data.Corpus.batch

    def limited(corpus, first, size):
        if size > most and first >= from_row:
            run_out()
        return batch(corpus, first, size)

    monkeypatch.setattr(data.Corpus, "batch", limited)


def starts(key):
    return [(row["step"], row["settings"][key]) for row in events("run", "start")]


def test_a_run_that_runs_out_at_once_is_the_run_that_fits(tiny, monkeypatch, capsys):
    train(tiny(out_dir="whole", micro_batch_size=1, dropout=0.1))
    limit_rows(monkeypatch, most=1)
    train(tiny(dropout=0.1))
    assert_same_run("run", "whole")
    said = [line for line in capsys.readouterr().err.splitlines() if "out of memory" in line]
    assert [line.split()[-1] for line in said] == ["--micro_batch_size=2", "--micro_batch_size=1"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_running_out_in_a_pass_costs_no_step(tiny, monkeypatch, overwrite):
    stop_at(7, tiny(out_dir="whole"), monkeypatch)
    train(tiny(out_dir="whole", micro_batch_size=2))
    if overwrite:
        train(tiny(seed=5))
    limit_rows(monkeypatch, most=2, from_row=7 * 4)
    train(tiny(overwrite=overwrite))
    assert starts("micro_batch_size") == [(0, 4), (7, 2)]
    assert_same_run("run", "whole")


def test_running_out_before_the_old_run_is_removed_still_overwrites_it(tiny, monkeypatch):
    train(tiny(max_iters=2))
    after_calls(monkeypatch, optim.MuonAdamW, "__init__", 1, run_out)
    train(tiny(max_iters=2, overwrite=True))
    assert starts("micro_batch_size") == [(0, 2)]


@pytest.mark.parametrize(
    ("owner", "name", "call", "resumed_step"),
    [(data.FixedRows, "batch", 5, 10), (optim, "adamw_step", 2 * 13 + 2, 10)],
    ids=["in an evaluation", "in the middle of an update"],
)
def test_only_whole_steps_are_kept_and_given_flags_stay(tiny, monkeypatch, owner, name, call, resumed_step):
    train(tiny(out_dir="whole", micro_batch_size=4))
    after_calls(monkeypatch, owner, name, call, run_out)
    train(tiny(micro_batch_size=4))
    assert starts("recomputed_blocks") == [(0, 0), (resumed_step, 1)]
    assert_same_run("run", "whole")


def test_a_retry_keeps_its_folder_and_frees_the_model_before(tiny, monkeypatch):
    models = weakref.WeakSet()
    alive = []
    forward = model.Transformer.forward

    def counted(self, *args):
        models.add(self)
        alive.append(len(models))
        return forward(self, *args)

    monkeypatch.setattr(model.Transformer, "forward", counted)
    limit_rows(monkeypatch, most=1, from_row=8)
    gc.disable()
    try:
        result = train(tiny(out_dir=None, max_iters=4))
    finally:
        gc.enable()
    assert list(Path("out").iterdir()) == [Path(result["out_dir"])]
    assert len(losses(result["out_dir"])) == 4 and max(alive) == 1


def test_with_nothing_tighter_the_run_is_saved_and_the_cures_are_named(tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory.*\n.*micro_batch_size unset"):
        limit_rows(patch, most=0, from_row=3 * 4)
        train(tiny(micro_batch_size=4))
    assert saved_steps("run") == [3]
    train(tiny(micro_batch_size=4))
    assert starts("recomputed_blocks")[-1] == (3, 0)


def test_a_signal_is_not_lost_in_a_retry(tiny, monkeypatch):
    def stop_and_run_out():
        signal.raise_signal(signal.SIGTERM)
        run_out()

    after_calls(monkeypatch, data.Corpus, "batch", 4, stop_and_run_out)
    with pytest.raises(Stopped):
        train(tiny())
    assert saved_steps("run") == [3]


ONE_RANK_RUNS_OUT = """
batch = data.Corpus.batch
def limited(corpus, first, size):
    if rank == 1 and size > 1 and first >= 12 * 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return batch(corpus, first, size)
data.Corpus.batch = limited
"""


def test_after_one_rank_runs_out_the_same_command_goes_on_tighter_and_torch_warns_of_nothing(workspace):
    script = with_fault(ONE_RANK_RUNS_OUT)
    said = finish(start(*flags(), ranks=2, script=script), status=1)
    assert "same command again: it will take --micro_batch_size=1" in said
    assert "Warning" not in finish(start(*flags(), ranks=2, script=script))
    assert [size for _, size in starts("micro_batch_size")] == [2, 1]
    assert len(losses("run")) == 20
