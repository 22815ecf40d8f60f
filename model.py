"""The Transformer, in plain torch, so that this file can be copied out alone.

The GPT comes first, down to its starting weights, and that is all that a default run trains. After it come attention's
other forms: for decoding, for packed chats, and within a sliding window. Last come the parts that only --arch=fast and
--arch=phimind (Φ-Mind, which has a recurrent memory) use. An architecture is only a preset of ModelConfig's fields.

Shapes: B sequences, T positions, C width, H heads of size D, V vocabulary.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

IGNORE = -1  # a target that carries no loss


@dataclass
class ModelConfig:
    """The model's shape. Each field is a flag too. A new field's default must leave saved models as they were."""

    vocab_size: int
    block_size: int  # the longest context
    n_layer: Annotated[int, "blocks"] = 4
    n_head: Annotated[int, "attention heads (0: heads of 64 channels, if n_embd allows)"] = 0
    n_embd: Annotated[int, "width"] = 128
    n_kv_head: Annotated[int, "key and value heads (0: n_head)"] = 0
    head_dim: Annotated[int, "the size of a head (0: n_embd / n_head)"] = 0
    n_hidden: Annotated[int, "the MLP's width (0: 4 n_embd for GELU, and about 8/3 for SwiGLU)"] = 0
    mixer: Annotated[str, "what mixes positions: a key of MIXERS in model.py"] = "attention"
    mlp: Annotated[str, "what mixes channels: a key of MLPS"] = "swiglu"
    mixer_options: Annotated[dict[str, Any] | None, "the settings of a mixer from outside model.py"] = None
    layer_pattern: Annotated[list[dict[str, Any]] | None, "a dict of other settings for each layer; it repeats"] = None
    positions: Annotated[Literal["rope", "learned", "none"], "how the model tells positions apart"] = "rope"
    rope_theta: Annotated[float, "the base of rotary positions"] = 10_000.0
    rope_scaling: Annotated[dict[str, float] | None, "stretches them: by a factor, or as in Llama 3"] = None
    norm: Annotated[Literal["rms", "layer", "rms_centred"], "RMSNorm, LayerNorm, or a gain of 1 + w"] = "rms"
    norm_eps: Annotated[float, "added under the norms' square roots"] = 1e-6
    norm_gain: Annotated[bool, "norms learn a gain for each channel"] = True
    qk_norm: Annotated[bool, "normalise each head's queries and keys"] = False
    bias: Annotated[bool, "biases in linear layers and LayerNorm"] = False
    qkv_bias: Annotated[bool, "a bias on queries, keys and values alone, as in Qwen2"] = False
    tie_embeddings: Annotated[bool, "the head shares the embedding's weights"] = False
    scale_embeddings: Annotated[bool, "multiply the embeddings by the root of the width, as Gemma does"] = False
    window: Annotated[int, "each position attends to this many (0: all)"] = 0
    softcap: Annotated[float, "squash logits to within this size (0: off)"] = 0.0
    token_shift: Annotated[int, "mix in this many earlier positions; not exportable"] = 0
    bigram_rows: Annotated[int, "rows that embed pairs of tokens; not exportable"] = 0
    value_embeddings: Annotated[bool, "each layer adds an embedding of the token to its values; not exportable"] = False
    soliton_n_modes: Annotated[int, "modes of Φ-Mind's soliton filter"] = 0
    rg_period: Annotated[int, "layers to each of Φ-Mind's coarse-grainings (0: none)"] = 0
    dropout: Annotated[float, "dropout rate"] = 0.0

    def __post_init__(self) -> None:
        """Works out the sizes that were left at 0."""
        if not self.n_head:
            heads_of_64 = self.n_embd % 64 == 0 and not self.n_kv_head and not self.head_dim
            self.n_head = max(1, self.n_embd // 64) if heads_of_64 else 4
        if not self.n_kv_head:
            self.n_kv_head = self.n_head
        if not self.head_dim:
            self.head_dim = self.n_embd // self.n_head
        if not self.n_hidden:
            # A gated MLP has three matrices, so at 8/3 of the width it costs what GELU's does. Rounded up to 64.
            gated = 64 * math.ceil(8 * self.n_embd / 3 / 64)
            self.n_hidden = 4 * self.n_embd if self.mlp == "gelu" else gated

    def layers(self) -> list[ModelConfig]:
        """Returns each block's config. With the pattern [{"window": 64}, {}], every other one has a window."""
        kinds = [replace(self, **changes) for changes in self.layer_pattern or [{}]]
        return [kinds[i % len(kinds)] for i in range(self.n_layer)]


