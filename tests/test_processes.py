"""Real processes, real signals, and two gloo ranks on loopback."""

import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_run, events, finish, flags, losses, saved_steps, start, tensors, wait_until

from harness import files
from harness.errors import UserError
from train import train

pytestmark = pytest.mark.usefixtures("workspace")
# Odd sizes, so that shards are uneven; a tied head and gains, so that every kind of weight is there.
SHARED = {"arch": "qwen3", "n_hidden": 45, "gradient_accumulation_steps": 4, "batch_size": 2, "eval_iters": 3}
WATCHED = {
    "prompts": "the ",
    "sample_interval": 10,
    "max_new_tokens": 20,
    "eval_texts": "corpus.txt",
    "eval_text_chars": 50,
}


def steps_reached(step, run="run"):
    return lambda: len(losses(run)) >= step


def with_fault(code):
    """A train.py that runs `code` first."""
    imports = "import os, signal, torch, data, model, train\nrank = int(os.environ['RANK'])"
    Path("faulty.py").write_text(f"{imports}\n{code}\ntrain.run_command(train.main)")
    return str(Path("faulty.py").resolve())


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_same_command_goes_on(tiny, signum):
    changes = {"dropout": 0.1, "max_iters": 150, "eval_interval": 50}
    process = start(*flags(**changes))
    wait_until(steps_reached(3), process)
    while process.poll() is None:  # again and again, as schedulers and impatient people do
        process.send_signal(signum)
        time.sleep(0.01)
    assert "Traceback" not in finish(process, status=128 + signum)
    assert saved_steps("run")[-1] == len(losses("run")) < 150
    train(tiny(**changes))
    train(tiny(out_dir="whole", **changes))
    assert_same_run("run", "whole")


def test_a_long_step_is_dropped_and_a_live_run_alone_holds_its_folder(tiny):
    process = start(*flags(gradient_accumulation_steps=20_000, batch_size=1))
    wait_until(lambda: Path("run/best").exists(), process)
    with pytest.raises(UserError, match="another run is using"):
        train(tiny())
    process.terminate()
    finish(process, status=143)
    assert not losses("run")
    assert train(tiny())["steps"] == 20


