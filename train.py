"""Train a language model, or resume its run.

python train.py                                              two minutes on Python's own source, no download
python train.py config/shakespeare_char.py --max_iters=500   config files, then flags
torchrun --nproc_per_node=8 train.py config/fineweb.py       on many GPUs
"""

from harness import compat  # harness sets thread defaults, so it comes before torch

# isort: split
import io
import json
import math
import sys
import time
from collections import Counter
from contextlib import closing, redirect_stderr
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from data import IGNORE, Bin, Corpus, FixedRows, layout, mix
from harness import devices, distributed, frozen, memory
from harness.budget import Budget, Parts
from harness.checkpoints import resume, runs, saving
from harness.checkpoints.folders import Checkpoint, SavedModel
from harness.checkpoints.models import find_model, merged
from harness.checkpoints.tensors import load_tensors, model_tensors
from harness.distributed import World
from harness.errors import is_main, run_command, say, warn
from harness.report.logger import Report
from harness.report.metrics import strict
from harness.report.plan import guess_vocabulary, plan_run
from harness.scoring import score_text
from harness.settings import Config, defaults
from harness.tokenizer.chat import chat_prompt
from model import PRESETS, ModelConfig, Transformer
from optim import build_optimizer, clip_gradients, schedule, set_learning_rates
from prepare import check_source, guess_rows, open_corpus, vocabulary
from prepare.excerpts import read_excerpts
from sample import continue_text, conversation


@dataclass
class TrainState:
    """All that a checkpoint holds besides the model, its tokenizer and the optimizer's tensors."""

    step: int = 0  # updates made
    max_steps: int = 0  # where the run ends; worked out anew at each start
    position: int = 0  # rows drawn. With the seed it fixes the next batches and every random number
    tokens: int = 0  # in the updates made
    epoch_rows: int = 0  # as first known: a stream's is an estimate, and the schedule must not move with it
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    skips: int = 0  # non-finite steps in a row
    evaluated: bool = False  # whether the evaluation, samples and export due at this step are done
    saved: bool = False  # whether this very state is on disk
    scores: dict[str, float | None] = field(default_factory=dict)  # of the latest evaluation; None is not finite
    scored_step: int | None = None
    best_val_loss: float | None = None
    health: dict[str, Any] = field(default_factory=dict)  # the mean loss, and whether it has blown up
    first_perplexities: dict[str, float | None] = field(default_factory=dict)  # of eval_texts, at step 0
    text_scores: dict[str, dict[str, float | None]] = field(default_factory=dict)  # and at the latest evaluation
    train_s: float = 0.0
    elapsed_s: float = 0.0
    wandb_id: str | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # the settings, and fingerprints of code, tokenizer and corpus

    def due(self, interval: int) -> bool:
        """At the start, at the end, and every `interval` steps."""
        return self.step == 0 or self.step >= self.max_steps or (interval > 0 and self.step % interval == 0)


