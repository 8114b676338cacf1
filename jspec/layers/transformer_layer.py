"""A mixer of positions and a feed-forward block, each added to a float32 residual stream."""

from collections.abc import Callable
from typing import Any, Protocol

from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.layers.block import AnyBlock, CacheLayout, LayerOutput
from jspec.layers.norm import RMSNorm

FeedForward = Callable[[Array, AnyBlock], Array]


class Mixer(Protocol):
    """Attention, or what stands in for it. A block replaces whatever was cached from its start."""

    def init_cache(self, layout: CacheLayout) -> PyTree: ...

    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Any
    ) -> LayerOutput: ...


class TransformerLayer(nnx.Module):
    def __init__(
        self, mixer: Mixer, mlp: FeedForward, norm: Callable[[], RMSNorm], *, pre_norm: bool = True
    ) -> None:
        self.self_attn = mixer
        self.mlp = mlp
        self.input_layernorm = norm()
        self.post_attention_layernorm = norm()
        self.pre_norm = pre_norm

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return self.self_attn.init_cache(layout)

    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: PyTree
    ) -> LayerOutput:
        if self.pre_norm:
            mixed = self.self_attn(self.input_layernorm(x), block, cache)
            x = x + mixed.x
            return mixed._replace(x=x + self.mlp(self.post_attention_layernorm(x), block))
        mixed = self.self_attn(x, block, cache)
        x = self.input_layernorm(x + mixed.x)
        return mixed._replace(x=self.post_attention_layernorm(x + self.mlp(x, block)))
