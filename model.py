"""The Transformer, in plain torch. An architecture is a preset of its settings; `forward` never asks for one by name.

Shapes: B sequences, T positions, C width, H heads of size D, V vocabulary.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness import compat, kernels
from harness.errors import UserError, choose, indivisible

IGNORE = -1  # a target that carries no loss

PRESETS: dict[str, dict[str, Any]] = {
    "gpt": {"qk_norm": True, "norm_gain": False},
    "fast": {  # learns soonest, and has no Hugging Face form
        "n_layer": 2,
        "qk_norm": True,
        "value_embeddings": True,
        "token_shift": 2,
        "bigram_rows": 16381,
    },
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
    """Each field is a flag too, with its comment as help. A new one's default must leave older models as they were."""

    vocab_size: int
    block_size: int  # the longest context
    n_layer: int = 4  # blocks
    n_head: int = 4  # attention heads (0, which a new run passes unless told: heads of 64, if n_embd allows)
    n_embd: int = 128  # width
    n_kv_head: int = 0  # key and value heads (0: n_head)
    head_dim: int = 0  # the size of a head (0: n_embd / n_head)
    n_hidden: int = 0  # the MLP's width (0: 4 n_embd for GELU, and about 8/3 for SwiGLU)
    mixer: str = "attention"  # what mixes positions: a key of MIXERS in model.py
    mlp: str = "swiglu"  # what mixes channels: a key of MLPS
    positions: Literal["rope", "learned", "none"] = "rope"  # how the model tells positions apart
    rope_theta: float = 10_000.0  # the base of rotary positions
    rope_scaling: dict[str, float] | None = None  # Llama 3's stretching of them: see `rotation`
    norm: Literal["rms", "layer"] = "rms"  # RMSNorm or LayerNorm
    norm_eps: float = 1e-6  # added under the norms' square roots
    norm_gain: bool = True  # norms learn a gain for each channel
    qk_norm: bool = False  # normalise each head's queries and keys
    bias: bool = False  # biases in linear layers and LayerNorm
    qkv_bias: bool = False  # a bias on queries, keys and values alone, as in Qwen2
    tie_embeddings: bool = False  # the head shares the embedding's weights
    window: int = 0  # each position attends to this many (0: all)
    softcap: float = 0.0
    token_shift: int = 0  # mix in this many earlier positions; not exportable
    bigram_rows: int = 0  # rows that embed pairs of tokens; not exportable
    value_embeddings: bool = False  # each layer adds an embedding of the token to its values; not exportable
    soliton_n_modes: int = 0  # modes of Φ-Mind's soliton filter
    rg_period: int = 0  # layers to each of Φ-Mind's coarse-grainings (0: none)
    lora_rank: int = 0  # train adapters of this rank on a frozen init_from (0: train all weights)
    lora_alpha: float = 32.0  # their output is scaled by this over the rank
    quantize: Literal["nf4"] | None = None  # hold the frozen layers in four bits
    dropout: float = 0.0

    def __post_init__(self) -> None:
        by_width = not (self.n_embd % 64 or self.n_kv_head or self.head_dim)
        self.n_head = self.n_head or (self.n_embd // 64 if by_width else 4)
        for key in ("n_layer", "n_embd", "n_head", "rope_theta", "norm_eps"):
            if getattr(self, key) <= 0:
                raise UserError(f"{key}={getattr(self, key)} is out of range.\nIt must be above 0.")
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
            raise UserError(f"rotary positions need an even head size, not {self.head_dim}.\nSet --head_dim.")


class Cache:
    """What decoding remembers: how many positions were read, and each module's state."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # the most positions that full attention will have to hold
        self.position = 0
        self.state: dict[Any, Tensor] = {}
        self.turn: Tensor | None = None  # RoPE for a single position as a matrix, which takes fewer launches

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


def blank(rows: int, columns: int) -> nn.Parameter:
    """A matrix that `init_weights` or a checkpoint will fill. Memory is taken only once it is written."""
    weight = torch.empty(rows, columns)
    weight[0, 0] = math.nan  # the mark of a blank one: a matrix that you fill yourself loses it, and is left alone
    return nn.Parameter(weight)


class Linear(nn.Linear):
    """nn.Linear with a blank weight, so that a process can shard a model larger than its memory before filling it."""

    def reset_parameters(self) -> None:
        self.adapter: Adapter | None = None
        self.cast: Sequence[Tensor] = ()  # while several passes share them: a half-precision weight, and its gradient
        self.weight = blank(self.out_features, self.in_features)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = kernels.Cast.apply(self.weight, *self.cast) if self.cast else self.weight
        y = kernels.linear(x, weight, self.bias)  # F.linear, but quicker at decoding on a CPU
        return y + self.adapter(x) if self.adapter else y


class Adapter(nn.Module):
    """LoRA (Hu et al., 2021): a product of two thin matrices, added to a frozen layer. It starts at zero."""

    def __init__(self, config: ModelConfig, layer: nn.Linear) -> None:
        super().__init__()
        self.scale = config.lora_alpha / config.lora_rank
        self.a = nn.Linear(layer.in_features, config.lora_rank, bias=False)
        self.b = nn.Linear(config.lora_rank, layer.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.b(self.scale * self.a(x))


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if x.is_cuda:  # torch has the two lines below as one kernel: delete this branch if you edit them
        return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.type_as(x), eps)
    y = x * torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)
    return (y if weight is None else y * weight).type_as(x)


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.centre, self.eps = config.norm == "layer", config.norm_eps
        self.weight = nn.Parameter(torch.ones(size)) if config.norm_gain else None
        self.bias = nn.Parameter(torch.zeros(size)) if self.centre and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.centre:
            return rms_norm(x, self.weight, self.eps)
        weight, bias = (None if p is None else p.float() for p in (self.weight, self.bias))
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, self.eps).type_as(x)


class TokenShift(nn.Module):
    """Adds to each channel a learned share of its last few values (after Bo Peng's RWKV). Does nothing when off."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        lag = torch.arange(config.token_shift, 0, -1)[:, None]  # the oldest first
        start = torch.cos(lag * torch.arange(config.n_embd)) / lag  # channels that differ show bigrams at once
        self.shares = nn.Parameter(start) if config.token_shift else None

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        if self.shares is not None:
            past, T = with_history(x, len(self.shares), cache, self), x.size(1)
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


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE: turn each pair of channels (i, i + D/2) of x, (B, T, H, D), by its position's angle."""
    cos, signed_sin = rope
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, dims=-1), signed_sin).type_as(x)


