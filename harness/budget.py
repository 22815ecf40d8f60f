"""`max_minutes`: how many steps fit the time, and of how large a model, going by models that are timed and dropped."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness import devices, distributed
from harness.distributed import World
from harness.errors import UserError, note, warn
from harness.settings import Config, defaults

Parts = tuple[Config, Any, Any, Any]  # the settings filled in, a model, its replica and its optimizer
SHAPE = ("n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "n_hidden")  # with none given, the budget chooses
WIDTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
TOKENS_A_WEIGHT, PASSES = 1.5, 4  # the least that a chosen model reads, and the most: docs/training.md says why
SAVED_A_SECOND = 5e7  # trained weights, each in best/ and, with its moments, in a checkpoint
END_S, COMPILE_ABOVE_S = 2, 240  # to draw the plot and exit; and the budget that repays compiling


@dataclass
class Budget:
    """Every process makes one, and they all choose alike."""

    world: World
    deadline: float  # by time.perf_counter
    corpus: Any  # data.py's
    texts: dict[str, str]  # those that each evaluation scores
    build: Callable[..., Parts]  # from settings

    def left(self) -> float:
        """Seconds, by rank 0's clock."""
        return self.world.on_main(lambda: self.deadline - time.perf_counter())

    def seconds(self, work: Callable[[], torch.Tensor], spend: float = 0) -> float:
        """The mean time of `work` over about `spend` seconds, after a call that warms up."""
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < spend:
            began = time.perf_counter()
            work().sum().item()  # waits for a GPU
            times.append(self.world.sum(torch.tensor(time.perf_counter() - began)).item() / self.world.size)
        return sum(times[1:]) / len(times[1:])

    def rehearse(self, share: float, **settings: Any) -> tuple[int, int]:
        """The steps that fit in the time left, and the FLOPs a token. Steps are timed for this share of that time."""
        world, before = self.world, self.left()
        cfg, model, replica, optimizer = self.build(**settings)
        building = min(before - self.left(), 5 if cfg.compile else before)  # what is compiled once is cached
        (rows, count), train = defaults.micro_batches(cfg, world.size), self.corpus.fixed_rows("train")
        indexes = [i % train.count for i in range(rows)]
        inputs, targets = (devices.to_device(x, world.device) for x in train.batch(indexes))

        def step(last: bool = True) -> torch.Tensor:
            with distributed.exchanging(replica, last, bool(cfg.keep_gathered)):
                with world.autocast():
                    loss = replica(inputs, targets) / targets.numel()
                loss.backward()
            if last:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return loss

        step_s = self.seconds(step, spend := min(share * before, 10))
        with devices.inference(model), world.autocast():
            row_s = self.seconds(lambda: model(inputs, targets), spend / 10) / rows / world.size
            sample_s = self.seconds(lambda: model(inputs[:1, :1])) * len(cfg.prompts) * cfg.max_new_tokens
        step_s += (count // world.size - 1) * self.seconds(lambda: step(last=False), spend) if count > world.size else 0
        held_out = min(self.corpus.fixed_rows("val").count, cfg.eval_iters * cfg.batch_size or sys.maxsize)
        scored = held_out + min(train.count, (cfg.eval_iters or 20) * cfg.batch_size)
        scored += sum(len(self.corpus.tokenizer.encode(text)) for text in self.texts.values()) / cfg.context
        eval_s = scored * row_s + sum(p.numel() for p in model.parameters() if p.requires_grad) / SAVED_A_SECOND
        step_s += eval_s / (cfg.eval_interval or sys.maxsize) + sample_s / (cfg.sample_interval or sys.maxsize)
        spare = self.left() - building - 2 * (eval_s + sample_s) - END_S  # both are due at the start and the end
        return int(spare / step_s), model.flops_per_token(cfg.context)

    def choose(self, cfg: Config, kept: dict[str, Any], state: Any) -> dict[str, Any]:
        """The settings that spend the budget from this TrainState on. `kept` are those that an earlier one chose."""
        note(f"timing the model, to fit max_minutes={cfg.max_minutes:g}")
        chosen, step, context = dict(kept), state.step, self.corpus.block_size
        sizing = not (cfg.pretrained or step or any(getattr(cfg, key) for key in SHAPE))
        limits = replace(cfg, max_iters=cfg.max_iters or sys.maxsize, max_epochs=cfg.max_epochs or PASSES * sizing)
        most = defaults.planned_steps(limits, cfg.rows_per_step, context, state.epoch_rows)
        with suppress(UserError):  # a width that does not fit the memory ends the search
            for width in WIDTHS if sizing else ():
                shape = {"n_layer": max(2, width // 128 + 1), "n_embd": width}
                steps, flops = self.rehearse(0.002, compile=False, **shape)
                if width > WIDTHS[0] and min(steps, most) * cfg.tokens_per_step < TOKENS_A_WEIGHT * flops / 6:
                    break
                chosen |= shape
        steps, flops = self.rehearse(0.02, **chosen | {"compile": bool(cfg.compile)})
        if cfg.compile is None:  # unset, it would go by the steps, which go by it
            long = self.left() * min(1, (most - step) / max(1, steps)) > COMPILE_ABOVE_S
            chosen["compile"] = long and devices.should_compile(None, self.world.device, math.inf, flops, trial=False)
            steps = self.rehearse(0.02, **chosen)[0] if chosen["compile"] else steps
        chosen["max_iters"] = min(step + max(1, steps), most)
        note(f"max_minutes={cfg.max_minutes:g} chose " + " ".join(f"--{key}={value}" for key, value in chosen.items()))
        if steps < 1:
            warn("starting, preparing, compiling and evaluating alone will pass max_minutes; training for one step")
        elif step + steps > most:
            small = sizing and not (cfg.max_epochs or cfg.max_iters or cfg.total_tokens)
            reason = f"more than {PASSES} passes would overfit so small a corpus" if small else "of its other limits"
            note(f"the run will end early, because {reason}")
        return chosen