# What --arch changes of those defaults. Flags then override both.
PRESETS: dict[str, dict[str, object]] = {
    "gpt": {"qk_norm": True, "norm_gain": False},  # a run's default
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


# ---- The GPT ----


def blank(rows: int, columns: int) -> nn.Parameter:
    """Returns a matrix that is to be filled later, by `Transformer.fresh_weights` or from a checkpoint.

    The operating system gives memory only to pages that are written. So until then it takes next to none, and a process
    can shard a model that it could not hold whole.
    """
    weight = torch.empty(rows, columns)
    # `Transformer.blanks` finds it by this NaN. If you fill all of it yourself, the NaN goes and your values are kept.
    weight[0, 0] = math.nan
    return nn.Parameter(weight)


class Linear(nn.Linear):
    """nn.Linear, with a blank weight."""

    def reset_parameters(self) -> None:
        self.weight = blank(self.out_features, self.in_features)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Norm(nn.Module):
    """RMSNorm or LayerNorm, with or without a gain."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.kind = config.norm
        self.eps = config.norm_eps
        start = torch.zeros(size) if config.norm == "rms_centred" else torch.ones(size)
        self.weight = nn.Parameter(start) if config.norm_gain else None
        self.bias = nn.Parameter(torch.zeros(size)) if config.norm == "layer" and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[-1:]
        if self.kind == "layer":
            weight = None if self.weight is None else self.weight.float()
            bias = None if self.bias is None else self.bias.float()
            return F.layer_norm(x.float(), shape, weight, bias, self.eps).type_as(x)
        if self.weight is None:
            return F.rms_norm(x, shape, None, self.eps)
        gain = 1 + self.weight.float() if self.kind == "rms_centred" else self.weight
        return F.rms_norm(x, shape, gain.type_as(x), self.eps)


@dataclass
class Context:
    """What every block is told of a pass, besides its input."""

    ids: Tensor  # (B, T) the tokens
    rope: Tensor | None = None  # (2, T, 1, D) from `rope_table`; None unless positions are rotary
    cache: Cache | None = None  # only when decoding
    documents: Documents | None = None  # only when several chats are packed into a row


class Attention(nn.Module):
    """Causal self-attention. Several query heads may share one head of keys and values (grouped-query attention)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]  # of q, k and v
        self.head_dim = config.head_dim
        self.window = config.window
        self.dropout = config.dropout
        D = config.head_dim
        # Value embeddings are Braden Koszarsky's, for modded-nanogpt, after the value residuals of Zhou et al. (2024).
        self.values = blank(config.vocab_size, config.n_kv_head * D) if config.value_embeddings else None
        self.qkv = Linear(config.n_embd, sum(self.heads) * D, bias=config.bias or config.qkv_bias)
        self.q_norm = Norm(config, D) if config.qk_norm else nn.Identity()
        self.k_norm = Norm(config, D) if config.qk_norm else nn.Identity()
        self.out = Linear(config.n_head * D, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context)  # (B, T, H, D) each
        y = self.attend(q, k, v, context)  # (B, H, T, D): attention's kernels have the heads first
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Returns what each position reads from those up to it. (B, T, H, D) in, and (B, H, T, D) out."""
        q = rotate(q, context.rope).transpose(1, 2)  # (B, H, T, D)
        k = rotate(k, context.rope).transpose(1, 2)
        v = v.transpose(1, 2)
        dropout = self.dropout if self.training else 0.0
        windowed = 0 < self.window < q.size(2)

        if not windowed and context.documents is None and context.cache is None:  # the usual case
            q, k, v = for_fast_kernels(q, k, v)
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True)

        if context.cache is not None:
            return cached_attention(q, k, v, self.window, context.cache, key=self)
        if can_use_flash(q) and not dropout:  # one kernel then does what the next two functions do
            return flash_attention(q, k, v, self.window, context.documents)
        if windowed:
            return windowed_attention(q, k, v, self.window, context.documents, dropout)
        assert context.documents is not None
        return packed_attention(q, k, v, context.documents, dropout)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, (B, T, H, D) each."""
        all_heads = self.qkv(x).unflatten(-1, (-1, self.head_dim))
        q, k, v = all_heads.split(self.heads, dim=2)
        if self.values is not None:
            v = v + F.embedding(context.ids, self.values).view_as(v).type_as(v)
        return self.q_norm(q), self.k_norm(k), v