def train(cfg: Config | str | Path | None = None, *configs: str | Path, **settings: Any) -> dict[str, Any]:
    """Train to the end, from the start or from the newest checkpoint, and return what result.json holds.

    Takes a Config or config files, then settings, as the command line does: train("config/gpt2.py", max_iters=9).
    """
    began = time.perf_counter() - (time.process_time() if __name__ == "__main__" else 0)  # its imports count
    given = runs.run_config(cfg, *configs, **settings)
    with distributed.start_processes(given) as world, resume.hold_run(given, world) as checkpoint:
        base = (checkpoint or merged(find_model(given.init_from))) if given.pretrained else None
        chosen = runs.still_chosen(checkpoint.state, given) if checkpoint else {}  # by max_minutes
        cfg, model_config = filled_in(replace(given, **chosen), base)
        resume.check_model(checkpoint, cfg, asdict(model_config))
        if cfg.dry_run:
            with torch.device("meta"):
                model = blank_model(cfg, model_config, guess_vocabulary(cfg, model_config.vocab_size))
            return fit_and_plan(cfg, world, model, guess_rows(cfg), None)[1]

        if not checkpoint:
            check_source(cfg)
        texts = world.on_main(partial(read_excerpts, cfg))  # whose perplexity is reported
        tokenizer = base.tokenizer() if base else None
        if base and tokenizer and cfg.extend_vocab and not checkpoint:
            base.grow(tokenizer := world.on_main(partial(vocabulary.extended, cfg, tokenizer)))
        with closing(resume.open_run_corpus(open_corpus, cfg, world, checkpoint, tokenizer)) as corpus:
            if base and not (checkpoint or cfg.extend_vocab):
                world.on_main(partial(vocabulary.advise, corpus))
            state = TrainState(**checkpoint.progress()) if checkpoint else TrainState()
            state.epoch_rows = state.epoch_rows or world.on_main(corpus.epoch_rows)
            if cfg.max_minutes and "max_iters" not in chosen and not cfg.eval_only:
                build = partial(stand_in, given, world, corpus.tokenizer.vocab_size, base)
                chosen = Budget(world, began + 60 * cfg.max_minutes, corpus, texts, build).choose(given, chosen, state)
                cfg, model_config = filled_in(replace(given, **chosen), base)
            state.max_steps = defaults.last_step(cfg, state.epoch_rows, state.step, state.tokens)
            if result := world.on_main(partial(resume.earlier_result, cfg, state.step, state.max_steps)):
                return result
            for text in [*cfg.prompts, *texts.values()]:
                corpus.tokenizer.check(text)  # a character that it lacks is refused now, not hours from now

            model = blank_model(cfg, model_config, corpus.tokenizer.vocab_size)
            cfg, plan = fit_and_plan(cfg, world, model, state.epoch_rows, checkpoint)
            shard_and_fill(model, cfg, world, checkpoint or base)
            if cfg.eval_only:
                with devices.inference(model), world.autocast():
                    return estimate_loss(cfg, world, corpus, model)
            optimizer = build_optimizer(model, cfg)
            if cfg.offload_optimizer and not hasattr(optimizer, "offload"):
                warn("only optim.py's MuonAdamW can offload its state, so this optimizer's stays on the device")
            if checkpoint:
                resume.restore_optimizer(checkpoint, model, optimizer)
                resume.warn_of_changes(checkpoint, cfg)
            state.origin = runs.origin(given, cfg, corpus.tokenizer.fingerprint, corpus.fingerprint)
            state.origin["chosen"] = chosen
            replica = compile_and_replicate(model, cfg, world)

            world.on_main(partial(resume.take_over_folder, cfg, checkpoint))  # only now that all has loaded
            report = Report(cfg.folder, world, state)
            save = partial(save_checkpoint, cfg, corpus, model, optimizer, state, report)
            with world.stop, closing(report):  # from here a signal only sets a flag, on which `world.stop.check` acts
                report.begin(cfg, plan["flops_per_token"], plan["params"], checkpoint)
                with saving.on_stop(report, save):
                    run_steps(cfg, world, corpus, model, replica, optimizer, state, report, texts)
                    result = saving.finish_run(cfg, corpus.tokenizer, model, asdict(state), report)
                world.stop.check()  # a signal that came too late to stop this run still stops its caller
            return result


def filled_in(given: Config, base: SavedModel | None) -> tuple[Config, ModelConfig]:
    config = ModelConfig(**defaults.model_settings(given, PRESETS, base))
    return defaults.with_defaults(given, asdict(config), base), config


def stand_in(given: Config, world: World, tokens: int, base: SavedModel | None, **settings: Any) -> Parts:
    """What `train` would build with these settings, for a budget of time or the benchmark to measure."""
    with redirect_stderr(io.StringIO()):  # the real one will say it all
        cfg, model_config = filled_in(replace(given, **settings), base)
        model = blank_model(cfg, model_config, tokens)
        cfg, _ = fit_and_plan(cfg, world, model, 0, None)
    shard_and_fill(model, cfg, world, base)
    return cfg, model, compile_and_replicate(model, cfg, world), build_optimizer(model, cfg)


def blank_model(cfg: Config, config: ModelConfig, tokens: int) -> Transformer:
    """The same on every process. Its large matrices take no memory yet."""
    devices.seed_everything(cfg.seed)
    size = max(config.vocab_size, tokens) if cfg.extend_vocab else config.vocab_size or defaults.padded(tokens)
    model = Transformer(replace(config, vocab_size=size), init=False)
    for table in model.parameters(recurse=False) if cfg.extend_vocab else []:  # the embeddings and the head
        table.requires_grad = True  # new tokens must learn, even where LoRA freezes the rest
    return model


