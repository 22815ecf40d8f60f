"""Train a language model, or resume its run.

python train.py                                              a small model on Python's own source, no download
python train.py config/shakespeare_char.py --max_iters=500   config files, then flags
torchrun --nproc_per_node=8 train.py config/fineweb.py       on many GPUs

With no flags it trains 4 layers of width 128 with Muon, for 500 steps of 16 sequences of 128 tokens. With
--max_minutes or --total_tokens the model grows to suit. The run prints as flags all that it has chosen for itself.
"""

import harness  # noqa: F401 (it sets the threads' defaults, so it comes before torch)

# isort: split
import json
import math
import sys
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Corpus, FixedRows, mix
from harness import fp8, lora, parallel
from harness.budget import Budget, Trial
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.loading import fill_weights, load_optimizer
from harness.checkpoints.saving import CheckpointContents, Saver
from harness.compiling import compile_blocks
from harness.devices import seed_everything
from harness.distributed import World, planned_world, start_processes
from harness.errors import RunError, is_main, run_command, say, warn
from harness.files import Json
from harness.fused_loss import FusedLoss
from harness.report.groups import note_groups
from harness.report.history import OriginalScores
from harness.report.logger import Report
from harness.report.metrics import strict
from harness.report.plan import show_plan
from harness.retrying import refitted_if_out_of_memory, retry_out_of_memory
from harness.runs.blends import BLEND_WEIGHTS, Line, line_from_original, load_folder
from harness.runs.code import snapshot_source
from harness.runs.command import Command, ConfigSource, parse_train_args, read_command
from harness.runs.record import Checkpoint, CorpusFacts
from harness.runs.run import Run, new_run, open_run
from harness.scoring import count_tokens, score_eval_text, train_rows_to_score
from harness.settings import Config
from harness.settings.schema import pick
from model import IGNORE, Transformer, loss_terms
from optim import MuonAdamW, build_optimizer, clip_gradients, schedule, set_learning_rates
from prepare.budgeting import choose_sizing
from prepare.for_run import describe_corpus, guess_corpus, open_run_corpus
from prepare.original import original_config, score_original
from sample import Sampler

snapshot_source(__file__)  # for the run's record, so that you can edit on while it starts


@dataclass
class TrainState:
    """How far the run has come. Every checkpoint stores it as JSON, with any field that you add."""

    step: int = 0  # updates made
    position: int = 0  # rows of data drawn. With the seed, it fixes the next batches and every random number
    tokens: int = 0  # in the updates made
    skips: int = 0  # steps in a row that were dropped for not being finite
    evaluated: bool = False  # whether the evaluation, samples and export that are due at this step are done
    best_val_loss: float | None = None
    train_s: float = 0.0  # seconds spent in steps


@dataclass
class Learner:
    """All that a training step works with."""

    cfg: Config  # every setting, with none left unset (harness/settings/)
    world: World  # this process's device, its rank, and the number of processes
    model: Transformer
    parallel_model: nn.Module  # what a training pass calls: DDP around `model`, or else `model` itself
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # does nothing unless the dtype is fp16


# ---- Setting up ----


@torch.inference_mode(False)  # even if the caller has switched gradients off
def train(*configs: ConfigSource, **flags: object) -> Json:
    """Trains to the end, from the start or from the newest checkpoint, and returns what result.json holds.

    It takes config files and then settings, as the command line does: train("config/gpt2.py", max_iters=9).
    """
    began = time.perf_counter()
    if __name__ == "__main__":  # max_minutes covers the imports too
        began -= time.process_time()

    # 1. What was asked for, and which folder under out/ that means.
    command = read_command(configs, flags)
    if command.run.dry_run:
        return plan_only(command)
    return retry_out_of_memory(partial(start_run, began=began), command)  # usually just start_run(command)


def start_run(command: Command, began: float) -> Json:
    """Finds the run's processes, folder, corpus and settings, and then trains."""
    with (
        start_processes(command.machine) as world,  # 2. The device and, under torchrun, the other processes.
        open_run(command, world, choose_sizing) as run,  # 3. The folder, locked, and its checkpoint or else its scale.
        open_run_corpus(run) as corpus,  # 4. The token bins, which are prepared first if need be.
    ):
        result = run.earlier_result()
        if result:  # it has finished already
            return result

        # 5. The settings. Those not given follow from the scale, the corpus and the machine
        # (harness/settings/defaults.py), or in a resumed run are the stored ones.
        corpus_facts = describe_corpus(run, corpus)
        start = run.starting_model(corpus.tokenizer)  # the checkpoint, or init_from, or None from scratch
        chosen = {}
        if run.needs_timing():  # max_minutes is given, and has yet to become a number of steps
            chosen = Budget(run, corpus_facts, partial(make_trial, start, corpus, world), began).choose()
        cfg = run.settings(corpus_facts, chosen)
        show_plan(run, cfg, corpus_facts, corpus.tokenizer)

        with refitted_if_out_of_memory(cfg, world, command.given):  # leaves tighter settings for the next try
            return build_and_train(run, cfg, start, corpus, corpus_facts)