def rope_table(config: ModelConfig, positions: Tensor) -> Tensor:
    """Returns the cosines and signed sines of rotary position embeddings (RoPE; Su et al., 2021), as (2, T, 1, D)."""
    D = config.head_dim
    exponent = torch.arange(0, D, 2, device=positions.device) / D
    frequency = 1 / config.rope_theta**exponent  # (D / 2,) radians a position
    if config.rope_scaling:
        frequency = stretch_frequencies(frequency, config.rope_scaling)
    angle = positions[:, None, None] * frequency
    cos = angle.cos()
    sin = angle.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def stretch_frequencies(frequency: Tensor, scaling: dict[str, float]) -> Tensor:
    """Slows the waves that turned only a few times in the original context. That is how Llama 3 got a longer one."""
    if list(scaling) == ["factor"]:  # Gemma 3 slows them all
        return frequency / scaling["factor"]
    turns = frequency * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    unchanged = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequency / scaling["factor"], frequency, unchanged)


def rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    """Turns each pair of channels (i, i + D/2) of x, (B, T, H, D), by its position's angle."""
    if rope is None:
        return x
    cos, signed_sin = rope
    partner = x.roll(x.size(-1) // 2, dims=-1)  # each channel's other half
    return torch.addcmul(x * cos, partner, signed_sin).type_as(x)  # x cos + partner signed_sin


class SwiGLU(nn.Module):
    """The gated MLP of Llama and Qwen (Shazeer, 2020)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = Linear(config.n_embd, 2 * config.n_hidden, bias=config.bias)
        self.out = Linear(config.n_hidden, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.out(F.silu(gate) * value)


class GeluMLP(nn.Module):
    """GPT-2's MLP."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = Linear(config.n_embd, config.n_hidden, bias=config.bias)
        self.out = Linear(config.n_hidden, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.gelu(self.up(x), approximate="tanh"))


class Block(nn.Module):
    """A mixer, which moves information between positions, and then an MLP. `number` counts from 1."""

    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__()
        is_coarse = config.rg_period and number % config.rg_period == 0
        self.coarse = CoarseGraining(config) if is_coarse else None  # only in Φ-Mind
        self.mixer_norm = Norm(config, config.n_embd)
        self.mixer_shift = TokenShift(config)  # does nothing unless token_shift is set
        self.mixer = MIXERS[config.mixer](config)  # usually Attention; the tables end this file
        self.mlp_norm = Norm(config, config.n_embd)
        self.mlp_shift = TokenShift(config)
        self.mlp = MLPS[config.mlp](config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.coarse is not None:
            x = x + self.drop(self.coarse(x, context.cache))
        h = self.mixer_shift(self.mixer_norm(x), context.cache)
        x = x + self.drop(self.mixer(h, context))
        h = self.mlp_shift(self.mlp_norm(x), context.cache)
        return x + self.drop(self.mlp(h))


def soft_cap(logits: Tensor, softcap: float) -> Tensor:
    """Squashes logits smoothly to within ±softcap, as Gemma 2 does. 0 leaves them as they are."""
    if not softcap:
        return logits
    return softcap * torch.tanh(logits / softcap)


def loss_terms(logits: Tensor, targets: Tensor, softcap: float) -> dict[str, Tensor]:
    """Returns the terms of the loss by name, for (N, V) logits. Each is a sum over the targets, and not a mean.

    Training minimises their total, and logs any term that you add. Evaluations score "loss" alone.
    """
    logits = soft_cap(logits, softcap)
    return {
        "loss": F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum"),
    }


def head_loss(x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> dict[str, Tensor]:
    """Returns the loss's terms for x (N, C), the head (V, C) and targets (N,)."""
    logits = F.linear(x, head).float()
    return loss_terms(logits, targets, softcap)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, init: bool = True) -> None:
        """With `init=False` the large matrices are left blank, for the caller to fill, as train.py does."""
        super().__init__()
        self.config = config
        V = config.vocab_size
        C = config.n_embd
        self.embed = blank(V, C)
        self.place = blank(config.block_size, C) if config.positions == "learned" else None  # GPT-2's wpe
        self.bigrams = nn.Parameter(torch.zeros(config.bigram_rows, C)) if config.bigram_rows else None
        self.soliton = SolitonFilter(config) if config.soliton_n_modes else None  # only in Φ-Mind
        self.shift = TokenShift(config)
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(layer, 1 + i) for i, layer in enumerate(config.layers()))
        self.layer_kinds = config.layers()[: len(config.layer_pattern or [{}])]  # one round of the pattern
        self.norm = Norm(config, C)
        self.head = None if config.tie_embeddings else blank(V, C)
        self.head_loss = head_loss  # train.py swaps in an equivalent that never holds all the logits
        if init:
            seed = int(torch.randint(2**62, (), device="cpu"))
            weights = self.fresh_weights(self.blanks(), small_init, seed)
            self.load_state_dict(dict(weights), strict=False)

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        documents: Documents | None = None,
        cache: Cache | None = None,
        keep: Tensor | tuple[slice, int] | None = None,
    ) -> Tensor | dict[str, Tensor]:
        """With targets, returns the loss's terms. Without, returns the logits (B, T, V), or only `logits[keep]`."""
        T = ids.size(1)
        start = 0 if cache is None else cache.position
        positions = torch.arange(start, start + T, device=ids.device)
        context = Context(ids, None, cache, documents)
        ropes = [rope_table(layer, positions) if layer.positions == "rope" else None for layer in self.layer_kinds]

        x = self.embed_tokens(positions, context)  # (B, T, C)
        for i, block in enumerate(self.blocks):
            x = block(x, replace(context, rope=ropes[i % len(ropes)]))
        if cache is not None:
            cache.position += T

        head = self.embed if self.head is None else self.head
        softcap = self.config.softcap
        if targets is not None:
            return self.head_loss(self.norm(x).flatten(0, 1), head, targets.flatten(), softcap)
        if keep is not None:
            x = x[keep]
        logits = F.linear(self.norm(x), head).float()
        return soft_cap(logits, softcap)

    def embed_tokens(self, positions: Tensor, context: Context) -> Tensor:
        """Returns the first block's input, (B, T, C)."""
        ids = context.ids
        x = F.embedding(ids, self.embed)
        x = x.to(residual_dtype(x))
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.n_embd)
        if self.place is not None:
            if context.documents is not None:  # each packed chat counts from 0
                positions = context.documents.positions
            x = x + F.embedding(positions, self.place)
        if self.bigrams is not None:  # each token with the one before it, hashed to a row (after modded-nanogpt)
            previous = with_history(ids[..., None], 1, context.cache, "ids")[:, :-1, 0]
            pair = previous * self.config.vocab_size + ids
            x = x + F.embedding(pair % len(self.bigrams), self.bigrams)
        if self.soliton is not None:
            x = x + self.soliton(x, context.cache)
        return self.drop(self.shift(x, context.cache))

    def blanks(self) -> list[str]:
        """Returns the names of the matrices that are still blank."""
        names = []
        for name, p in self.named_parameters():
            if p.ndim == 2 and not p.is_meta and p[:1, :1].isnan().any():
                names.append(name)
        return names

    def fresh_weights(self, names: list[str], init: WeightInit, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yields starting values for these matrices: whole and on the CPU, so device and sharding change nothing."""
        generator = torch.Generator().manual_seed(seed)
        for name in names:
            shape = self.get_parameter(name).shape
            noise = torch.randn(shape, generator=generator, device="cpu")
            yield name, init(name, noise, self.config)

    def count_parameters(self) -> int:
        return sum(p.numel() for p in self.parameters())


def residual_dtype(x: Tensor) -> torch.dtype:
    """Returns the precision that the residual stream starts in: bf16 where a GPU multiplies in that, else fp32.

    In fp16 it would overflow. Adding anything in fp32, such as learned positions, widens it from there on.
    """
    if x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        return torch.bfloat16
    return torch.float32


# ---- Starting weights ----
# Each function is given a blank matrix's name and standard normal noise of its shape, which it may change in place.
# A layer named `out` is one that writes to the residual stream.

WeightInit = Callable[[str, Tensor, ModelConfig], Tensor]


def small_init(name: str, noise: Tensor, config: ModelConfig) -> Tensor:
    """GPT-2's start, and the default with AdamW. The residual sums two outputs a block, so those start smaller."""
    if name.endswith("out.weight"):
        return noise.mul_(0.02 / math.sqrt(2 * config.n_layer))
    return noise.mul_(0.02)


def unit_init(name: str, noise: Tensor, config: ModelConfig) -> Tensor:
    """Keeps activations near 1, and starts each block and the head silent. With Muon it learns several times sooner."""
    if name in ("embed", "place"):
        if config.tie_embeddings:  # it is the head too, and the first logits must be small
            return small_init(name, noise, config)
        return noise
    if name == "head" or name.endswith("out.weight"):
        return noise.zero_()
    fan_in = noise.size(1)
    return noise.mul_(fan_in**-0.5)


def tuned_init(name: str, noise: Tensor, config: ModelConfig) -> Tensor:
    """`unit_init` with two changes that were measured to help small models. It is the default with Muon."""
    weight = unit_init(name, noise, config)
    like_default = config.qk_norm and not config.norm_gain and not config.token_shift  # others did better with less

    # 1. The embedding is off centre. Past an RMS norm, what all tokens share serves each layer as a bias.
    if name == "embed" and not config.tie_embeddings:
        weight += 2 if like_default else 1

    # 2. Queries, keys and the MLP's input start smaller, so that each of Muon's steps turns them further.
    if like_default and name.endswith(".mixer.qkv.weight"):
        qk_rows = (config.n_head + config.n_kv_head) * config.head_dim
        weight[:qk_rows] *= 0.3
    if like_default and name.endswith(".mlp.up.weight"):
        weight *= 0.3
    return weight


# ---- Decoding ----


class Cache:
    """What decoding remembers between passes: how many positions were read, and each module's tensors."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # the most positions that will be read
        self.position = 0
        self.state: dict[Hashable, Tensor] = {}

    def extend(self, key: Hashable, x: Tensor) -> Tensor:
        """Appends x, (B, H, T, D), to what is kept under `key`, and returns every position so far."""
        B, H, T, D = x.shape
        if key not in self.state:
            self.state[key] = x.new_empty(B, H, self.capacity, D)
        end = self.position + T
        self.state[key][:, :, self.position : end] = x
        return self.state[key][:, :, :end]


def with_history(x: Tensor, n: int, cache: Cache | None, key: Hashable) -> Tensor:
    """Puts the n earlier positions, or zeros at the start, in front of x: (..., T, C) in, (..., n + T, C) out."""
    if cache is not None and key in cache.state:
        x = torch.cat([cache.state[key], x], dim=-2)
    else:
        x = F.pad(x, (0, 0, n, 0))
    if cache is not None:
        cache.state[key] = x[..., x.size(-2) - n :, :].clone()
    return x


def cached_attention(q: Tensor, k: Tensor, v: Tensor, window: int, cache: Cache, key: Hashable) -> Tensor:
    """Attends from new positions to themselves and to the cached ones. All are (B, H, T, D), here and below."""
    start = cache.position
    if 0 < window < cache.capacity:  # only the last `window` positions need to be kept
        k = with_history(k, window, cache, (key, "k"))
        v = with_history(v, window, cache, (key, "v"))
        return blockwise_attention(q, k, v, start, documents=None, dropout=0.0)

    k = cache.extend((key, "k"), k)
    v = cache.extend((key, "v"), v)
    T = q.size(2)
    if start > 0 and T > 1:
        mask = q.new_ones(T, start + T, dtype=torch.bool).tril(start)
        return masked_attention(q, k, v, mask, dropout=0.0)
    if T > 1:
        q, k, v = for_fast_kernels(q, k, v)
    with sdpa_kernel(WITHOUT_CUDNN):  # the prompt is causal, and a single new position sees everything
        return F.scaled_dot_product_attention(*for_mps(q, k, v), is_causal=start == 0, enable_gqa=True)


# ---- Packed chats, and the sliding window of --arch=jirack ----


@dataclass
class Documents:
    """Where the chats lie in a batch's rows, so that none attends to another."""

    positions: Tensor  # (B, T) each token's position within its own chat
    bounds: Tensor  # int32: where each chat starts in the rows laid end to end, and then where they end
    longest: int  # the tokens in the longest chat


def packed_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, dropout: float) -> Tensor:
    """Causal attention that stays within each document."""
    t = torch.arange(q.size(2), device=q.device)
    distance = t[:, None] - t  # (T, T) from a query back to a key
    same_document = distance <= documents.positions[:, None, :, None]  # (B, 1, T, T)
    return masked_attention(q, k, v, same_document.tril(), dropout)


