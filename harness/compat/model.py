"""The released names of model.py, optim.py, and the harness's kernels, planner and tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import model as models
from harness import devices, kernels, memory
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import full_tensor as whole  # noqa: F401
from harness.distributed import World
from harness.report import plan as plans
from harness.settings import Config, defaults


def model_config(cfg: Config, base: SavedModel | None = None) -> models.ModelConfig:
    return models.ModelConfig(**defaults.model_settings(cfg, models.PRESETS, base))


def empty_model(config: models.ModelConfig, tokens: int = 0) -> models.Transformer:
    with torch.device("meta"):
        return models.Transformer(replace(config, vocab_size=config.vocab_size or defaults.padded(tokens)), init=False)


def load_model(saved: SavedModel, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    model = models.Transformer(models.ModelConfig(**saved.model_settings()), init=False)
    saved.fill(model, model.blanks(), device, dtype)
    return model.eval()


def initial_weights(self: Any, seed: int, unit_scale: bool = False) -> Iterator[tuple[str, Tensor]]:
    fresh = models.Transformer(self.config, init=False)
    blanks = fresh.blanks()
    drawn = fresh.init_weights(blanks, seed, unit_scale)
    return (next(drawn) if name in blanks else (name, tensor) for name, tensor in fresh.state_dict().items())


def starts(self: nn.Module) -> dict[str, Any]:
    """Empty: today's modules give their parameters values as they make them."""
    return {}


def tensors(self: torch.optim.Optimizer) -> dict[str, Tensor]:
    named = (pair for group in self.param_groups for pair in zip(group["param_names"], group["params"], strict=True))
    return {f"{name}.{key}": tensor for name, p in named for key, tensor in self.state[p].items()}


def speed_up(model: Any, activation_checkpointing: bool, compiled: bool) -> None:
    for block in model.blocks:
        forward = devices.recomputed(block.forward) if activation_checkpointing else block.forward
        block.forward = torch.compile(forward, dynamic=False) if compiled else forward
    if compiled:
        model.fused_loss.compile()


rms_norm, rotate = models.rms_norm, models.rotate


def swiglu(x: Tensor) -> Tensor:
    return nn.functional.silu(x[..., : x.size(-1) // 2]) * x[..., x.size(-1) // 2 :]


def cross_entropy_(logits: Tensor, targets: Tensor, softcap: float, learn: bool) -> Tensor:
    return kernels.to_gradient_(models.loss_terms, logits, targets[:, 0], softcap, learn)["loss"]


class Rows(Protocol):
    shape: Any = property()

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, softcap: float, rows: int, learn: bool) -> Tensor:
        with torch.set_grad_enabled(learn):
            ctx.inputs = x.detach().requires_grad_(), weight.detach().requires_grad_()
            ctx.loss, _ = kernels.FusedLoss(models.loss_terms, rows)(ctx.inputs[0], ctx.inputs[1], targets, softcap)
        return ctx.loss.detach()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.autograd.grad(ctx.loss, ctx.inputs, factor), None, None, None, None


def saved_by(block: Any, config: Any, block_size: int, dtype: torch.dtype) -> float:
    return block_size * memory.kept_bytes(block, vars(config), block_size, "cpu", dtype)


@dataclass
class Planner:
    model: Any
    device: str
    dtype: torch.dtype
    block_size: int

    def _of(self, cfg: Config, processes: int) -> tuple[Config, World, nn.Module]:
        world = World(torch.device(self.device), size=processes, dtype=self.dtype)
        blocks = len(self.model.blocks) * bool(cfg.activation_checkpointing)
        return replace(cfg, block_size=self.block_size, recomputed_blocks=blocks), world, self.model

    def optimizer_bytes(self, cfg: Config) -> int:
        return memory.optimizer_bytes(cfg, self.model)

    def memory(self, cfg: Config, processes: int) -> dict[str, float]:
        return memory.estimate(*self._of(cfg, processes))

    def plan(self, cfg: Config, processes: int, steps: int, epoch_rows: int | None) -> dict[str, Any]:
        cfg = replace(cfg, max_iters=steps, total_tokens=None)
        return plans.plan_run(*self._of(cfg, processes), self.model.flops_per_token(self.block_size), epoch_rows or 0)

    def remedy(self, cfg: Config, processes: int, room: float) -> str:
        return memory.remedy(*self._of(cfg, processes), room)

    def announce(self, plan: dict[str, Any], cfg: Config, room: float | None, folder: Path) -> None:
        plans.print_plan(plan, *self._of(replace(cfg, out_dir=str(folder)), plan["processes"]), room)