def windowed_attention(q: Tensor, k: Tensor, v: Tensor, start: int, dropout: float, seen: Any = None) -> Tensor:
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
    if seen is not None:  # (B, T): how many positions before each belong to its document
        mask = mask & (t - s <= F.pad(seen, (0, blocks * size - T)).repeat_interleave(H, 0).view(-1, blocks, size, 1))
    y = kernels.attention(q.view(B * H, blocks, size, D), k, v, mask, dropout, causal=False)
    return y.reshape(B, H, blocks * size, D)[:, :, :T]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.head_dim, self.window, self.dropout = config.head_dim, config.window, config.dropout
        self.documents: Sequence[Tensor] = ()  # of the rows being read, as `ids` are: see Transformer.forward
        self.ids: Tensor
        # Value embeddings are Braden Koszarsky's, for modded-nanogpt, after the value residuals of Zhou et al. (2024).
        self.values = blank(config.vocab_size, config.n_kv_head * self.head_dim) if config.value_embeddings else None
        self.qkv = Linear(config.n_embd, sum(self.heads) * self.head_dim, config.bias or config.qkv_bias)
        self.q_norm, self.k_norm = (Norm(config, self.head_dim) if config.qk_norm else nn.Identity() for _ in "qk")
        self.out = Linear(config.n_head * self.head_dim, config.n_embd, config.bias)

    def forward(self, x: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        return self.out(self.attend(*self.project(x), rope, cache).flatten(2))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)  # (B, T, H, D)
        if self.values is not None:
            v = v + F.embedding(self.ids, self.values).view_as(v).type_as(v)
        return self.q_norm(q), self.k_norm(k), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor | None, cache: Cache | None) -> Tensor:
        """(B, T, H, D) in and out."""
        if cache and cache.turn is not None:
            q, k = q @ cache.turn, k @ cache.turn
        elif rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        T, start, dropout = q.size(1), cache.position if cache else 0, self.dropout if self.training else 0.0
        windowed = 0 < self.window < (cache.capacity if cache else T)  # a window that holds every position is none
        seen, bounds = self.documents or (None, None)  # (B, T) positions within documents, and where those start
        if (windowed or self.documents) and not (cache or dropout) and kernels.takes_flash(q):
            return kernels.flash_attention(q, k, v, self.window, bounds)  # all that follows, in one kernel
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, D)
        if windowed:
            k, v = with_history(k, self.window, cache, (self, "k")), with_history(v, self.window, cache, (self, "v"))
            return windowed_attention(q, k, v, start, dropout, seen).transpose(1, 2)
        if cache:
            k, v = cache.extend((self, "k"), k), cache.extend((self, "v"), v)
        mask = q.new_ones(T, start + T, dtype=torch.bool).tril(start) if start and T > 1 else None
        if seen is not None:
            t = torch.arange(T, device=q.device)
            mask = (t[:, None] - t <= seen[:, None, :, None]).tril()  # (B, 1, T, T)
        return kernels.attention(q, k, v, mask, dropout, causal=not start and mask is None).transpose(1, 2)  # SDPA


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
        spans = math.log((config.window or config.block_size) / 2), math.log(config.block_size)
        self.gates = Linear(config.n_embd, 2 * config.n_head, False)  # to write, and to read
        self.log_span = nn.Parameter(torch.linspace(*spans, config.n_head))  # positions over which a write fades
        self.read_gain = nn.Parameter(torch.full((config.n_head, config.head_dim), 0.1))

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
        log_lag = torch.linspace(0, math.log(self.window / 2), modes)
        self.log_lag, self.log_width = nn.Parameter(log_lag), nn.Parameter(log_lag - math.log(2))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        # No norm: it would make the filter drown embeddings of size 0.02, and the memory could not tell keys apart.
        z = with_history(self.down(x), self.window - 1, cache, self)
        lags = torch.arange(self.window - 1, -1, -1, device=x.device)
        y = 2 * (lags - self.log_lag.float().exp()[:, None]) / self.log_width.float().exp()[:, None]
        pulses = (F.logsigmoid(y) + F.logsigmoid(-y)).softmax(dim=1)  # (M, W): sech², summing to 1
        return self.out(F.conv1d(z.mT, pulses[:, None], groups=len(pulses)).mT)