def windowed_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, documents: Documents | None, dropout: float
) -> Tensor:
    """Causal attention in which each position sees itself and the `window` - 1 before it."""
    k = F.pad(k, (0, 0, window, 0))
    v = F.pad(v, (0, 0, window, 0))
    return blockwise_attention(q, k, v, start=0, documents=documents, dropout=dropout)


def blockwise_attention(
    q: Tensor, k: Tensor, v: Tensor, start: int, documents: Documents | None, dropout: float
) -> Tensor:
    """Attention over a window of W in O(T W) time. q begins at position `start`, and k and v begin W earlier.

    The queries are cut into blocks, and each block meets only its own keys and the W before them. With W = 2, queries
    0 and 1 meet keys -2 to 1, queries 2 and 3 meet keys 0 to 3, and so on. A mask then leaves each query its own W.
    """
    B, H, T, D = q.shape
    W = k.size(2) - T  # the earlier positions that k and v have
    size = min(W, T)  # queries in a block
    blocks = math.ceil(T / size)
    padding = blocks * size - T

    def key_blocks(x: Tensor) -> Tensor:
        x = F.pad(repeat_heads(x, H), (0, 0, 0, padding)).flatten(0, 1)
        return x.unfold(1, W + size, size).transpose(2, 3)  # (B H, blocks, W + size, D), overlapping

    q = F.pad(q, (0, 0, 0, padding)).reshape(B * H, blocks, size, D)
    t = start + torch.arange(blocks * size, device=q.device).view(1, blocks, size, 1)  # each query's position
    s = t[:, :, :1] + torch.arange(-W, size, device=q.device)  # each key's position, (1, blocks, 1, W + size)
    mask = (s >= 0) & (s <= t) & (s > t - W)
    if documents is not None:
        reach = F.pad(documents.positions, (0, padding)).repeat_interleave(H, dim=0)  # how far back its chat goes
        mask = mask & (t - s <= reach.view(B * H, blocks, size, 1))
    # To the kernel, each head is now a sequence of the batch, and each block is a head.
    y = masked_attention(q, key_blocks(k), key_blocks(v), mask, dropout)
    return y.reshape(B, H, blocks * size, D)[:, :, :T]


