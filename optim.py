"""Muon for the hidden matrices, AdamW for the rest, and the schedule that both follow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from harness import compat
from harness.checkpoints.tensors import full_tensor, local_rows
from harness.devices import has_fast_bf16
from harness.distributed import by_owners, process_count
from harness.settings import Config

BATCH_VALUES = 2**24  # weights of one shape are stepped together, up to this many values at once
ADAM_STATE = ["exp_avg", "exp_avg_sq", "step"]


def orthogonalize(x: Tensor, steps: int, band: int = 0) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) towards 1, by Newton-Schulz iteration.

    The quintic is Keller Jordan's. It lands between about 0.7 and 1.2 rather than on 1, and gets there fast.
    With `band`, every so many rows count as a matrix of their own.
    """
    if 0 < band < x.size(1):
        bands = F.pad(x, (0, 0, 0, -x.size(1) % band)).reshape(-1, band, x.size(2))  # rows of zeros change nothing
        return orthogonalize(bands, steps).reshape(len(x), -1, x.size(2))[:, : x.size(1)]
    if x.size(1) > x.size(2):  # keep the Gram matrix small
        return orthogonalize(x.mT, steps).mT
    x = x.bfloat16() if has_fast_bf16(x.device) else x  # emulated, bf16 is thirty times slower
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class MuonAdamW(torch.optim.Optimizer):
    """Groups with a `momentum` take Muon's step, and groups with `betas` AdamW's. Weights may be sharded."""

    def __init__(self, groups: list[dict[str, Any]], offload: bool = False) -> None:
        super().__init__(groups, defaults={})
        self.offload = offload  # the state then lives in host memory
        for group in self.param_groups:  # all state exists from the start, so a checkpoint loads straight into it
            for p in group["params"]:
                keys, home = ["momentum"] if "momentum" in group else ADAM_STATE[:2], "cpu" if offload else p.device
                self.state[p] = {key: torch.zeros_like(p, device=home) for key in keys}
                self.state[p] |= {} if "momentum" in group else {"step": torch.zeros(1, device=home)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            (self.muon_step if "momentum" in group else self.adamw_step)(group, params)

    def batches(self, params: list[Any], sharers: int = 1) -> Iterator[tuple[list[Any], list[dict[str, Tensor]]]]:
        """Weights of one shape, a few at a time, with this process's rows of their state, brought to the device."""
        for shape in dict.fromkeys(p.shape for p in params):
            same, size = [p for p in params if p.shape == shape], sharers * max(1, BATCH_VALUES // shape.numel())
            for batch in (same[i : i + size] for i in range(0, len(same), size)):
                homes = [{key: local_rows(value)[0] for key, value in self.state[p].items()} for p in batch]
                states = [{key: home[key].to(batch[0].device, copy=self.offload) for key in home} for home in homes]
                yield batch, states
                for home, state in zip(homes, states, strict=True):
                    for key in home:
                        home[key].copy_(state.pop(key))  # nothing to do unless it is offloaded

    def muon_step(self, group: dict[str, Any], params: list[Any]) -> None:
        lr, beta, band = group["lr"], group["momentum"], group.get("band", 0)
        for batch, states in self.batches(params, process_count()):
            (rows, columns), grads = batch[0].shape, [local_rows(p.grad)[0] for p in batch]
            pairs = zip(grads, states, strict=True)
            nesterov = torch.stack([grad.lerp(state["momentum"].lerp_(grad, 1 - beta), beta) for grad, state in pairs])
            updates = by_owners(lambda x: orthogonalize(x, group["steps"], band), nesterov, batch[0])
            for p, update in zip(batch, updates, strict=True):
                if group["weight_decay"]:
                    local_rows(p)[0].mul_(1 - lr * group["weight_decay"])
                local_rows(p)[0].add_(update, alpha=-lr * math.sqrt(max(1, min(rows, band or rows) / columns)))

    def adamw_step(self, group: dict[str, Any], params: list[Any]) -> None:
        rates = {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1], "eps": 1e-8}
        rates |= {"weight_decay": group["weight_decay"], "fused": True, "amsgrad": False, "maximize": False}
        for batch, states in self.batches(params):
            weights, grads = [local_rows(p)[0] for p in batch], [local_rows(p.grad)[0] for p in batch]
            means, squares, steps = ([state[key] for state in states] for key in ADAM_STATE)
            adamw(weights, grads, means, squares, [], steps, **rates)


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    """Sort the weights into groups. Any torch optimizer may be returned: it is scheduled, saved and restored alike.

    `cfg` has its rates filled in (harness/settings/defaults.py).
    """
    adam = {"betas": (cfg.beta1, cfg.beta2), "weight_decay": cfg.weight_decay}
    muon = {"momentum": cfg.muon_momentum, "steps": cfg.muon_steps, "band": cfg.muon_rows}
    muon |= {"lr": cfg.muon_lr, "weight_decay": cfg.muon_weight_decay}
    groups: dict[str, dict[str, Any]] = {
        "hidden": muon if cfg.optimizer == "muon" else adam | {"lr": cfg.learning_rate},
        "embedding": adam | {"lr": cfg.embedding_lr},
        "head": adam | {"lr": cfg.head_lr},
        "vector": adam | {"lr": cfg.vector_lr, "weight_decay": 0.0},
    }
    members, offload = defaultdict(list), bool(cfg.offload_optimizer)
    for name, p in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if name in ("embed", "place", "bigrams") or isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            kind = "head" if model.head is None else "embedding"  # a tied embedding needs the head's care
        elif name.endswith(".values"):
            kind = "embedding"
        elif name == "head" or name.endswith(".gates.weight"):  # a gate's few outputs are read off, as logits are
            kind = "head"
        else:
            kind = "hidden" if p.ndim == 2 and name.endswith(".weight") else "vector"
        if p.requires_grad:
            members[kind].append((name, p))
    return MuonAdamW([groups[kind] | {"params": named} for kind, named in members.items()], offload)


def schedule(cfg: Config, step: int, steps: int) -> float:
    """The lr_scale, by which every peak rate is multiplied, in this step of `steps`, counted from 0."""
    if not cfg.decay_lr:
        return 1.0
    warmup = round((cfg.warmup_fraction or 0) * steps) if cfg.warmup_iters is None else cfg.warmup_iters
    if warmup >= steps:  # a short trial of a long recipe
        warmup = steps // 10
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if cfg.schedule == "constant":
        return 1.0
    end = cfg.lr_decay_iters or steps
    start = warmup if cfg.schedule == "cosine" else max(warmup, end * (1 - cfg.decay_fraction))
    done = 1.0 if step >= end else max(0, step - start) / (end - start) if end > start else 0.0
    left = (1 + math.cos(math.pi * done)) / 2 if cfg.schedule == "cosine" else 1 - done
    floor = cfg.min_lr_fraction or 0.0
    return floor + (1 - floor) * left


def set_learning_rates(optimizer: torch.optim.Optimizer, share: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * share


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float, scale: Tensor | float = 1.0) -> Tensor:
    """Scale the gradients, then clip their norm to `limit` (0: don't). Return the unclipped norm over all processes."""
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = full_tensor(nn.utils.get_total_norm(grads)) * scale
    torch._foreach_mul_([local_rows(g)[0] for g in grads], scale * ((limit or math.inf) / (norm + 1e-6)).clamp(max=1))
    return norm


compat.keep_old_names(globals())