def build_and_train(run: Run, cfg: Config, start: SavedModel | None, corpus: Corpus, corpus_facts: CorpusFacts) -> Json:
    """Builds the model, new or as it was saved, and trains it to the end."""
    world = run.world

    # 6. The model and the optimizer. With new tokens or in four bits, step 0 is no longer the model that was given,
    # so that one is scored first, to be the "before" of the report.
    original = score_as_given(run, corpus, cfg)
    model = build_model(cfg, start, world)
    if cfg.eval_only:
        return estimate_loss(model, corpus, cfg, world)
    learner = build_learner(cfg, model, corpus, world)
    note_groups(learner.optimizer, model)
    state = restore(run.checkpoint, learner) if run.checkpoint else TrainState()

    # 7. The record. Up to here the folder is untouched, so a mistake has cost nothing.
    record = run.begin(cfg, corpus_facts)

    # A checkpoint is a folder of safetensors and JSON with these, and the scores so far. It needs no random
    # state: see `train_step`.
    contents = CheckpointContents(
        model=model,  # its ModelConfig, parameters and buffers
        tokenizer=corpus.tokenizer,
        optimizer=learner.optimizer,  # its momenta
        scaler=learner.scaler,
        state=state,
        bookmarks=corpus.bookmarks,  # where in its source each stream stands
        record=record,  # the settings, and the fingerprints of the code, the corpus and init_from
    )
    with (
        world.signals.deferred(),  # from here Ctrl-C or SIGTERM raises only at a `world.signals.check()`
        Report(cfg, world, state, run.checkpoint, original) as report,  # the terminal, metrics.jsonl and loss.png
        Saver(run, cfg, contents, report) as saver,  # after such a signal, it saves on the way out
    ):
        train_loop(learner, corpus, state, report, saver)
        checkpoint = saver.save_last_checkpoint()

        # 8. A fine-tune forgets, and the best model often lies part of the way back to the original.
        can_score = corpus.texts or corpus.fixed_rows("val").count
        if cfg.pretrained and can_score and state.step > 0 and not report.history.diverged:
            line = line_from_original(run, checkpoint, record.base_fingerprint)
            if line:
                try_blends(learner, corpus, line, state, report, saver)
                load_folder(model, checkpoint)  # final/ is always the last step
        return saver.finish()


def plan_only(command: Command) -> Json:
    """--dry_run: returns the plan of a run, without preparing its corpus or building its weights."""
    run = new_run(command, planned_world(command.machine), choose_sizing)
    corpus_facts = guess_corpus(run)
    return show_plan(run, run.settings(corpus_facts), corpus_facts)


def build_model(cfg: Config, start: SavedModel | None, world: World) -> Transformer:
    """Returns the model on its device. It is sharded before it is filled, so no process needs room for all of it."""
    seed_everything(cfg.seed)
    model = Transformer(cfg.model, init=False)  # its large matrices are blank, and take no memory yet
    model.head_loss = FusedLoss(loss_terms, compile=cfg.compile, rows=cfg.loss_rows)
    if cfg.lora_rank:
        lora.add_adapters(model, cfg.lora_rank, cfg.lora_alpha, cfg.trains_embeddings)
        lora.narrow_frozen_weights(model, world.dtype)
    if cfg.quantize and start:
        lora.quantize(model, start.weights(), world.device, world.dtype)
    if cfg.fp8:
        fp8.convert_blocks(model, world.dtype)

    blanks = model.blanks()  # which matrices are unfilled: sharding would hide their marks
    if cfg.fsdp and world.size > 1:
        parallel.shard(model, world, cfg.keep_gathered)
    model.to(world.device)
    fill_weights(model, blanks, start, cfg)  # from `start`, or else by model.py's WEIGHT_INITS[cfg.weight_init]
    return model


