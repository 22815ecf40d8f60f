"""The Transformer. Every architecture is a preset of its settings; `forward` never asks for one by name.

Shapes: B sequences, T positions, C width, H heads of size D, V vocabulary.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.checkpoints.models import SavedModel
from harness.checkpoints.tensors import load_tensors
from harness.errors import UserError, warn
from harness.kernels import Linear, attention, cross_entropy_, linear, logit_rows, rms_norm, rotate, swiglu
from harness.settings import Config
from harness.settings.cli import choose, indivisible

PRESETS: dict[str, dict[str, Any]] = {
    "gpt": {"qk_norm": True, "norm_gain": False},
    "gpt2": {
        "positions": "learned",
        "norm": "layer",
        "norm_eps": 1e-5,
        "mlp": "gelu",
        "bias": True,
        "tie_embeddings": True,
    },
    "llama": {},
    "qwen3": {"qk_norm": True},
    "jirack": {"window": 512, "tie_embeddings": True},
    "phimind": {
        "mixer": "holographic",
        "mlp": "phi4",
        "window": 128,
        "soliton_n_modes": 64,
        "rg_period": 4,
        "qk_norm": True,
        "tie_embeddings": True,
    },
}


@dataclass
class ModelConfig:
    """What a model folder's config.json holds. A new field's default must leave older models as they were."""

    vocab_size: int
    block_size: int  # the longest context
    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 128
    n_kv_head: int = 0  # these three follow from the others when 0
    head_dim: int = 0
    n_hidden: int = 0
    mixer: str = "attention"  # a key of MIXERS
    mlp: str = "swiglu"  # a key of MLPS
    positions: str = "rope"  # or "learned"
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, float] | None = None  # Llama 3's: see `rotation`
    norm: str = "rms"  # or "layer"
    norm_eps: float = 1e-6
    norm_gain: bool = True
    qk_norm: bool = False
    bias: bool = False
    qkv_bias: bool = False  # Qwen2 has this bias alone
    tie_embeddings: bool = False
    window: int = 0
    softcap: float = 0.0
    token_shift: int = 0
    bigram_rows: int = 0
    soliton_n_modes: int = 0
    rg_period: int = 0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        choose("mixer", self.mixer, MIXERS)
        choose("mlp", self.mlp, MLPS)
        if not self.head_dim and self.n_embd % self.n_head:
            raise indivisible("n_head", self.n_head, "n_embd", self.n_embd)
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_dim = self.head_dim or self.n_embd // self.n_head
        # A gated MLP has three matrices, so 8/3 of the width costs what GELU's 4 does.
        gated = 64 * math.ceil(self.n_embd / 24)
        self.n_hidden = self.n_hidden or (4 * self.n_embd if self.mlp == "gelu" else gated)
        if self.n_head % self.n_kv_head:
            raise indivisible("n_kv_head", self.n_kv_head, "n_head", self.n_head)
        if self.positions == "rope" and self.head_dim % 2:
            raise UserError(
                f"rotary positions need an even head size, and it is {self.head_dim}.\n"
                "Change --n_embd or --n_head, or set --head_dim."
            )


def model_config(cfg: Config, base: SavedModel | None = None) -> ModelConfig:
    """The model that these settings ask for: a preset's, or `base`'s if the run starts from one."""
    given = {f.name: value for f in fields(ModelConfig) if (value := getattr(cfg, f.name, None)) is not None}
    if cfg.hrr_local_window is not None:
        given["window"] = cfg.hrr_local_window
    given.pop("vocab_size", None)  # only a hint: the tokenizer will say
    if base is None:
        return ModelConfig(**{"block_size": 128, "vocab_size": 0} | choose("arch", cfg.arch, PRESETS) | given)
    config = ModelConfig(**base.settings)
    context = max(config.block_size, given.pop("block_size"))
    if context > config.block_size and config.positions == "learned":
        raise UserError(f"{cfg.init_from} has only {config.block_size} positions.\nLower --block_size to that.")
    config = replace(config, block_size=context, dropout=cfg.dropout, softcap=given.get("softcap", config.softcap))
    if ignored := [f"{key}={value}" for key, value in given.items() if value != getattr(config, key)]:
        warn(f"the model's shape is that of {cfg.init_from}; ignoring {', '.join(ignored)}")
    return config


class Cache:
    """What decoding remembers: how many positions were read, and each module's state."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # the most positions that full attention will have to hold
        self.position = 0
        self.state: dict[Any, Tensor] = {}

    def extend(self, key: Any, x: Tensor) -> Tensor:
        """(..., T, C) in, every position so far out."""
        if key not in self.state:
            self.state[key] = x.new_empty(*x.shape[:-2], self.capacity, x.size(-1))
        end = self.position + x.size(-2)
        self.state[key][..., self.position : end, :] = x
        return self.state[key][..., :end, :]