# ---- What attention's kernels need ----

# cuDNN's kernel plans anew for every shape, which in decoding is every token. With a mask it is said to give NaN.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BUILT_WITH_FLASH = torch.backends.cuda.is_flash_attention_available()
VARLEN_HAS_GQA_FLAG = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 groups heads unasked


def can_use_flash(q: Tensor) -> bool:
    """Returns whether FlashAttention takes these queries. A GPU that computes in bf16 is new enough for it."""
    return q.is_cuda and BUILT_WITH_FLASH and q.dtype == torch.bfloat16 and q.size(-1) in range(8, 257, 8)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int, documents: Documents | None) -> Tensor:
    """Causal attention within a window (0: none) and within documents, by FlashAttention's variable-length kernel."""
    B, _, T, _ = q.shape
    if documents is None:
        bounds = torch.arange(0, B * T + 1, T, dtype=torch.int32, device=q.device)  # each row is one document
        longest = T
    else:
        bounds = documents.bounds
        longest = documents.longest
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))  # (B T, H, D)
    options = {"enable_gqa": True} if VARLEN_HAS_GQA_FLAG else {}
    back = window - 1 if window else -1  # -1 means no limit
    y = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(back, 0), **options)  # type: ignore[arg-type]
    assert isinstance(y, Tensor)
    return y.unflatten(0, (B, T)).transpose(1, 2)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float) -> Tensor:
    """Attention in which a query sees the keys where `mask` is true."""
    if not q.is_cpu:  # no fast GPU kernel takes both a mask and grouped heads
        k = repeat_heads(k, q.size(1))
        v = repeat_heads(v, q.size(1))
    with sdpa_kernel(WITHOUT_CUDNN):
        return F.scaled_dot_product_attention(*for_mps(q, k, v), mask, dropout, enable_gqa=True)


