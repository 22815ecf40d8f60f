"""Train a language model, or resume its run.

python train.py                                              two minutes on Python's own source, no download
python train.py config/shakespeare_char.py --max_iters=500   config files, then flags
torchrun --nproc_per_node=8 train.py config/fineweb.py       on many GPUs
"""

import harness  # noqa: F401 (sets thread defaults, so it comes before torch)

# isort: split
import json
import math
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from data import IGNORE, Corpus, FixedRows, mix
from harness import parallel
from harness.checkpoints.tensors import load_tensors
from harness.devices import seed_everything, to_device
from harness.errors import is_main, run_command
from harness.plan import guess_vocabulary
from harness.report.metrics import strict
from harness.run import Run, open_run
from harness.scoring import score_text
from harness.settings import Config
from harness.settings.cli import parse_run_args
from harness.settings.defaults import unit_scale
from model import Transformer, empty_model, model_config
from optim import MuonAdamW, build_optimizer, clip_gradients, schedule, set_learning_rates
from prepare import check_source, open_corpus
from prepare.excerpts import read_excerpts
from sample import continue_text


def train(cfg: Config) -> dict[str, Any]:
    """Train to the end, from the start or from the newest checkpoint, and return what result.json holds."""
    with open_run(cfg) as run:  # the device, the processes, the folder's lock and any checkpoint
        config = model_config(run.cfg, run.base)
        cfg = run.settle(asdict(config))
        if cfg.dry_run:
            return run.plan(empty_model(config, config.vocab_size or guess_vocabulary(cfg)))
        check_source(cfg)
        texts = run.world.on_main(partial(read_excerpts, cfg))
        with closing(run.load_corpus(open_corpus)) as corpus:
            if result := run.earlier_result():
                return result
            for text in [*cfg.prompts, *texts.values()]:
                corpus.tokenizer.check(text)  # a character that it lacks is refused now, not hours from now
            model = empty_model(config, corpus.tokenizer.vocab_size)
            run.plan(model)
            fill_model(run, model)
            if cfg.eval_only:
                with parallel.inference(model), run.autocast():
                    return evaluate(run, model, corpus)
            optimizer = build_optimizer(model, cfg)
            with run.training(model, optimizer):  # restores their state; saves if a signal stops the loop
                loop(run, model, optimizer, corpus, texts)
                result = run.finish()
            run.stop.check()  # a signal that came too late to stop this run still stops its caller
            return result


def fill_model(run: Run, model: Transformer) -> None:
    """Shard it before it has storage, and fill it a tensor at a time, so that no process needs room for all of it."""
    if run.sharded:
        parallel.shard(model, run.world, run.dtype)
    model.to_empty(device=run.world.device)
    saved = run.checkpoint or run.base
    weights = saved.weights() if saved else model.initial_weights(run.cfg.seed, unit_scale(run.cfg))
    load_tensors(model.state_dict(), weights)


