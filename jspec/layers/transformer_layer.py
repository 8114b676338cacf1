"""A mixer of positions and a feed-forward block, each added to a float32 residual stream."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.lora import with_adapters
from jspec.layers.norm import RMSNorm, for_kernels
from jspec.pallas_kernels import add_and_norm

Stream = Float[Array, "rows width embed"]
FeedForward = Callable[[Array, AnyBlock], Array]


class Mixer(Protocol):
    """Attention, or what stands in for it. A block replaces whatever was cached from its start."""

    def init_cache(self, layout: CacheLayout) -> PyTree: ...

    def __call__(self, x: Stream, block: AnyBlock, cache: Any) -> LayerOutput: ...

    def keep_path(self, block: Block, cache: Any, path: Int[Array, "rows steps"]) -> PyTree:
        """After a tree: the cache as if the block had been the first `counts` columns of `path`."""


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

    def keep_path(self, block: Block, cache: PyTree, path: Int[Array, "rows steps"]) -> PyTree:
        return self.self_attn.keep_path(block, cache, path)

    def __call__(self, x: Stream, block: AnyBlock, cache: PyTree) -> LayerOutput:
        if self.pre_norm:
            x, output = self.deferring(x, None, block, cache)
            return output._replace(x=x + output.x)
        mixed = self.self_attn(x, block, cache)
        x = self.input_layernorm(x + mixed.x)
        return mixed._replace(x=self.post_attention_layernorm(x + self.mlp(x, block)))

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        """Takes the stream as two terms, and leaves it so: the next norm's kernel adds them."""
        x, normed = add_and_norm(x, update, for_kernels(self.input_layernorm), block.kernels)
        mixed = self.self_attn(normed, block, cache)
        x, normed = add_and_norm(
            x, mixed.x, for_kernels(self.post_attention_layernorm), block.kernels
        )
        return x, mixed._replace(x=self.mlp(normed, block))


@jax.jit
def run_deferring(
    layer: Any, x: Stream, update: Stream, block: AnyBlock, cache: PyTree
) -> tuple[Stream, LayerOutput]:
    """`deferring`, for a layer of any kind. Jitted so that equal layers are traced once."""
    layer = with_adapters(layer, block)
    if type(layer).__call__ is TransformerLayer.__call__ and layer.pre_norm:
        return layer.deferring(x, update, block, cache)
    output = layer(x + update, block, cache)
    return output.x, output._replace(x=jnp.zeros_like(output.x))
