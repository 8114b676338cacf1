"""Attention and a feed-forward block, each added to a float32 residual stream."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float

from jspec.layers.attention import Attention
from jspec.layers.block import Block, CacheLayout
from jspec.layers.mlp import MLP
from jspec.layers.norm import RMSNorm
from pallas_kernels import KVPages


class TransformerLayer(nnx.Module):
    def __init__(
        self, attention: Attention, mlp: MLP, norm: Callable[[], RMSNorm], *, pre_norm: bool = True
    ) -> None:
        self.self_attn = attention
        self.mlp = mlp
        self.input_layernorm = norm()
        self.post_attention_layernorm = norm()
        self.pre_norm = pre_norm

    def init_cache(self, layout: CacheLayout) -> KVPages:
        return self.self_attn.init_cache(layout)

    def __call__(
        self, x: Float[Array, "rows width embed"], block: Block, cache: KVPages
    ) -> tuple[Float[Array, "rows width embed"], KVPages]:
        if self.pre_norm:
            attended, cache = self.self_attn(self.input_layernorm(x), block, cache)
            x = x + attended
            return x + self.mlp(self.post_attention_layernorm(x)), cache
        attended, cache = self.self_attn(x, block, cache)
        x = self.input_layernorm(x + attended)
        return self.post_attention_layernorm(x + self.mlp(x)), cache