def loop(run: Run, model: Transformer, optimizer: MuonAdamW, corpus: Corpus, texts: dict[str, str]) -> None:
    cfg, world, progress, scaler = run.cfg, run.world, run.progress, run.scaler
    if not progress.reviewed:  # step 0, or a review that a signal cut short
        review(run, model, corpus, texts)
    while progress.step < run.last_step:
        run.stop.check(ready=partial(corpus.ready, progress.position, run.rows_per_step))  # a stream may lag
        began = time.perf_counter()
        share = schedule(cfg, run.planned_steps - (run.last_step - progress.step), run.planned_steps)
        set_learning_rates(optimizer, share)

        # Accumulate. Each micro-batch is read while the GPU works on the one before.
        rows = range(progress.position, progress.position + run.rows_per_step)
        starts = rows[:: run.batch_size][world.rank :: world.size]  # of this process's micro-batches
        sums = torch.zeros(2, device=world.device)  # nats, targets
        for start in starts:
            seed_everything(mix(cfg.seed, start))  # so there is no random state to save, or for sampling to disturb
            inputs, targets = (to_device(x, world.device) for x in corpus.batch(start, run.batch_size))
            run.stop.check()  # a launcher will not wait for a long step: drop it, and do it again after resuming
            with parallel.exchanging(run.replica, start == starts[-1]):
                with run.autocast():
                    nats = run.replica(inputs, targets)
                scaler.scale(nats * (world.size / run.tokens_per_step)).backward()  # the processes' are averaged
            sums += torch.stack([nats.detach(), (targets != IGNORE).sum()])

        # Clip, check, step. The mean is over the whole step's targets, so it is one big batch's, however that is cut.
        # Loss and norm are global, so every process skips together.
        scaler.unscale_(optimizer)
        nats, count = world.sum(sums)
        grad_norm = clip_gradients(optimizer, cfg.grad_clip, scale=run.tokens_per_step / count)
        loss, grad_norm = torch.stack([nats / count, grad_norm]).tolist()  # the step's only wait for the GPU
        if finite := math.isfinite(loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad()
        progress.train_s += time.perf_counter() - began
        if not finite:
            run.skip_step(loss, grad_norm)
            continue

        run.log_step(loss, grad_norm, share)
        review(run, model, corpus, texts)
        if run.checkpoint_due():
            run.save()


def review(run: Run, model: Transformer, corpus: Corpus, texts: dict[str, str]) -> None:
    """Evaluate, sample and export, each if it is due."""
    cfg = run.cfg
    if run.due(cfg.eval_interval):
        with parallel.inference(model), run.autocast():
            scores = evaluate(run, model, corpus)
            for name, text in texts.items():
                run.report.text(name, perplexities(run, model, corpus, text))
        run.log_scores(scores)  # and keep the model in best/, if it is
    if cfg.prompts and run.due(cfg.sample_interval):
        with parallel.inference(model), run.autocast():
            for prompt in cfg.prompts:
                run.report.sample(prompt, sample_text(run, model, corpus, prompt))
    if cfg.export_interval and run.progress.step and run.progress.step % cfg.export_interval == 0:
        run.export_step()
    run.progress.reviewed = True


def evaluate(run: Run, model: Transformer, corpus: Corpus) -> dict[str, float]:
    """Loss on fixed rows of each split, and the validation split's in bits per byte."""
    val, train = corpus.fixed_rows("val"), corpus.fixed_rows("train")
    size, world, token_bytes = run.batch_size, run.world, corpus.tokenizer.token_bytes()

    def score(rows: FixedRows, batches: int) -> list[float]:
        indexes = range(min(rows.count, batches * run.cfg.batch_size or rows.count))  # 0 batches means all
        sums = torch.zeros(3, dtype=torch.float64)  # nats, targets, bytes
        for start in range(0, len(indexes), size * world.size):
            run.stop.check()
            inputs, targets = rows.batch(indexes[start + size * world.rank :][:size])
            nats = model(to_device(inputs, world.device), to_device(targets, world.device)).item()
            counted = targets[targets != IGNORE]
            sums += sums.new_tensor([nats, len(counted), token_bytes[counted].sum()])
        world.sum(sums)
        return (sums[0] / sums[1:]).tolist()

    val_loss, nats_per_byte = score(val, run.cfg.eval_iters)
    train_loss, _ = score(train, run.cfg.eval_iters or 20)
    return {"train_loss": train_loss, "val_loss": val_loss, "val_bpb": nats_per_byte / math.log(2)}


def perplexities(run: Run, model: Transformer, corpus: Corpus, text: str) -> dict[str, float]:
    """An export has no softcap, so a capped model is scored both ways."""
    caps = {"exported_perplexity": 0.0} if model.softcap else {}
    scores, sizes = {}, (corpus.block_size, run.world.device, run.batch_size)
    for key, cap in (caps | {"perplexity": model.softcap}).items():
        model.softcap = cap
        scores[key] = score_text(model, corpus.tokenizer, text, *sizes, run.stop.check)["perplexity"]
    return scores


def sample_text(run: Run, model: Transformer, corpus: Corpus, prompt: str) -> str:
    def agree(tokens: torch.Tensor) -> torch.Tensor:
        run.stop.check()
        return run.world.from_main(tokens)

    generator, ids = torch.Generator(run.world.device).manual_seed(run.cfg.seed), corpus.tokenizer.encode_prompt(prompt)
    return "".join(gain[0] for gain in continue_text(model, corpus.tokenizer, ids, run.cfg, generator, agree=agree))


def main() -> None:
    cfg = parse_run_args(about=__doc__)
    result = train(cfg)
    if is_main():
        print(json.dumps(strict(result)))


if __name__ == "__main__":
    run_command(main)