def build_learner(cfg: Config, model: Transformer, corpus: Corpus, world: World) -> Learner:
    """Gives the model an optimizer, compiles it, and wraps it in DDP."""
    optimizer = build_optimizer(model, cfg)
    if cfg.lora_rank and cfg.lora_rows:
        lora.train_only_rows(model, optimizer, cfg.lora_rows)
    if cfg.offload_optimizer and not isinstance(optimizer, MuonAdamW):
        warn("only optim.py's MuonAdamW can offload its state, so this optimizer's stays on the device")
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    compile_blocks(model, cfg)  # torch.compile and activation checkpointing, if cfg asks for them
    parallel_model: nn.Module = model
    if world.size > 1 and not cfg.fsdp:
        # Every process has filled in the same weights already.
        parallel_model = DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)
    if cfg.compile or parallel_model is not model:
        batch = corpus.without_streams().batch(0, cfg.micro_batch_size).to(world.device)
        parallel.warm_up(parallel_model, batch.inputs, batch.targets, batch.documents, world)
    return Learner(cfg, world, model, parallel_model, optimizer, scaler)


def restore(checkpoint: Checkpoint, learner: Learner) -> TrainState:
    """Loads what a checkpoint holds besides the model, which `build_model` has loaded."""
    load_optimizer(learner.optimizer, learner.model, checkpoint.folder)
    stored = checkpoint.state  # its state.json
    if stored.scaler:
        learner.scaler.load_state_dict(stored.scaler)
    state = pick(TrainState, stored.progress)
    if state.step >= learner.cfg.max_iters:  # say, max_iters was lowered to here. The end is always evaluated
        state.evaluated = False
    return state


def make_trial(start: SavedModel | None, corpus: Corpus, world: World, cfg: Config) -> Trial:
    """For max_minutes: builds a model as the run would, only so that the budget can time its steps."""
    learner = build_learner(cfg, build_model(cfg, start, world), corpus, world)
    corpus = corpus.without_streams()
    return Trial(
        model=learner.model,
        step=lambda step_cfg: train_step(replace(learner, cfg=step_cfg), corpus, position=0),
        val_rows=corpus.fixed_rows("val").count,
        train_rows=corpus.fixed_rows("train").count,
        text_tokens=sum(count_tokens(corpus.tokenizer, text, cfg.block_size) for text in corpus.texts.values()),
    )


# ---- Training ----


def train_loop(learner: Learner, corpus: Corpus, state: TrainState, report: Report, saver: Saver) -> None:
    """Trains up to max_iters. Every process runs this loop, and holds the same state."""
    cfg = learner.cfg
    if not state.evaluated:  # at step 0, or where a signal cut an evaluation short
        evaluate_and_sample(learner, corpus, state, report, saver)

    while state.step < cfg.max_iters:
        # Only a streamed corpus ever has to be waited for.
        learner.world.signals.wait_until(partial(corpus.ready, state.position, cfg.rows_per_step))
        began = time.perf_counter()
        lr_scale = schedule(cfg, state.step)
        set_learning_rates(learner.optimizer, lr_scale)
        metrics = train_step(learner, corpus, state.position)
        state.train_s += time.perf_counter() - began

        if not is_finite(metrics):  # nothing was changed, so go on with the next rows
            report.skip(metrics["loss"], metrics["grad_norm"])
            state.position += cfg.rows_per_step
            state.skips += 1
            if state.skips >= cfg.max_skips:
                raise saver.failure(f"{state.skips} steps in a row were not finite")
            continue

        state.step += 1
        state.position += cfg.rows_per_step
        state.tokens += cfg.tokens_per_step
        state.skips = 0
        state.evaluated = False
        lr = lr_scale * cfg.learning_rate  # every group's rate is a multiple of this
        report.step(lr=lr, **metrics)  # any keyword reaches every log, and the plot

        is_best = evaluate_and_sample(learner, corpus, state, report, saver)
        saver.check_background()  # checkpoints are written while training goes on: has one failed?
        on_time = is_due(cfg, state.step, cfg.save_interval) or saver.save_minutes_have_passed()
        if on_time or (is_best and cfg.saves_only_the_best):  # the latter with always_save_checkpoint=False
            saver.save_checkpoint()