def with_history(x: Tensor, n: int, cache: Cache | None, key: Any) -> Tensor:
    """(..., T, C) to (..., n + T, C): x after the n positions before it, which are zero before position 0."""
    x = torch.cat([cache.state[key], x], dim=-2) if cache and key in cache.state else F.pad(x, (0, 0, n, 0))
    if cache:
        cache.state[key] = x[..., x.size(-2) - n :, :].clone()
    return x


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.centre, self.eps = config.norm == "layer", config.norm_eps
        self.weight = nn.Parameter(torch.empty(size)) if config.norm_gain else None
        self.bias = nn.Parameter(torch.empty(size)) if self.centre and config.bias else None

    def starts(self) -> dict[str, Any]:
        return {"weight": 1.0}

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (None if p is None else p.float() for p in (self.weight, self.bias))
        if self.centre:
            return F.layer_norm(x.float(), x.shape[-1:], weight, bias, self.eps).type_as(x)
        return rms_norm(x.float(), weight, self.eps).type_as(x)


class TokenShift(nn.Module):
    """Adds to each channel a learned share of its last few values (after RWKV). Does nothing when off."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.lags, self.width = config.token_shift, config.n_embd
        self.shares = nn.Parameter(torch.empty(self.lags, self.width)) if self.lags else None  # the oldest first

    def starts(self) -> dict[str, Any]:
        lag = torch.arange(self.lags, 0, -1)[:, None]  # channels that differ from the start show bigrams at once
        return {"shares": torch.cos(lag * torch.arange(self.width)) / lag}

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        if self.shares is not None:
            past, T = with_history(x, self.lags, cache, self), x.size(1)
            for i, share in enumerate(self.shares):
                x = torch.addcmul(x, share, past[:, i : i + T])
        return x


def rotation(config: ModelConfig, positions: Tensor) -> Tensor:
    """RoPE's cosines and signed sines, (2, T, 1, D)."""
    D = config.head_dim
    speed = 1 / config.rope_theta ** (torch.arange(0, D, 2, device=positions.device) / D)
    if scaling := config.rope_scaling:  # slow the waves that turned only a few times in the original context
        turns = speed * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        speed = torch.lerp(speed / scaling["factor"], speed, ((turns - low) / (high - low)).clamp(0, 1))
    angle = positions[:, None, None] * speed
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def windowed_attention(q: Tensor, k: Tensor, v: Tensor, start: int, dropout: float) -> Tensor:
    """Attention over the last W positions in O(T W). q is (B, H, T, D) from position `start`; k and v have W more."""
    B, H, T, D = q.shape
    W = k.size(2) - T
    size = min(W, T)  # each block of this many queries meets its own keys and the W before them
    blocks = math.ceil(T / size)
    k, v = (x.repeat_interleave(H // x.size(1), dim=1) for x in (k, v))  # masked kernels cannot group heads
    q, k, v = (F.pad(x, (0, 0, 0, blocks * size - T)).flatten(0, 1) for x in (q, k, v))
    k, v = (x.unfold(1, W + size, size).transpose(2, 3) for x in (k, v))  # (B H, blocks, W + size, D)
    t = start + torch.arange(blocks * size, device=q.device).view(1, blocks, size, 1)
    s = t[:, :, :1] + torch.arange(-W, size, device=q.device)
    mask = (s >= 0) & (s <= t) & (s > t - W)
    y = attention(q.view(B * H, blocks, size, D), k, v, mask, dropout, causal=False)
    return y.reshape(B, H, blocks * size, D)[:, :, :T]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.head_dim, self.window, self.dropout = config.head_dim, config.window, config.dropout
        self.qkv = Linear(config.n_embd, sum(self.heads) * self.head_dim, config.bias or config.qkv_bias)
        self.q_norm, self.k_norm = (Norm(config, self.head_dim) if config.qk_norm else nn.Identity() for _ in "qk")
        self.out = Linear(config.n_head * self.head_dim, config.n_embd, config.bias)

    def forward(self, x: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        return self.out(self.attend(*self.project(x), rope, cache).flatten(2))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)  # (B, T, H, D)
        return self.q_norm(q), self.k_norm(k), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        if rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, D)
        T, start, dropout = q.size(2), cache.position if cache else 0, self.dropout if self.training else 0.0
        if 0 < self.window < (cache.capacity if cache else T):  # a window that holds every position is no window
            k, v = with_history(k, self.window, cache, (self, "k")), with_history(v, self.window, cache, (self, "v"))
            return windowed_attention(q, k, v, start, dropout).transpose(1, 2)
        if cache:
            k, v = cache.extend((self, "k"), k), cache.extend((self, "v"), v)
        mask = q.new_ones(T, start + T, dtype=torch.bool).tril(start) if start and T > 1 else None
        return attention(q, k, v, mask, dropout, causal=not start).transpose(1, 2)


def fading_sum(writes: Tensor, rate: Tensor, before: Tensor | None) -> Tensor:
    """S[t] = exp(-rate) S[t-1] + writes[t] for all t at once. writes is (B, H, T, D); `before` is S[-1]."""
    T = writes.size(2)
    size = min(64, T)
    chunks = math.ceil(T / size)

    def fades(count: int, stride: int) -> Tensor:  # (H, count, count): what is left at i of a write at j
        i = torch.arange(count, device=rate.device) * stride
        return (-rate[:, None, None] * (i[:, None] - i).clamp(min=0)).exp().tril()

    fade = fades(size + 1, 1)[:, None]
    within = fade[..., 1:, 1:] @ F.pad(writes, (0, 0, 0, chunks * size - T)).unflatten(2, (chunks, size))
    before = torch.zeros_like(writes[:, :, :1]) if before is None else before
    entering = fades(chunks, size) @ torch.cat([before, within[:, :, :-1, -1]], dim=2)  # S before each chunk
    return torch.addcmul(within, fade[..., 1:, :1], entering[:, :, :, None]).flatten(2, 3)[:, :, :T]


class HolographicAttention(Attention):
    """Φ-Mind's mixer: local attention, plus a fading memory of constant size for what lies beyond the window.

    A head's vector is D/2 complex numbers, as in Plate's holographic reduced representations, where binding is a
    product. Each value is bound to the *previous* query, so that meeting a token again recalls what followed it.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.spans = math.log((config.window or config.block_size) / 2), math.log(config.block_size)
        self.gates = Linear(config.n_embd, 2 * config.n_head, False)  # to write, and to read
        self.log_span = nn.Parameter(torch.empty(config.n_head))  # of the positions over which a write fades
        self.read_gain = nn.Parameter(torch.empty(config.n_head, config.head_dim))

    def starts(self) -> dict[str, Any]:
        return {"log_span": torch.linspace(*self.spans, len(self.log_span)), "read_gain": 0.1}

    def forward(self, x: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        q, k, v = self.project(x)
        values = v.repeat_interleave(q.size(2) // v.size(2), dim=2)
        write, read = self.gates(x).float().sigmoid()[..., None].chunk(2, dim=2)  # (B, T, H, 1)
        with torch.autocast(x.device.type, enabled=False):  # sums over thousands of positions need fp32
            recalled = self.recall(q.float().transpose(1, 2), (write * values).transpose(1, 2), cache).transpose(1, 2)
        recalled = read * self.read_gain * rms_norm(recalled, None, 1e-6)
        return self.out((self.attend(q, k, v, rope, cache) + recalled).flatten(2))

    def recall(self, q: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        """(B, H, T, D) in and out, real parts first. In real arithmetic, since the compiler has no other."""
        q = q.unflatten(-1, (2, -1))
        phases = (q * (q.square().sum(dim=-2, keepdim=True) + 0.01).rsqrt()).flatten(-2)
        (a, b), (c, d) = with_history(phases, 1, cache, (self, "q"))[:, :, :-1].chunk(2, -1), v.chunk(2, -1)
        bound = torch.cat([a * c - b * d, a * d + b * c], dim=-1)
        memory = fading_sum(bound, (-self.log_span.float()).exp(), cache.state.get(self) if cache else None)
        if cache:
            cache.state[self] = memory[:, :, -1:].clone()
        (a, b), (c, d) = phases.chunk(2, -1), memory.chunk(2, -1)
        return torch.cat([a * c + b * d, a * d - b * c], dim=-1)  # times the conjugate, which unbinds


class SolitonFilter(nn.Module):
    """Φ-Mind's sense of position: each mode looks back through a sech² pulse of learned lag and width."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.window, modes = config.window or config.block_size, config.soliton_n_modes
        self.down, self.out = Linear(config.n_embd, modes, False), Linear(modes, config.n_embd, False)
        self.log_lag, self.log_width = (nn.Parameter(torch.empty(modes)) for _ in range(2))

    def starts(self) -> dict[str, Any]:
        log_lag = torch.linspace(0, math.log(self.window / 2), len(self.log_lag))
        return {"log_lag": log_lag, "log_width": log_lag - math.log(2)}

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        # No norm: it would make the filter drown embeddings of size 0.02, and the memory could not tell keys apart.
        z = with_history(self.down(x), self.window - 1, cache, self)
        lags = torch.arange(self.window - 1, -1, -1, device=x.device)
        y = 2 * (lags - self.log_lag.float().exp()[:, None]) / self.log_width.float().exp()[:, None]
        kernels = (F.logsigmoid(y) + F.logsigmoid(-y)).softmax(dim=1)  # (M, W): sech², summing to 1
        return self.out(F.conv1d(z.mT, kernels[:, None], groups=len(kernels)).mT)


class CoarseGraining(nn.Module):
    """Φ-Mind's renormalisation-group mixing: the means of the last 2, 4, 8 and 16 positions, weighed by channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = Norm(config, config.n_embd)
        self.shares = nn.Parameter(torch.empty(4, config.n_embd))
        self.out = Linear(config.n_embd, config.n_embd, False)

    def starts(self) -> dict[str, Any]:
        return {"shares": 0.25}

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        means, mixed = with_history(self.norm(x), 15, cache, self), torch.zeros_like(x)
        for level, share in enumerate(self.shares):
            means = (means[:, 2**level :] + means[:, : -(2**level)]) / 2
            mixed = torch.addcmul(mixed, share, means[:, -x.size(1) :])
        return self.out(mixed)


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = Linear(config.n_embd, 2 * config.n_hidden, config.bias)
        self.out = Linear(config.n_hidden, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(swiglu(self.up(x)))  # silu(first half) * second half


class Phi4MLP(SwiGLU):
    """Φ-Mind's: the gate is the flow of the double well dφ/ds = φ - φ³, run for a learned time s a channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.flow_time = nn.Parameter(torch.empty(config.n_hidden))

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        y = gate * self.flow_time.float().exp()
        phi = y * (1 + y * y).rsqrt()
        return self.out(value * gate * (1 + phi) / 2)


class GeluMLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = Linear(config.n_embd, config.n_hidden, config.bias)
        self.out = Linear(config.n_hidden, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.training:
            return self.out(F.gelu(x, approximate="tanh"))
        # The same function, rounded as GPT-2's own code rounds it: that is worth 1e-3 in logits as large as its.
        return self.out(0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


MIXERS: dict[str, type[nn.Module]] = {"attention": Attention, "holographic": HolographicAttention}
MLPS: dict[str, type[nn.Module]] = {"swiglu": SwiGLU, "gelu": GeluMLP, "phi4": Phi4MLP}


class Block(nn.Module):
    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__()
        self.coarse = CoarseGraining(config) if config.rg_period and number % config.rg_period == 0 else None
        self.mixer_norm, self.mixer_shift = Norm(config, config.n_embd), TokenShift(config)
        self.mixer = MIXERS[config.mixer](config)
        self.mlp_norm, self.mlp_shift = Norm(config, config.n_embd), TokenShift(config)
        self.mlp = MLPS[config.mlp](config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        if self.coarse:
            x = x + self.drop(self.coarse(x, cache))
        x = x + self.drop(self.mixer(self.mixer_shift(self.mixer_norm(x), cache), rope, cache))
        return x + self.drop(self.mlp(self.mlp_shift(self.mlp_norm(x), cache)))


class HeadLoss(torch.autograd.Function):
    """The head and the summed cross-entropy, a chunk of rows at a time. Negative targets are ignored.

    The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are. They are
    taken there and then: the (N, V) logits are never all held, and never computed twice.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, softcap: float, rows: int, learn: bool) -> Tensor:
        loss, w = x.new_zeros((), dtype=torch.float32), weight.type_as(x)
        grad_x, grad_w = (torch.empty_like(t, dtype=torch.float32) if learn else loss for t in (x, w))
        buffer = x.new_empty(min(rows, len(x)), len(w))  # reused: fresh pages cost as much as the arithmetic
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows]
            logits = torch.mm(chunk, w.T, out=buffer[: len(chunk)]).float()
            loss += cross_entropy_(logits, targets[start : start + rows, None], softcap, learn)
            if learn:
                grad = logits.type_as(x)
                grad_x[start : start + rows] = grad @ w
                if grad.dtype == grad_w.dtype:
                    grad_w.addmm_(grad.T, chunk, beta=1 if start else 0)
                else:  # half-precision products, summed in fp32
                    grad_w = grad_w.add_(grad.T @ chunk) if start else (grad.T @ chunk).float()
        ctx.save_for_backward(grad_x, grad_w)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_w = ctx.saved_tensors
        return grad_x * factor, grad_w * factor, None, None, None, None


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.softcap = config, config.softcap
        V, C = config.vocab_size, config.n_embd
        self.embed = nn.Parameter(torch.empty(V, C))
        self.place = nn.Parameter(torch.empty(config.block_size, C)) if config.positions == "learned" else None
        self.bigrams = nn.Parameter(torch.empty(config.bigram_rows, C)) if config.bigram_rows else None
        self.soliton = SolitonFilter(config) if config.soliton_n_modes else None
        self.shift, self.drop = TokenShift(config), nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, 1 + i) for i in range(config.n_layer))
        self.norm = Norm(config, C)
        self.head = None if config.tie_embeddings else nn.Parameter(torch.empty(V, C))

    def starts(self) -> dict[str, Any]:
        return {"bigrams": 0.0}

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, cache: Cache | None = None, keep: Any = ...
    ) -> Tensor:
        """With targets, their summed loss. Without, the logits (B, T, V), or those of the index `keep` into (B, T)."""
        start = cache.position if cache else 0
        positions = torch.arange(start, start + ids.size(1), device=ids.device)
        x = F.embedding(ids, self.embed).float()  # the residual stream stays in fp32
        if self.place is not None:
            x = x + F.embedding(positions, self.place)
        if self.bigrams is not None:  # each token with the one before it, hashed (after modded-nanogpt)
            before = with_history(ids[..., None], 1, cache, "ids")[:, :-1, 0]
            x = x + F.embedding((before * self.config.vocab_size + ids) % len(self.bigrams), self.bigrams)
        if self.soliton:
            x = x + self.soliton(x, cache)
        rope = rotation(self.config, positions) if self.config.positions == "rope" else None
        x = self.drop(self.shift(x, cache))
        for block in self.blocks:
            x = block(x, rope, cache)
        if cache:
            cache.position += ids.size(1)
        head = self.embed if self.head is None else self.head
        if targets is not None:
            return self.loss(x, head, targets)
        logits = linear(self.norm(x[keep]), head).float()
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def loss(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        x = self.norm(x).flatten(0, 1).to(dtype)
        rows = logit_rows(kind, len(head))
        return HeadLoss.apply(x, head, targets.flatten(), self.softcap, rows, torch.is_grad_enabled())

    def initial_weights(self, seed: int, unit_scale: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Fresh weights, one whole tensor at a time on the CPU, so they do not depend on device or sharding.

        GPT-2 starts everything at 0.02. `unit_scale` keeps activations near 1 instead and starts whatever writes
        to the residual stream or the logits at zero, which with Muon learns several times sooner.
        """
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            owner, _, key = name.rpartition(".")
            starts: dict[str, Any] = getattr(self.get_submodule(owner), "starts", dict)()  # a module may choose its own
            if key in starts or parameter.ndim == 1:
                yield name, torch.zeros(parameter.shape) + starts.get(key, 0)
                continue
            if not unit_scale or (name in ("embed", "place") and self.head is None):
                std = 0.02 / math.sqrt(2 * len(self.blocks)) if name.endswith("out.weight") else 0.02
            elif name == "head" or name.endswith("out.weight"):
                std = 0.0
            else:
                std = 1.0 if name in ("embed", "place") else parameter.size(1) ** -0.5
            yield name, torch.randn(parameter.shape, generator=generator).mul_(std)

    def reach(self) -> int:
        """How many positions one cache can read. Windows with rotary positions slide on for ever."""
        c = self.config
        return sys.maxsize if 0 < c.window < c.block_size and c.positions == "rope" else c.block_size

    def count_parameters(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self, T: int) -> int:
        """For a forward and a backward pass, counted as in PaLM's appendix B."""
        c = self.config
        matrices = sum(p.numel() for p in self.blocks.parameters()) + self.embed.numel()
        return 6 * matrices + 12 * c.n_layer * c.n_head * c.head_dim * min(T, c.window or T)


def empty_model(config: ModelConfig, tokens: int = 0) -> Transformer:
    """A model without storage: shard it, give it a device with `to_empty`, then fill it with `load_tensors`.

    A new one gets room for this many `tokens`: a round number if they are many, since GPUs multiply those faster.
    """
    config = replace(config, vocab_size=config.vocab_size or (tokens if tokens < 8192 else 64 * math.ceil(tokens / 64)))
    with torch.device("meta"):
        return Transformer(config)


def load_model(
    saved: SavedModel, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Transformer:
    """A saved model, ready to be sampled or scored."""
    model = empty_model(ModelConfig(**saved.settings)).to(dtype).to_empty(device=device)
    load_tensors(model.state_dict(), saved.weights())
    return model.eval()
