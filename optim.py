"""Muon for the hidden matrices, AdamW for the rest, and the schedule that both follow."""

import math
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from harness.buckets import Bucket, Group, buckets
from harness.checkpoints.tensors import full_tensor, local_part
from harness.devices import has_fast_bf16
from harness.settings import Config
from model import Transformer


def orthogonalize(x: Tensor, steps: int) -> Tensor:
    """Pushes the singular values of each matrix in x, (N, rows, columns), towards 1, by Newton-Schulz iteration.

    The coefficients are Keller Jordan's. The values land between about 0.7 and 1.2, not on 1, but get there fast.
    """
    a = 3.4445
    b = -4.7750
    c = 2.0315
    if x.size(1) > x.size(2):  # transposed, the Gram matrix is the smaller of the two
        return orthogonalize(x.mT, steps).mT
    if has_fast_bf16(x.device):  # emulated, bf16 is thirty times slower
        x = x.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)  # now no singular value is above 1
    for _ in range(steps):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a x + polynomial @ x
    return x


def orthogonalize_bands(x: Tensor, steps: int, band: int) -> Tensor:
    """Cuts each matrix into bands of `band` rows (0: one band), and orthogonalizes each band by itself."""
    N, rows, columns = x.shape
    if not 0 < band < rows:
        return orthogonalize(x, steps)
    padded = F.pad(x, (0, 0, 0, -rows % band))  # rows of zeros change nothing
    bands = orthogonalize(padded.reshape(-1, band, columns), steps)
    return bands.reshape(N, -1, columns)[:, :rows]


def muon_step(bucket: Bucket, group: Group) -> None:
    """Muon (Jordan et al., 2024): SGD with Nesterov momentum, whose update is orthogonalized before it is applied."""
    lr = group["lr"]
    beta = group["momentum"]

    updates = bucket.grads[0].new_empty(len(bucket.grads), *bucket.grads[0].shape)  # (N, rows, columns)
    for grad, momentum, update in zip(bucket.grads, bucket.state["momentum"], updates, strict=True):
        momentum.lerp_(grad, 1 - beta)
        torch.lerp(grad, momentum, beta, out=update)  # Nesterov: look one step ahead

    orthogonal = partial(orthogonalize_bands, steps=group["steps"], band=group["band"])
    updates = bucket.on_whole_matrices(orthogonal, updates)  # in a single process, just orthogonal(updates)

    rows, columns = bucket.shape[-2:]
    band_rows = min(rows, group["band"] or rows)
    scale = math.sqrt(max(1, band_rows / columns))  # or a tall matrix's entries would move less
    for weight, update in zip(bucket.weights, updates, strict=True):
        if group["weight_decay"]:
            weight.mul_(1 - lr * group["weight_decay"])
        weight.add_(update, alpha=-lr * scale)


def adamw_step(bucket: Bucket, group: Group) -> None:
    """torch's own AdamW, in its fused form."""
    beta1, beta2 = group["betas"]
    adamw(
        params=bucket.weights,
        grads=bucket.grads,
        exp_avgs=bucket.state["exp_avg"],
        exp_avg_sqs=bucket.state["exp_avg_sq"],
        max_exp_avg_sqs=[],
        state_steps=bucket.state["step"],
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=1e-8,
        weight_decay=group["weight_decay"],
        fused=True,
        amsgrad=False,
        maximize=False,
    )