def for_fast_kernels(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the same attention problem, in a form for which this device has a kernel that is linear in memory."""
    if not q.is_cpu and not can_use_flash(q):  # only the CPU's kernel and FlashAttention can group heads
        k = repeat_heads(k, q.size(1))
        v = repeat_heads(v, q.size(1))
    return for_mps(q, k, v)


def for_mps(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies the inputs on Apple's GPUs, where some releases of torch misread odd strides (pytorch issue 181133)."""
    if q.is_mps:
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return q, k, v


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Gives each of `heads` query heads its own copy of the keys or values, (B, fewer heads, T, D), that it shares."""
    if x.size(1) == heads:
        return x
    return x.repeat_interleave(heads // x.size(1), dim=1)


# ---- Token shift, for --arch=fast ----


class TokenShift(nn.Module):
    """Adds to each channel a learned multiple of each of its last few values (after Bo Peng's RWKV)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.shares = None
        if config.token_shift:
            lag = torch.arange(config.token_shift, 0, -1)[:, None]  # the oldest first
            channel = torch.arange(config.n_embd)
            self.shares = nn.Parameter(torch.cos(lag * channel) / lag)  # channels that differ show bigrams at once

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        if self.shares is None:
            return x
        T = x.size(1)
        past = with_history(x, len(self.shares), cache, self)
        for i, share in enumerate(self.shares):
            x = torch.addcmul(x, share, past[:, i : i + T])
        return x


# ---- Φ-Mind ----


class HolographicAttention(Attention):
    """Φ-Mind's mixer: local attention, plus a fading memory of constant size for what lies beyond the window.

    A head's vector is read as D/2 complex numbers, as in Plate's holographic reduced representations, where a product
    binds two vectors. Each value is bound to the *previous* query, so meeting a token again recalls what followed it.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shortest = (config.window or config.block_size) / 2
        log_spans = torch.linspace(math.log(shortest), math.log(config.block_size), config.n_head)
        self.gates = Linear(config.n_embd, 2 * config.n_head, bias=False)  # to write, and to read
        self.log_span = nn.Parameter(log_spans)  # for each head, the positions over which a write fades
        self.read_gain = nn.Parameter(torch.full((config.n_head, config.head_dim), 0.1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context)  # (B, T, H, D) each
        values = v.repeat_interleave(q.size(2) // v.size(2), dim=2)
        gates = self.gates(x).float().sigmoid()
        write, read = gates[..., None].chunk(2, dim=2)  # (B, T, H, 1) each
        with torch.autocast(x.device.type, enabled=False):  # sums over thousands of positions need fp32
            queries = q.float().transpose(1, 2)
            written = (write * values).transpose(1, 2)
            recalled = self.recall(queries, written, context.cache).transpose(1, 2)
        recalled = read * self.read_gain * F.rms_norm(recalled, recalled.shape[-1:], eps=1e-6)
        attended = self.attend(q, k, v, context).transpose(1, 2)
        return self.out((attended + recalled).flatten(2))

    def recall(self, q: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        """Writes v to the memory, and returns what each query reads from it. (B, H, T, D) in and out."""
        phases = unit_phases(q)
        previous = with_history(phases, 1, cache, (self, "q"))[:, :, :-1]
        bound = complex_product(previous, v)
        rate = (-self.log_span.float()).exp()
        before = None if cache is None else cache.state.get(self)
        memory = fading_sum(bound, rate, before)
        if cache is not None:
            cache.state[self] = memory[:, :, -1:].clone()
        return conjugate_product(phases, memory)  # which undoes the binding


# The compiler has no complex numbers, so a vector holds D/2 real parts and then their imaginary parts.


def unit_phases(x: Tensor) -> Tensor:
    """Scales each complex number to a length of nearly 1."""
    x = x.unflatten(-1, (2, -1))
    squared_length = x.square().sum(dim=-2, keepdim=True)
    return (x * (squared_length + 0.01).rsqrt()).flatten(-2)


def complex_product(x: Tensor, y: Tensor) -> Tensor:
    """Returns (a + ib)(c + id)."""
    a, b = x.chunk(2, dim=-1)
    c, d = y.chunk(2, dim=-1)
    return torch.cat([a * c - b * d, a * d + b * c], dim=-1)


def conjugate_product(x: Tensor, y: Tensor) -> Tensor:
    """Returns (a - ib)(c + id)."""
    a, b = x.chunk(2, dim=-1)
    c, d = y.chunk(2, dim=-1)
    return torch.cat([a * c + b * d, a * d - b * c], dim=-1)


def fading_sum(writes: Tensor, rate: Tensor, before: Tensor | None) -> Tensor:
    """Returns S[t] = exp(-rate) S[t-1] + writes[t] for all t at once. writes is (B, H, T, D), and `before` is S[-1].

    One matrix product sums within chunks of 64 positions, and a second carries the sums from chunk to chunk.
    """
    T = writes.size(2)
    size = min(64, T)
    chunks = math.ceil(T / size)

    def fades(count: int, stride: int) -> Tensor:  # (H, count, count): what is left at i of a write at j
        i = torch.arange(count, device=rate.device) * stride
        age = (i[:, None] - i).clamp(min=0)
        return (-rate[:, None, None] * age).exp().tril()

    fade = fades(size + 1, 1)[:, None]  # index 0 stands for the position before a chunk
    chunked = F.pad(writes, (0, 0, 0, chunks * size - T)).unflatten(2, (chunks, size))
    within = fade[..., 1:, 1:] @ chunked  # (B, H, chunks, size, D)
    if before is None:
        before = torch.zeros_like(writes[:, :, :1])
    chunk_ends = torch.cat([before, within[:, :, :-1, -1]], dim=2)
    entering = fades(chunks, size) @ chunk_ends  # (B, H, chunks, D): S just before each chunk
    sums = torch.addcmul(within, fade[..., 1:, :1], entering[:, :, :, None])
    return sums.flatten(2, 3)[:, :, :T]


class SolitonFilter(nn.Module):
    """Φ-Mind's sense of position: each mode looks back through a sech² pulse of learned lag and width."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        modes = config.soliton_n_modes
        self.window = config.window or config.block_size
        self.down = Linear(config.n_embd, modes, bias=False)
        self.out = Linear(modes, config.n_embd, bias=False)
        log_lag = torch.linspace(0, math.log(self.window / 2), modes)
        self.log_lag = nn.Parameter(log_lag)
        self.log_width = nn.Parameter(log_lag - math.log(2))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        # No norm: it would make the filter drown embeddings of size 0.02, and the memory could not tell keys apart.
        z = with_history(self.down(x), self.window - 1, cache, self)
        lags = torch.arange(self.window - 1, -1, -1, device=x.device)
        centre = self.log_lag.float().exp()[:, None]
        width = self.log_width.float().exp()[:, None]
        y = 2 * (lags - centre) / width
        pulses = (F.logsigmoid(y) + F.logsigmoid(-y)).softmax(dim=1)  # (modes, window): sech², summing to 1
        filtered = F.conv1d(z.mT, pulses[:, None], groups=len(pulses))
        return self.out(filtered.mT)


class CoarseGraining(nn.Module):
    """Φ-Mind's renormalisation-group mixing: the means of the last 2, 4, 8 and 16 positions, weighed by channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = Norm(config, config.n_embd)
        self.shares = nn.Parameter(torch.full((4, config.n_embd), 0.25))
        self.out = Linear(config.n_embd, config.n_embd, bias=False)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        T = x.size(1)
        means = with_history(self.norm(x), 15, cache, self)
        mixed = torch.zeros_like(x)
        for level, share in enumerate(self.shares):
            span = 2**level  # two means of this many positions make one of twice as many
            means = (means[:, span:] + means[:, :-span]) / 2
            mixed = torch.addcmul(mixed, share, means[:, -T:])
        return self.out(mixed)


class Phi4MLP(SwiGLU):
    """Φ-Mind's MLP. Its gate is the flow of the double well dφ/ds = φ - φ³, run for a learned time s a channel."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.flow_time = nn.Parameter(torch.zeros(config.n_hidden))

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        y = gate * self.flow_time.float().exp()
        phi = y * (1 + y * y).rsqrt()
        return self.out(value * gate * (1 + phi) / 2)


# ---- The parts that settings name. Add your own here ----

MIXERS: dict[str, type[nn.Module]] = {"attention": Attention, "holographic": HolographicAttention}
MLPS: dict[str, type[nn.Module]] = {"swiglu": SwiGLU, "gelu": GeluMLP, "phi4": Phi4MLP}
WEIGHT_INITS: dict[str, WeightInit] = {"small": small_init, "unit": unit_init, "tuned": tuned_init}