def fit_and_plan(
    cfg: Config, world: World, model: Transformer, epoch_rows: int, checkpoint: Checkpoint | None
) -> tuple[Config, dict[str, Any]]:
    """Choose whether to compile and how to fit the device, which changes nothing that is learned, and say so."""
    flops, steps = model.flops_per_token(cfg.context), defaults.last_step(cfg, epoch_rows, 0, 0)
    work, will_run = flops * cfg.tokens_per_step * steps, not (cfg.dry_run or cfg.eval_only)
    cfg = replace(cfg, compile=devices.should_compile(cfg.compile, world.device, work, flops, will_run))
    cfg = memory.fit(cfg, world, model, checkpoint.state["settings"] if checkpoint else {})
    return cfg, plan_run(cfg, world, model, flops, epoch_rows)


def shard_and_fill(model: Transformer, cfg: Config, world: World, saved: SavedModel | None) -> None:
    """Shard first, then fill a tensor at a time, so that no process needs room for the whole model."""
    if cfg.lora_rank and saved:
        frozen.shrink(model, saved, world, cfg.folder)
    blanks = model.blanks()
    if cfg.fsdp and world.size > 1:
        distributed.shard(model, world, world.dtype, bool(cfg.keep_gathered))  # FSDP2
    model.to(world.device)
    tensors = model_tensors(model)
    new = saved.load_into(model) if saved else list(tensors)
    unfilled = [name for name in blanks if name in new]
    fresh = model.init_weights(unfilled, cfg.seed, defaults.unit_scale(cfg), tuned=not cfg.as_released)
    load_tensors(tensors, fresh, partial=True)


def compile_and_replicate(model: Transformer, cfg: Config, world: World) -> nn.Module:
    """What the training passes call: the model, or DDP around it. No weight is renamed, so any checkpoint loads."""
    for i, block in enumerate(model.blocks):
        recompute = i < (cfg.recomputed_blocks or 0)  # activation checkpointing
        if recompute and not cfg.quantize:
            block.forward = devices.recomputed(block.forward)
        if cfg.compile:  # block by block: equal blocks share one graph, so depth adds no compile time
            block.forward = torch.compile(block.forward, dynamic=False)
        if recompute and cfg.quantize:  # the compiler would keep what four-bit products give, whatever it is told
            block.forward = devices.recomputed(block.forward)
    if cfg.compile:
        model.fused_loss.compile()
    replica = distributed.replicate(model) if world.size > 1 and not cfg.fsdp else model
    if cfg.compile or replica is not model:
        rows, _ = defaults.micro_batches(cfg, world.size)
        distributed.warm_up(replica, (rows, cfg.context), world.device, world.autocast())
    return replica