class CoarseGraining(nn.Module):
    """Φ-Mind's renormalisation-group mixing: the means of the last 2, 4, 8 and 16 positions, weighed by channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = Norm(config, config.n_embd)
        self.shares = nn.Parameter(torch.full((4, config.n_embd), 0.25))
        self.out = Linear(config.n_embd, config.n_embd, False)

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
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.out(F.silu(gate) * value)


class Phi4MLP(SwiGLU):
    """Φ-Mind's: the gate is the flow of the double well dφ/ds = φ - φ³, run for a learned time s a channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.flow_time = nn.Parameter(torch.zeros(config.n_hidden))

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


def soft_cap(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def loss_terms(logits: Tensor, targets: Tensor, softcap: float) -> dict[str, Tensor]:
    """What training minimises. Its (N, V) logits come in chunks, so a term is a sum over the rows not IGNOREd.

    Training logs the total as its loss, and any term that you add under its name. Evaluations score "loss" alone.
    """
    logits = soft_cap(logits, softcap)
    return {
        "loss": F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum"),
    }


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, init: bool = True) -> None:
        """Without `init`, the large matrices are left blank for the caller to fill."""
        super().__init__()
        self.config, self.softcap = config, config.softcap
        V, C = config.vocab_size, config.n_embd
        self.embed = blank(V, C)
        self.place = blank(config.block_size, C) if config.positions == "learned" else None
        self.bigrams = nn.Parameter(torch.zeros(config.bigram_rows, C)) if config.bigram_rows else None
        self.soliton = SolitonFilter(config) if config.soliton_n_modes else None
        self.shift, self.drop = TokenShift(config), nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, 1 + i) for i in range(config.n_layer))
        self.norm = Norm(config, C)
        self.head = None if config.tie_embeddings else blank(V, C)
        self.fused_loss = kernels.FusedLoss(loss_terms)  # loss_terms(x @ head.T, ...), never holding all the logits
        self.terms: dict[str, Tensor] = {}  # of the latest loss, for the log
        if config.lora_rank:
            self.requires_grad_(False)
            for layer in [module for module in self.modules() if isinstance(module, Linear)]:
                layer.adapter = Adapter(config, layer)
        if init:
            seed = int(torch.randint(2**62, (), device="cpu"))
            self.load_state_dict(dict(self.init_weights(self.blanks(), seed)), strict=False)

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, cache: Cache | None = None, keep: Any = ..., packed: Any = ()
    ) -> Tensor:
        """With targets, their summed loss (see `loss_terms`). Without, logits (B, T, V), or at the index `keep`.

        `packed` says where documents lie in the rows (data.py's `layout`), so that attention stays within each.
        """
        start = cache.position if cache else 0
        positions = torch.arange(start, start + ids.size(1), device=ids.device)
        x = F.embedding(ids, self.embed)
        narrow = x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
        x = x.bfloat16() if narrow else x.float()  # the residual stream, which would overflow fp16
        if self.place is not None:
            x = x + F.embedding(packed[0] if packed else positions, self.place)
        if self.bigrams is not None:  # each token with the one before it, hashed (after modded-nanogpt)
            before = with_history(ids[..., None], 1, cache, "ids")[:, :-1, 0]
            x = x + F.embedding((before * self.config.vocab_size + ids) % len(self.bigrams), self.bigrams)
        if self.soliton:
            x = x + self.soliton(x, cache)
        rope = rotation(self.config, positions) if self.config.positions == "rope" else None
        if cache and rope is not None:
            cache.turn = rotate(x.new_ones(rope.size(-1)).diag(), rope[:, 0]) if ids.size(1) == 1 else None
        x = self.drop(self.shift(x, cache))
        for block in self.blocks:
            vars(block.mixer).update(documents=packed, ids=ids)
            x = block(x, rope, cache)
        if cache:
            cache.position += ids.size(1)
        head = self.embed if self.head is None else self.head
        if targets is not None:
            return self.loss(x, head, targets)
        return soft_cap(kernels.linear(self.norm(x[keep]), head).float(), self.softcap)

    def loss(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        loss_sum, self.terms = self.fused_loss(self.norm(x).flatten(0, 1), head, targets.flatten(), self.softcap)
        return loss_sum if torch.is_grad_enabled() else self.terms["loss"]

    def blanks(self) -> list[str]:
        """The matrices that have no values yet. Every other parameter, and every buffer, keeps its own."""
        matrices = {name: p for name, p in self.named_parameters() if p.ndim == 2 and not p.is_meta}
        return [name for name, p in matrices.items() if p[:1, :1].isnan().any()]

    def init_weights(
        self, names: list[str], seed: int, unit_scale: bool = False, tuned: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Values for these matrices, one whole tensor at a time on the CPU, so that device and sharding change nothing.

        GPT-2 starts everything at 0.02. `unit_scale` keeps activations near 1 instead and starts whatever writes
        to the residual stream (a layer named `out`) or the logits at zero, which with Muon learns several times sooner.
        """
        generator, c = torch.Generator().manual_seed(seed), self.config
        like_gpt = tuned and c.qk_norm and not (c.norm_gain or c.token_shift)  # with shifts, smaller starts did worse
        for name in names:
            values = torch.randn(self.get_parameter(name).shape, generator=generator, device="cpu")
            if not unit_scale or (name in ("embed", "place") and self.head is None):
                values *= 0.02 / math.sqrt(2 * len(self.blocks)) if name.endswith("out.weight") else 0.02
            elif name == "head" or name.endswith("out.weight"):
                values *= 0
            elif name == "embed" and tuned:
                values += 2 if like_gpt else 1  # past an RMS norm, what all tokens share serves each layer as a bias
            elif name not in ("embed", "place"):
                values *= values.size(1) ** -0.5
                if like_gpt and name.endswith((".mixer.qkv.weight", ".mlp.up.weight")):  # steps then turn them further
                    values[: (c.n_head + c.n_kv_head) * c.head_dim if "qkv" in name else None] *= 0.3  # but not v's
            yield name, values

    def reach(self) -> int:
        """How many positions one cache can read. Windows with rotary positions slide on for ever."""
        c = self.config
        return sys.maxsize if 0 < c.window < c.block_size and c.positions == "rope" else c.block_size

    def count_parameters(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self, T: int) -> int:
        """For a forward and a backward pass, counted as in PaLM's appendix B."""
        c = self.config
        multiplied = [self.embed, *(p for name, p in self.blocks.named_parameters() if not name.endswith(".values"))]
        matrices = sum((6 if p.requires_grad else 4) * p.numel() for p in multiplied)
        return matrices + 12 * c.n_layer * c.n_head * c.head_dim * min(T, c.window or T)


compat.keep_old_names(globals())
