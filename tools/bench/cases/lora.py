"""The case that finetunes on chats with LoRA, beside peft."""

from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec

import torch

from data import Batch
from harness.checkpoints.models import find_model
from harness.files import Json
from harness.settings.defaults import Facts, resolve
from optim import schedule
from prepare import open_corpus
from tools.bench.cases.bench import Bench, train_batches, val_batches
from tools.bench.cases.offline import chats_named, model_named
from tools.bench.jobs import our_job, peer_job
from tools.bench.results import Row
from tools.bench.workers import huggingface, ours

LORA = {
    "lora_rank": 16,
    "optimizer": "adamw",
    "compile": False,
    "block_size": 256,
    "batch_size": 2,
    "max_iters": 24,
    "eval_interval": 0,
    "eval_iters": 6,
    "log_interval": 1,
}
ON_A_GPU = {"block_size": 1024, "batch_size": 8, "max_iters": 50}


def finetuning(bench: Bench) -> Iterator[Row]:
    """Yields the held-out loss, time and memory of nanomill and, where they are installed, of peft and of four bits."""
    task = {"init_from": model_named(bench.options.base, bench), "source": chats_named(bench.options.chats, bench)}
    recipes: list[Json] = [task, LORA, ON_A_GPU if bench.device.type == "cuda" else {}]
    plain = bench.given("lora", *recipes)
    peft_work = work_for_peft(bench, plain)

    jobs = {}
    if find_spec("peft"):
        jobs["peft"] = peer_job(huggingface.train_lora, peft_work)
    jobs["nanomill"] = our_job(ours.whole_run, ours.RunWork(plain, turn_each_step=True))
    if find_spec("bitsandbytes"):
        four_bits = bench.given("lora-nf4", *recipes, {"quantize": "nf4"})
        jobs["nanomill, four bits"] = our_job(ours.whole_run, ours.RunWork(four_bits, turn_each_step=True))
    finished = bench.run(jobs)

    for name in jobs:
        run = finished[name].result
        row = Row(name, loss=run.val_loss, train_s=run.train_s, memory_gb=run.memory_gb)
        if "peft" in jobs and name != "peft":
            peft = finished["peft"].result
            assert run.memory_gb and peft.memory_gb
            row.speed_ratio = peft.train_s / run.train_s
            row.memory_ratio = run.memory_gb / peft.memory_gb
        yield row


def work_for_peft(bench: Bench, given: Json) -> huggingface.LoraWork:
    """Returns the batches, rates and adapters of our run with these settings. It also prepares our bins, untimed."""
    base = find_model(given["init_from"])
    cfg = resolve(given, Facts(base_model=base.settings))
    with closing(open_corpus(cfg, base.tokenizer())) as corpus:
        train = [with_positions(batch) for batch in train_batches(corpus, cfg)]
        val = [with_positions(batch) for batch in val_batches(corpus, cfg)]
    return huggingface.LoraWork(
        model_name=cfg.init_from,
        rank=cfg.lora_rank,
        alpha=cfg.lora_alpha,
        betas=(cfg.beta1, cfg.beta2),
        grad_clip=cfg.grad_clip,
        rates=[cfg.learning_rate * schedule(cfg, step) for step in range(cfg.max_iters)],
        train=train,
        val=val,
        device=bench.device,
        dtype=bench.dtype,
    )


def with_positions(batch: Batch) -> huggingface.ChatBatch:
    if batch.documents is None:  # running text
        positions = torch.arange(batch.inputs.size(1)).expand_as(batch.inputs)
    else:
        positions = batch.documents.positions
    return huggingface.ChatBatch(batch.inputs, batch.targets, positions)
