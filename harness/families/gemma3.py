"""Gemma 3's mixer and MLP. Each ends in a norm, so a block has one after each of its halves as well as before.

Those norms have gains in the thousands, and what they write would overflow fp16. So they work in the precision of the
residual stream, which is never fp16.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from model import MIXERS, MLPS, Attention, Context, ModelConfig, Norm, SwiGLU


def query_scalar(config: ModelConfig) -> float:
    """Returns the number by whose root attention's scores are divided. In other models it is the size of a head."""
    return (config.mixer_options or {}).get("query_pre_attn_scalar", config.head_dim)


class GemmaAttention(Attention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query_scale = math.sqrt(config.head_dim / query_scalar(config))
        self.post_norm = Norm(config, config.n_embd)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.post_norm(super().forward(x, context).type_as(x))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project(x, context)
        return q * self.query_scale, k, v


class GemmaMLP(SwiGLU):
    """A gated MLP, with GELU in its gate."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.post_norm = Norm(config, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        y = self.out(F.gelu(gate, approximate="tanh") * value)
        return self.post_norm(y.type_as(x))


MIXERS["gemma"] = GemmaAttention
MLPS["gemma"] = GemmaMLP