def run_steps(
    cfg: Config,
    world: World,
    corpus: Corpus,
    model: Transformer,
    replica: nn.Module,
    optimizer: Optimizer,
    state: TrainState,
    report: Report,
    texts: dict[str, str],
) -> None:
    """The training loop. Every process runs it, and holds the same state."""
    scaler = devices.loss_scaler(world.device, world.dtype, state.scaler)  # does nothing unless the dtype is fp16
    batch_size, _ = defaults.micro_batches(cfg, world.size)
    planned = defaults.planned_steps(cfg, cfg.rows_per_step, cfg.context, state.epoch_rows)  # context: a row's tokens
    ended = state.step >= state.max_steps  # max_iters was lowered to here, and the end is always evaluated
    if not state.evaluated or (ended and state.scored_step != state.step):  # or step 0, or a signal cut it short
        evaluate_and_sample(cfg, world, corpus, model, state, report, texts)

    while state.step < state.max_steps:
        # If any process has had a signal, `check` raises on all of them, and `train` saves. It also waits for a stream.
        world.stop.check(ready=partial(corpus.ready, state.position, cfg.rows_per_step))
        began = time.perf_counter()
        lr_scale = schedule(cfg, planned - (state.max_steps - state.step), planned)  # counted back from the end
        set_learning_rates(optimizer, lr_scale)

        # Accumulate. The step's rows are cut into micro-batches, which the processes take in turn.
        starts = range(state.position, state.position + cfg.rows_per_step, batch_size)[world.rank :: world.size]
        sums: Any = Counter()  # each is logged as a mean over the step's targets
        with distributed.guarded_buffers(model, world) as undo_buffers:  # a dropped step must leave no trace in them
            for start in starts:
                devices.seed_everything(mix(cfg.seed, start))  # so there is no random state to save
                rows = [*corpus.batch(start, batch_size), *corpus.layout(start, batch_size)]
                inputs, targets, *packed = (devices.to_device(x, world.device) for x in rows)
                world.stop.check()  # a launcher will not wait for a long step: it is done again after resuming
                if memory.casts_once(cfg, world):
                    devices.keep_casts(model, None if start == starts[-1] else world.dtype)
                with distributed.exchanging(replica, start == starts[-1], bool(cfg.keep_gathered)):  # once a step
                    with world.autocast():
                        loss_sum = replica(inputs, targets, packed=packed)  # model.py's loss_terms, summed
                    scaler.scale(loss_sum * (world.size / cfg.tokens_per_step)).backward()  # DDP then averages
                sums.update(model.terms | {"loss": loss_sum.detach()}, targets=(targets != IGNORE).sum())

        # Clip. Some rows have fewer targets than tokens, so rescale to the mean over the whole step's targets.
        scaler.unscale_(optimizer)
        totals = world.sum_each(sums)
        count = totals.pop("targets")
        grad_norm = clip_gradients(optimizer, cfg.grad_clip, scale=cfg.tokens_per_step / count)
        values = torch.stack([*(total / count for total in totals.values()), grad_norm])
        metrics = dict(zip([*totals, "grad_norm"], values.tolist(), strict=True))  # the step's only wait for the GPU

        # Check, and step. Loss and norm are global, so every process skips together.
        if finite := math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad()
        state.scaler = scaler.state_dict()
        state.train_s += time.perf_counter() - began
        if not finite:
            undo_buffers()
            report.skip(cfg.rows_per_step, metrics["loss"], metrics["grad_norm"])
            state.position += cfg.rows_per_step
            state.skips += 1
            if state.skips >= cfg.max_skips:
                raise saving.failure(cfg.folder, state.step, f"{state.skips} steps in a row were not finite")
            continue
        saving.watch_loss(state.health, cfg.folder, state.step, metrics["loss"])  # warns, and spares a checkpoint
        state.step += 1
        state.position += cfg.rows_per_step
        state.tokens += cfg.tokens_per_step
        state.skips, state.evaluated, state.saved = 0, False, False

        # Log, evaluate, save. Any keyword given to `report.step` reaches every log, and the plot.
        report.step(log=state.due(cfg.log_interval), lr=lr_scale * (cfg.learning_rate or 0), **metrics)
        improved = evaluate_and_sample(cfg, world, corpus, model, state, report, texts)
        saving.collect(report, wait=False)  # checkpoints are written in the background: has one failed?
        at_eval = state.due(cfg.eval_interval) and (cfg.always_save_checkpoint or improved) and not cfg.save_minutes
        if saving.time_to_save(cfg, report) or (at_eval if cfg.save_interval is None else state.due(cfg.save_interval)):
            save_checkpoint(cfg, corpus, model, optimizer, state, report)
    save_checkpoint(cfg, corpus, model, optimizer, state, report)


def evaluate_and_sample(
    cfg: Config,
    world: World,
    corpus: Corpus,
    model: Transformer,
    state: TrainState,
    report: Report,
    texts: dict[str, str],
) -> bool:
    """Evaluate, sample and export, each if it is due. Returns whether the model is the best yet, and in best/."""
    tokenizer, improved = corpus.tokenizer, False
    if state.due(cfg.eval_interval):
        with devices.inference(model), world.autocast():
            scores = estimate_loss(cfg, world, corpus, model)
            for name, text in texts.items():
                report.text(name, text_perplexities(cfg, world, corpus, model, text))
        state.scores, state.scored_step = strict(scores), state.step
        report.scores(**scores)
        if scores.get("val_loss", math.inf) < (math.inf if state.best_val_loss is None else state.best_val_loss):
            improved = saving.save_model(cfg.folder / "best", world, model, tokenizer, state.step)
            state.best_val_loss = scores["val_loss"] if improved else state.best_val_loss
    for prompt in cfg.prompts if state.due(cfg.sample_interval) else []:
        with devices.inference(model), world.autocast():
            report.sample(prompt, continue_prompt(cfg, world, corpus, model, prompt), "\n" * is_chat(cfg, corpus))
    if cfg.export_interval and state.step and state.step % cfg.export_interval == 0:
        saving.export_step(cfg.folder, world, model, tokenizer, state.step)
    state.evaluated, state.saved = True, False
    return improved