def train_step(learner: Learner, corpus: Corpus, position: int) -> dict[str, float]:
    """Makes one update from the rows_per_step rows at `position`. Returns the loss, any other terms, and grad_norm.

    If those are not finite, the model and the optimizer are left as they were.

    A row is one sequence. As in nanoGPT, batch_size=16 and gradient_accumulation_steps=4 make a step of 64 rows, in 4
    passes that the processes share. If 16 rows do not fit in memory, micro_batch_size becomes 8: then it takes 8.

    However it is cut up, the gradient is that of: the sum of all the step's losses / the number of its targets.
    """
    cfg = learner.cfg
    world = learner.world
    optimizer = learner.optimizer
    scaler = learner.scaler

    # The step's rows are cut into microbatches, which the processes take in turn.
    first_rows = range(position, position + cfg.rows_per_step, cfg.micro_batch_size)
    my_first_rows = first_rows[world.rank :: world.size]
    sums: dict[str, Tensor] = {}
    with parallel.BufferGuard(learner.model, world) as buffers:  # only matters if you add buffers to the model
        for first_row in my_first_rows:
            seed_everything(mix(cfg.seed, first_row))  # dropout follows from the data position, so it resumes exactly
            batch = corpus.batch(first_row, cfg.micro_batch_size).to(world.device)
            world.signals.check()  # a stop does not wait for a long step: that is done again after resuming
            is_last = first_row == my_first_rows[-1]
            with parallel.gradient_sync(learner.parallel_model, is_last, cfg.keep_gathered):  # once a step
                with world.autocast():
                    terms = learner.parallel_model(batch.inputs, batch.targets, batch.documents)
                loss = torch.stack(list(terms.values())).sum()  # each term is a sum over the targets
                # The targets are not all counted yet, so divide by tokens for now. world.size undoes DDP's mean.
                scaler.scale(loss * (world.size / cfg.tokens_per_step)).backward()
            counted = terms | {"loss": loss, "targets": (batch.targets != IGNORE).sum()}  # the log's loss is the total
            for name, value in counted.items():
                sums[name] = sums.get(name, 0) + value.detach()

    # Now they are counted. In running text every token is a target, but in chats only the answers' are, and then the
    # gradients must grow by tokens / targets. Clipping multiplies them anyway, so it does that too.
    sums = world.sum_each(sums)
    targets = sums.pop("targets")
    scaler.unscale_(optimizer)
    grad_norm = clip_gradients(optimizer, cfg.grad_clip, scale=cfg.tokens_per_step / targets)
    means = {name: total / targets for name, total in sums.items()}
    metrics = as_floats(means | {"grad_norm": grad_norm})

    if is_finite(metrics):  # they are over all processes, so all decide alike
        optimizer.step()
    else:
        buffers.undo()
    scaler.update()
    optimizer.zero_grad()
    return metrics


def as_floats(scalars: dict[str, Tensor]) -> dict[str, float]:
    """Reads all the values at once. That is the only time in a step at which the host waits for a GPU."""
    values = torch.stack(list(scalars.values())).tolist()
    return dict(zip(scalars, values, strict=True))


def is_finite(metrics: dict[str, float]) -> bool:
    return math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])


def is_due(cfg: Config, step: int, interval: int) -> bool:
    """Returns whether this is the start, the end, or a multiple of an interval above 0."""
    if step == 0 or step >= cfg.max_iters:
        return True
    return interval > 0 and step % interval == 0


# ---- Evaluating ----


def evaluate_and_sample(learner: Learner, corpus: Corpus, state: TrainState, report: Report, saver: Saver) -> bool:
    """Evaluates, samples and exports, each if it is due. Returns whether the model is the best yet, and so in best/."""
    cfg = learner.cfg
    is_best = False

    if is_due(cfg, state.step, cfg.eval_interval):
        scores = estimate_loss(learner.model, corpus, cfg, learner.world)
        report.texts(score_eval_texts(learner, corpus))
        report.evaluation(scores)
        best_so_far = math.inf if state.best_val_loss is None else state.best_val_loss
        if scores.get("val_loss", math.inf) < best_so_far:
            is_best = saver.save_model("best")  # the model alone. It refuses weights that are not finite
        if is_best:
            state.best_val_loss = scores["val_loss"]

    if is_due(cfg, state.step, cfg.sample_interval):
        as_chat = bool(cfg.chat or cfg.system) or all(corpus.packed_parts())
        for prompt in cfg.prompts:
            report.sample(prompt, continue_prompt(learner, corpus, prompt, as_chat), is_answer=as_chat)

    if cfg.export_interval and state.step > 0 and state.step % cfg.export_interval == 0:
        saver.export()
    state.evaluated = True
    return is_best


