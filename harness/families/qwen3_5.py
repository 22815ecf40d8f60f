"""Qwen3.5's two mixers: the gated delta rule (Yang et al., 2024), and attention with a gate on its output.

Shapes: B sequences, T positions, H heads, whose keys have size K and whose values have size V.
"""

import math
from dataclasses import asdict, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import MIXERS, Attention, Context, Linear, ModelConfig, repeat_heads, rotate, with_history

# The positions that the delta rule takes at once. torch.compile unrolls the loop over the chunks, so a long context
# takes longer to compile.
CHUNK = 64


@dataclass
class Options:
    """What these mixers read from `mixer_options`, under the names that config.json has."""

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int = 4
    partial_rotary_factor: float = 0.25  # the share of an attention head that RoPE turns: 1, 1/2, 1/4 and so on

    @classmethod
    def of(cls, config: ModelConfig) -> "Options":
        """Returns a model's options. By default, the delta rule has as many heads as attention, of the same size."""
        defaults = cls(config.n_head, config.n_head, config.head_dim, config.head_dim)
        given = config.mixer_options or {}
        return replace(defaults, **{key: given[key] for key in asdict(defaults) if key in given})

    @property
    def key_channels(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_channels(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def qkv_channels(self) -> int:
        return 2 * self.key_channels + self.value_channels


class GatedDelta(nn.Module):
    """Each head keeps a K x V matrix that maps keys to values. It fades, and each position corrects it a little.

    So training takes time linear in the length, and decoding needs a state of constant size.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        options = Options.of(config)
        H = options.linear_num_value_heads
        self.key_heads = options.linear_num_key_heads
        self.value_heads = H
        self.qkv_sizes = [options.key_channels, options.key_channels, options.value_channels]
        self.eps = config.norm_eps
        channels = options.qkv_channels
        width = options.linear_conv_kernel_dim

        self.up = Linear(config.n_embd, channels + options.value_channels, bias=False)  # q, k, v and the output's gate
        self.taps = nn.Parameter(torch.full((channels, 1, width), 1 / width))  # a causal convolution, oldest first
        self.gates = Linear(config.n_embd, 2 * H, bias=False)  # how strongly to write, and how long a step to fade for
        self.step_bias = nn.Parameter(torch.zeros(H))
        self.log_rate = nn.Parameter(torch.linspace(math.log(0.001), 0, H))  # of each head's fading
        self.gain = nn.Parameter(torch.ones(options.linear_value_head_dim))
        self.out = Linear(options.value_channels, config.n_embd, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, gate = self.up(x).split([sum(self.qkv_sizes), self.qkv_sizes[2]], dim=-1)
        write, step = self.gates(x).float().chunk(2, dim=-1)  # (B, T, H) each

        with torch.autocast(x.device.type, enabled=False):  # a state that lasts for thousands of positions needs fp32
            log_decay = -self.log_rate.float().exp() * F.softplus(step + self.step_bias)
            if context.documents is not None:  # where a chat starts, nothing is left of the state
                log_decay = log_decay.masked_fill(context.documents.positions[..., None] == 0, -math.inf)
            q, k, v = self.split_heads(F.silu(self.convolve(qkv, context)))
            before = None if context.cache is None else context.cache.state.get(self)
            y, state = delta_rule(q, k, v, write.sigmoid().mT, log_decay.mT, before)
            if context.cache is not None:
                context.cache.state[self] = state
            y = F.rms_norm(y.transpose(1, 2), self.gain.shape, self.gain.float(), self.eps)
        return self.out(y.flatten(2).type_as(gate) * F.silu(gate))

    def convolve(self, x: Tensor, context: Context) -> Tensor:
        """Mixes each channel of x, (B, T, channels), with its last few values in the same chat. The result is fp32."""
        T = x.size(1)
        taps = self.taps[:, 0].T.float().contiguous()  # (width, channels)
        reach = len(taps) - 1
        past = with_history(x, reach, context.cache, (self, "convolution"))
        y = x * taps[reach]
        for lag in range(1, 1 + reach):
            earlier = past[:, reach - lag : reach - lag + T] * taps[reach - lag]
            if context.documents is not None:
                earlier = earlier * (context.documents.positions[..., None] >= lag)
            y = y + earlier
        return y

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q and k as (B, H, T, K) and v as (B, H, T, V). Several heads may share their queries and keys."""
        q, k, v = qkv.split(self.qkv_sizes, dim=-1)
        q = unit_length(q.unflatten(-1, (self.key_heads, -1))).transpose(1, 2)
        k = unit_length(k.unflatten(-1, (self.key_heads, -1))).transpose(1, 2)
        v = v.unflatten(-1, (self.value_heads, -1)).transpose(1, 2)
        return repeat_heads(q * q.size(-1) ** -0.5, self.value_heads), repeat_heads(k, self.value_heads), v


def unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, write: Tensor, log_decay: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, (B, H, T, V), and the last state, (B, H, K, V), of this loop over the positions:

        state = exp(log_decay[t]) * state
        correction = write[t] * (v[t] - k[t] @ state)
        state = state + outer(k[t], correction)
        output[t] = q[t] @ state

    Within a chunk, each correction depends on the earlier ones through a triangular matrix, so one inverse gives them
    all. That leaves a loop over the chunks alone. `write` and `log_decay` are (B, H, T).
    """
    B, H, T, K = k.shape
    size = min(CHUNK, T)

    def in_chunks(x: Tensor) -> Tensor:  # (B H, chunks, size, last). The padding writes nothing, and does not fade
        return F.pad(x, (0, 0, 0, -T % size)).contiguous().view(B * H, -1, size, x.size(-1))

    q, k, v, write, log_decay = (in_chunks(x) for x in (q, k, v, write[..., None], log_decay[..., None]))

    # fade[i, j] is what is left at position i of a correction at j <= i: the decays of positions j + 1 to i. Each
    # column is summed by itself, and not as a difference of running sums, so a decay of -inf gives 0 and not NaN.
    later_decays = log_decay.expand(-1, -1, -1, size).tril(-1)  # [i, j] is log_decay[i] if i > j
    fade = later_decays.cumsum(dim=2).exp().tril()
    entry_fade = log_decay.cumsum(dim=2).exp()  # what is left of the state that entered the chunk

    # (1 + overlap) @ corrections = write * (v - entry_fade * k @ state), where overlap lies below the diagonal.
    overlap = write * fade * (k @ k.mT)
    identity = torch.eye(size, device=k.device)
    solver = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True) * write.mT

    # Each of these is a list with a tensor for each chunk.
    from_values = (solver @ v).unbind(1)
    from_state = ((solver * entry_fade.mT) @ k).unbind(1)
    faded_queries = (entry_fade * q).unbind(1)
    scores = (fade * (q @ k.mT)).unbind(1)
    lasting_keys = (k * fade[:, :, -1, :, None]).unbind(1)  # as they are at the chunk's end
    lasting_state = entry_fade[:, :, -1:].unbind(1)

    state = q.new_zeros(B * H, K, v.size(-1)) if state is None else state.flatten(0, 1)
    outputs = []
    for i in range(len(scores)):
        corrections = from_values[i] - from_state[i] @ state
        outputs.append(faded_queries[i] @ state + scores[i] @ corrections)
        state = lasting_state[i] * state + lasting_keys[i].mT @ corrections
    y = torch.cat(outputs, dim=1)[:, :T]
    return y.unflatten(0, (B, H)), state.unflatten(0, (B, H))


class GatedAttention(Attention):
    """Each head has a gate beside its query, and RoPE turns only its first channels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.heads = [2 * config.n_head, config.n_kv_head, config.n_kv_head]
        self.qkv = Linear(config.n_embd, sum(self.heads) * config.head_dim, bias=config.bias or config.qkv_bias)
        self.rope_stride = round(1 / Options.of(config).partial_rotary_factor)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q_and_gate, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        q, gate = q_and_gate.unflatten(2, (-1, 2)).unbind(3)  # (B, T, H, D) each
        q = self.rotate_part(self.q_norm(q), context.rope)
        k = self.rotate_part(self.k_norm(k), context.rope)
        y = self.attend(q, k, v, replace(context, rope=None)).transpose(1, 2)
        return self.out((y * gate.sigmoid()).flatten(2))

    def rotate_part(self, x: Tensor, rope: Tensor | None) -> Tensor:
        if rope is None:
            return x
        rope = rope[..., :: self.rope_stride]  # a quarter of a head has every fourth of the whole head's frequencies
        turned = rope.size(-1)
        return torch.cat([rotate(x[..., :turned], rope), x[..., turned:]], dim=-1)


MIXERS["delta"] = GatedDelta
MIXERS["gated_attention"] = GatedAttention