def estimate_loss(cfg: Config, world: World, corpus: Corpus, model: Transformer) -> dict[str, float]:
    """Loss on fixed rows of each split, and the validation split's in bits per byte."""
    val, train = corpus.fixed_rows("val"), corpus.fixed_rows("train")
    (size, _), token_bytes = defaults.micro_batches(cfg, world.size), corpus.tokenizer.token_bytes()

    def score(rows: FixedRows, batches: int) -> list[float]:
        indexes = range(min(rows.count, batches * cfg.batch_size or rows.count))  # 0 batches means all
        sums = torch.zeros(3, dtype=torch.float64)  # loss, targets, bytes
        for start in range(0, len(indexes), size * world.size):
            world.stop.check()
            batch = rows.batch(mine := indexes[start + size * world.rank :][:size])
            places = layout(rows.read(mine, Bin.mask) if corpus.apart else [])
            inputs, targets, *packed = (devices.to_device(x, world.device) for x in (*batch, *places))
            loss_sum, counted = model(inputs, targets, packed=packed).item(), batch[1][batch[1] != IGNORE]
            sums += sums.new_tensor([loss_sum, len(counted), token_bytes[counted].sum()])
        world.sum(sums)
        return (sums[0] / sums[1:]).tolist()

    val_loss, loss_per_byte = score(val, cfg.eval_iters)
    held_out = {"val_loss": val_loss, "val_bpb": loss_per_byte / math.log(2)} if val.count else {}
    return {"train_loss": score(train, cfg.eval_iters or 20)[0]} | held_out


def text_perplexities(cfg: Config, world: World, corpus: Corpus, model: Transformer, text: str) -> dict[str, float]:
    """An export has no softcap, so a capped model is scored both ways."""
    caps = {"exported_perplexity": 0.0} if model.softcap else {}
    scores, sizes = {}, (cfg.context, world.device, defaults.micro_batches(cfg, world.size)[0])
    for key, cap in (caps | {"perplexity": model.softcap}).items():
        model.softcap = cap
        scores[key] = (scored := score_text(model, corpus.tokenizer, text, *sizes, world.stop.check))["perplexity"]
    return scores | {"bpb": scored["bpb"]}


def is_chat(cfg: Config, corpus: Corpus) -> bool:
    return bool(cfg.chat or cfg.system) or all(part.train[0].packed for part in corpus.parts)


def continue_prompt(cfg: Config, world: World, corpus: Corpus, model: Transformer, prompt: str) -> str:
    def broadcast(tokens: torch.Tensor) -> torch.Tensor:
        world.stop.check()
        return world.from_main(tokens)

    tokenizer, generator = corpus.tokenizer, torch.Generator(world.device).manual_seed(cfg.seed)
    asked = is_chat(cfg, corpus) and chat_prompt(tokenizer, conversation(prompt, cfg.system))
    samples = continue_text(model, tokenizer, asked or tokenizer.encode_prompt(prompt), cfg, generator, 1, broadcast)
    return "".join(deltas[0] for deltas in samples)


def save_checkpoint(
    cfg: Config, corpus: Corpus, model: Transformer, optimizer: Optimizer, state: TrainState, report: Report
) -> None:
    """The model's parameters, buffers and settings, its tokenizer, the optimizer's state, and `state`."""
    state.saved = saving.save_checkpoint(cfg, corpus, model, optimizer, asdict(state), report)


def main() -> None:
    result = train(runs.parse_run_args(about=__doc__))
    if is_main():
        say(json.dumps(strict(result)), sys.stdout)


compat.keep_old_names(globals())
if __name__ == "__main__":
    run_command(main)