def try_blends(learner: Learner, corpus: Corpus, line: Line, state: TrainState, report: Report, saver: Saver) -> None:
    """Scores a few points from the original to the trained model. If one is the best yet, it becomes best/."""
    cfg = learner.cfg
    model = learner.model
    for weight in BLEND_WEIGHTS:
        line.load(model, weight)  # in place, and from the disk
        report.blend(weight, validate(model, corpus, cfg, learner.world), score_eval_texts(learner, corpus))
    report.blend(1.0, report.history.scores, report.history.text_scores)

    if cfg.max_forgetting is not None and state.best_val_loss is not None:  # best/ was chosen by validation alone
        load_folder(model, cfg.folder / "best")
        if report.blends.forgotten(score_eval_texts(learner, corpus)):
            state.best_val_loss = None

    best = report.blends.better_than(state.best_val_loss)
    if best:
        line.load(model, best.weight)
        if saver.save_model("best", blend=best):
            state.best_val_loss = best.val_loss


def estimate_loss(model: Transformer, corpus: Corpus, cfg: Config, world: World) -> dict[str, float]:
    """Returns the loss on the same eval_iters batches of each split every time, and validation's bits per byte."""
    train_rows = corpus.fixed_rows("train")
    count = train_rows_to_score(cfg, corpus.fixed_rows("val").count)
    train_loss, _ = mean_loss(model, train_rows, count, corpus, cfg, world)
    return {"train_loss": train_loss} | validate(model, corpus, cfg, world)


def validate(model: Transformer, corpus: Corpus, cfg: Config, world: World) -> dict[str, float]:
    """Returns the scores on the validation split, if there is one."""
    rows = corpus.fixed_rows("val")
    if not rows.count:
        return {}
    val_loss, loss_per_byte = mean_loss(model, rows, cfg.eval_rows or rows.count, corpus, cfg, world)
    return {"val_loss": val_loss, "val_bpb": loss_per_byte / math.log(2)}


def mean_loss(
    model: Transformer, rows: FixedRows, count: int, corpus: Corpus, cfg: Config, world: World
) -> tuple[float, float]:
    """Returns the loss on the first `count` rows, for each target and for each byte."""
    token_bytes = torch.as_tensor(corpus.tokenizer.token_bytes())  # (V,) the UTF-8 bytes that each token stands for
    numbers = range(min(count, rows.count))
    size = cfg.micro_batch_size
    sums = torch.zeros(3, dtype=torch.float64)
    with world.inference(model):
        for first in range(0, len(numbers), size * world.size):
            world.signals.check()
            my_first = first + size * world.rank
            batch = rows.batch(numbers[my_first : my_first + size])
            targets = batch.targets[batch.targets != IGNORE]
            batch = batch.to(world.device)
            loss = model(batch.inputs, batch.targets, batch.documents)["loss"]
            sums += sums.new_tensor([loss.item(), len(targets), token_bytes[targets].sum().item()])
        total_loss, total_targets, total_bytes = world.sum(sums)
    return (total_loss / total_targets).item(), (total_loss / total_bytes).item()


def score_eval_texts(learner: Learner, corpus: Corpus) -> dict[str, dict[str, float]]:
    scores = {}
    for name, text in corpus.texts.items():
        scores[name] = score_eval_text(learner.model, corpus.tokenizer, text, learner.cfg, learner.world)
    return scores


def score_as_given(run: Run, corpus: Corpus, cfg: Config) -> OriginalScores | None:
    original_cfg = original_config(run, cfg)
    if not original_cfg or not run.base:
        return None
    model = build_model(original_cfg, run.base, run.world)
    return score_original(model, run.base.tokenizer(), corpus, original_cfg, run.world)


def continue_prompt(learner: Learner, corpus: Corpus, prompt: str, as_chat: bool) -> str:
    """Returns a sample of the model as it is now. Every process takes part, since each may hold a shard of it."""
    cfg = learner.cfg
    world = learner.world

    def broadcast(tokens: Tensor) -> Tensor:
        world.signals.check()
        return world.broadcast(tokens)

    generator = torch.Generator(world.device).manual_seed(cfg.seed)
    sampler = Sampler(learner.model, corpus.tokenizer, cfg, generator, broadcast)
    ids = sampler.encode_chat(prompt) if as_chat else corpus.tokenizer.encode_prompt(prompt)
    with world.inference(learner.model):
        return sampler.complete(ids)[0]


def main() -> None:
    arguments = parse_train_args(about=__doc__)
    result = train(*arguments.words, **arguments.flags)
    if is_main():
        say(json.dumps(strict(result)), sys.stdout)
    if result.get("diverged"):
        raise RunError("the run has ended diverged.\nTrain it again with a lower --learning_rate.")


if __name__ == "__main__":
    run_command(main)  # turns errors and signals into messages and exit statuses