def test_a_real_write_failure_is_named_and_the_checkpoint_before_survives(tiny):
    train(tiny(max_iters=10))
    process = start(*flags(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    output = finish(process, status=1)
    assert "disk is full" in output and "Traceback" not in output
    assert saved_steps("run") == [10] and files.is_whole(Path("run/checkpoints/step_000010"))


def test_without_a_compiler_one_warning_and_an_uncompiled_run(workspace):
    env = {"CXX": str(workspace / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(workspace / "cache")}
    output = finish(start(*flags(compile=True, max_iters=3), env=env))
    assert output.count("running uncompiled") == 1 and "Traceback" not in output and len(losses("run")) == 3


@pytest.mark.parametrize(
    "way", [{}, {"fsdp": True}, {"fsdp": True, "keep_gathered": False, "offload_optimizer": True}], ids=str
)
def test_two_ranks_follow_one_process(tiny, way):
    changes = SHARED | WATCHED | {"dropout": 0.1, "activation_checkpointing": bool(way), "export_interval": 15}
    finish(start(*flags(**way, **changes), ranks=2))
    train(tiny(out_dir="one", **changes))
    assert len(losses("run")) == 20 and losses("run") == pytest.approx(losses("one"), abs=1e-3)
    for event, key in [("eval", "val_loss"), ("eval", "val_bpb"), ("text", "perplexity")]:
        assert [row[key] for row in events("run", event)] == pytest.approx(
            [row[key] for row in events("one", event)], rel=1e-3
        )
    assert [row["text"] for row in events("run", "sample")] == [row["text"] for row in events("one", "sample")]
    last = "checkpoints/step_000020"
    torch.testing.assert_close(tensors(f"run/{last}"), tensors(f"one/{last}"), atol=2e-3, rtol=1e-2)
    assert len(list(Path("run", last).glob("model-*"))) == 1 + bool(way) and Path("run/export/step_000015").is_dir()


def test_two_sharded_ranks_then_one_then_two_see_the_same_batches(tiny):
    changes = SHARED | {"decay_lr": False, "tie_embeddings": True, "stream": True, "shard_tokens": 300}
    finish(start(*flags(fsdp=True, max_iters=6, **changes), ranks=2))
    train(tiny(max_iters=12, **changes))
    finish(start(*flags(fsdp=True, max_iters=20, **changes), ranks=2))
    train(tiny(out_dir="one", **changes))
    assert losses("run") == pytest.approx(losses("one"), abs=1e-3)
    last = "checkpoints/step_000020"
    torch.testing.assert_close(tensors(f"run/{last}"), tensors(f"one/{last}"), atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_what_one_rank_alone_meets_all_ranks_act_on(fsdp):
    script = with_fault("""
import sample
forward = model.Transformer.forward
fixed_batch = data.FixedRows.batch
passes = []
batches = []
def spoilt_forward(self, *args, **options):
    output = forward(self, *args, **options)
    if self.training:
        passes.append(1)
        if rank == 1 and len(passes) == 6:
            output["loss"] = output["loss"] * torch.nan
    return output
def signalled_batch(self, numbers):
    batches.append(1)
    if rank == 1 and len(batches) == 5:  # the first batch of the evaluation at step 10
        signal.raise_signal(signal.SIGTERM)
    return fixed_batch(self, numbers)
def pick_tokens(self, logits, context):  # rank 1 alone draws the stop token
    return torch.tensor([self.tokenizer.eos_id if rank == 1 else 9])
model.Transformer.forward = spoilt_forward
data.FixedRows.batch = signalled_batch
sample.Sampler.pick_tokens = pick_tokens
""")
    output = finish(start(*flags(fsdp=fsdp, **SHARED | WATCHED), ranks=2, script=script), status=1)
    assert "stopped by SIGTERM" in output and [row["step"] for row in events("run", "skip")] == [2]
    assert saved_steps("run") == [10] and [row["step"] for row in events("run", "eval")] == [0]


def test_ddp_exchanges_gradients_once_a_step():
    script = with_fault("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
def counting(module, **options):
    ddp = torch.nn.parallel.DistributedDataParallel(module, **options)
    def hook(state, bucket):
        if rank == 0 and bucket.is_last():
            print("exchange", flush=True)
        return allreduce_hook(state, bucket)
    ddp.register_comm_hook(None, hook)
    return ddp
train.DistributedDataParallel = counting
""")
    output = finish(start(*flags(max_iters=5, gradient_accumulation_steps=6), ranks=2, script=script))
    assert output.splitlines().count("exchange") == 1 + 5  # the discarded pass, then the steps


def test_the_threads_of_the_last_exchange_end_before_python_does():
    """One that outlives it can abort a run that has finished."""
    script = with_fault("""
import atexit, gc, psutil
gc.disable()
threads = lambda: {thread.id for thread in psutil.Process().threads()}
new_group = torch.distributed.new_group
started = []
def watched(**options):
    before = threads()
    group = new_group(**options)
    started.append(threads() - before)
    return group
torch.distributed.new_group = watched
atexit.register(lambda: print(f"started: {bool(started[0])}, left: {len(started[0] & threads())}"))
""")
    output = finish(start(*flags(max_iters=2, fsdp=True), ranks=2, script=script))
    assert output.count("started: True, left: 0") == 2, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "changes"), [(3, {}), (1, {"compile": True}), (2, {"compile": True, "fsdp": True})], ids=str
)
def test_a_signal_to_the_launcher_resumes_bit_for_bit(ranks, changes):
    changes = (
        SHARED
        | changes
        | {"gradient_accumulation_steps": 6, "dropout": 0.1, "max_iters": 60, "activation_checkpointing": True}
    )
    finish(start(*flags(out_dir="whole", **changes), ranks=ranks))
    process = start(*flags(**changes), ranks=ranks)
    wait_until(steps_reached(3), process)
    process.terminate()
    finish(process, status=143 if ranks == 1 else 1)
    assert saved_steps("run")[-1] == len(losses("run")) < 60
    finish(start(*flags(**changes), ranks=ranks))
    assert_same_run("run", "whole")
    assert events("run", "start")[-1]["settings"]["compile"] == changes.get("compile", False)


def test_a_script_trains_twice_under_torchrun(workspace):
    calls = "\n".join(f"train({TINY!r}, max_iters=2, out_dir={name!r})" for name in ("first", "second"))
    Path("twice.py").write_text(f"from train import train\n{calls}\n")
    finish(start(script=workspace / "twice.py", ranks=2))
    assert_same_run("second", "first")