class MuonAdamW(torch.optim.Optimizer):
    """One optimizer for both rules: a group with a `momentum` takes Muon's step, and a group with `betas` AdamW's."""

    def __init__(self, groups: list[Group], offload: bool = False) -> None:
        super().__init__(groups, defaults={})
        self.offload = offload  # the state then lives in host memory between steps
        for group in self.param_groups:  # all state exists from the start, so a checkpoint loads straight into it
            for p in group["params"]:
                device = "cpu" if offload else p.device
                if "momentum" in group:
                    self.state[p]["momentum"] = torch.zeros_like(p, device=device)
                else:
                    self.state[p]["exp_avg"] = torch.zeros_like(p, device=device)
                    self.state[p]["exp_avg_sq"] = torch.zeros_like(p, device=device)
                    self.state[p]["step"] = torch.zeros(1, device=device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            step = muon_step if "momentum" in group else adamw_step
            # A bucket is a few weights of one shape, with their gradients and state. It hides sharding and offloading.
            for bucket in buckets(group, self.state, self.offload):
                step(bucket, group)


def parameter_kind(model: Transformer, name: str, p: Tensor) -> str:
    """Returns the group that a parameter belongs to: hidden, embedding, head or vector."""
    owner = model.get_submodule(name.rpartition(".")[0])
    if name in ("embed", "place", "bigrams") or isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        # In a tied model the embeddings start small, as a head does, and so need the head's lower rate.
        return "head" if model.config.tie_embeddings else "embedding"
    if name.endswith(".values"):
        return "embedding"
    if name == "head" or name.endswith(".gates.weight"):  # a gate's few outputs are read off, as logits are
        return "head"
    if p.ndim == 2 and name.endswith(".weight"):
        return "hidden"
    # A stack of matrices, such as a mixture of experts'. A convolution's kernel has three dimensions too, one short.
    if p.ndim == 3 and not isinstance(owner, nn.Conv1d | nn.ConvTranspose1d) and min(p.shape[1:]) >= 8:
        return "hidden"
    return "vector"  # gains, biases and all else


def build_optimizer(model: Transformer, cfg: Config) -> torch.optim.Optimizer:
    """Sorts the weights into groups. You may return any torch optimizer: it is scheduled, saved and restored alike."""
    muon = {
        "lr": cfg.muon_lr,
        "momentum": cfg.muon_momentum,
        "steps": cfg.muon_steps,
        "band": cfg.muon_rows,
        "weight_decay": cfg.muon_weight_decay,
    }
    adam = {"betas": (cfg.beta1, cfg.beta2), "weight_decay": cfg.weight_decay}
    settings: dict[str, Group] = {
        "hidden": muon if cfg.optimizer == "muon" else adam | {"lr": cfg.learning_rate},
        "embedding": adam | {"lr": cfg.embedding_lr},
        "head": adam | {"lr": cfg.head_lr},
        "vector": adam | {"lr": cfg.vector_lr, "weight_decay": 0.0},
    }

    members = defaultdict(list)
    for name, p in model.named_parameters():
        if p.requires_grad:
            members[parameter_kind(model, name, p)].append((name, p))
    groups = [settings[kind] | {"name": kind, "params": params} for kind, params in members.items()]
    return MuonAdamW(groups, offload=cfg.offload_optimizer)


def schedule(cfg: Config, step: int) -> float:
    """Returns the lr_scale, which multiplies every group's peak rate in this step. Steps count from 0."""
    if not cfg.decay_lr:
        return 1.0
    if step < cfg.warmup_iters:
        return (step + 1) / (cfg.warmup_iters + 1)
    if cfg.schedule == "constant":
        return 1.0
    if step >= cfg.lr_decay_iters:
        return cfg.min_lr_fraction
    if step <= cfg.lr_decay_start:  # the top of the trapezoid
        return 1.0

    done = (step - cfg.lr_decay_start) / (cfg.lr_decay_iters - cfg.lr_decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if cfg.schedule == "cosine" else 1 - done
    return cfg.min_lr_fraction + (1 - cfg.min_lr_fraction) * left


def set_learning_rates(optimizer: torch.optim.Optimizer, lr_scale: float) -> None:
    for group in optimizer.param_groups:
        if "peak_lr" not in group:  # the rate that it was built with
            group["peak_lr"] = group["lr"]
        group["lr"] = group["peak_lr"] * lr_scale


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float, scale: Tensor | float = 1.0) -> Tensor:
    """Multiplies the gradients by `scale`, then clips their norm to `limit` (0: don't). Returns the unclipped norm."""
    grads = []
    for group in optimizer.param_groups:
        grads += [p.grad for p in group["params"] if p.grad is not None]
    norm = full_tensor(nn.utils.get_total_norm(grads)) * scale  # over all processes, if they are sharded
    clip = ((limit or math.inf) / (norm + 1e-6)).clamp(max=1)
    torch._foreach_mul_([local_part(grad) for grad in grads], scale * clip)  # one pass does both
    return norm
