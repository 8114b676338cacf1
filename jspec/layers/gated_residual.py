"""Several residual streams, end to end, which blocks read and write through gates.

A block reads the mean of the normalised streams, with a gate on every channel. Its output is added
to each stream with a weight of that stream's own. The streams never mix.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.norm import unit_rms
from jspec.layers.transformer_layer import FeedForward, Mixer, TransformerLayer
from jspec.layers.weight import Placement


@dataclass(frozen=True, kw_only=True)
class Streams:
    """The settings that all of a model's gates share."""

    count: int
    embed: int
    rank: int
    eps: float

    @property
    def size(self) -> int:
        return self.count * self.embed

    def apart(
        self, x: Float[Array, "*batch streams*embed"]
    ) -> Float[Array, "*batch streams embed"]:
        return x.reshape(*x.shape[:-1], self.count, self.embed)

    def spread(
        self, y: Float[Array, "*batch embed"], weights: Float[Array, "*batch streams"]
    ) -> Float[Array, "*batch streams*embed"]:
        return (weights[..., None] * y[..., None, :]).reshape(*y.shape[:-1], self.size)


class StreamNorm(nnx.Module):
    """An RMS norm of each stream by itself, whose gain is `1 + weight`."""

    def __init__(self, streams: Streams, place: Placement) -> None:
        self.weight, self.streams = place.weight((streams.size,), (None,)), streams

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        gain = jnp.broadcast_to(1 + self.weight.get_value().astype(jnp.float32), x.shape)
        return unit_rms(self.streams.apart(x), self.streams.eps).reshape(x.shape) * gain


class GatedRead(nnx.Module):
    """Makes one stream of them."""

    def __init__(self, streams: Streams, place: Placement) -> None:
        shape = streams.rank, streams.size
        self.hc_norm, self.streams = StreamNorm(streams, place), streams
        self.input_mix_weight_down = Linear(shape, (None, None), place, packable=False)
        self.input_mix_weight_up = Linear(shape[::-1], (None, None), place, packable=False)

    def __call__(self, x: Float[Array, "*batch streams*embed"]) -> Float[Array, "*batch embed"]:
        normed = self.hc_norm(x)
        return self._mean(normed, self.input_mix_weight_down(normed, jnp.float32))

    def _mean(self, normed: Array, low: Float[Array, "*batch rank"]) -> Array:
        gates = self.input_mix_weight_up(jax.nn.silu(low / self.streams.count), jnp.float32)
        return self.streams.apart(jax.nn.sigmoid(gates) * normed).mean(-2)


class GatedConnection(GatedRead):
    def __init__(self, streams: Streams, place: Placement) -> None:
        super().__init__(streams, place)
        shape = streams.count, streams.size
        self.block_inject_weight = Linear(shape, (None, None), place, packable=False)
        self.inputs = Fusion("input_mix_weight_down", "block_inject_weight")

    @jax.named_scope("gated_residual")
    def open(
        self, x: Float[Array, "*batch streams*embed"]
    ) -> tuple[Float[Array, "*batch embed"], Float[Array, "*batch streams"]]:
        """A block's input, and the weights for its output."""
        low, writes = self.inputs(self, normed := self.hc_norm(x))
        return self._mean(normed, low), 2 * jax.nn.sigmoid(writes / self.streams.count)


class GatedLayer(TransformerLayer):
    """What `ple` makes of the streams is added to them first. It is a mixer, with its own cache."""

    def __init__(
        self, mixer: Mixer, mlp: FeedForward, ple: Mixer | None, streams: Streams, place: Placement
    ) -> None:
        self.self_attn, self.mlp, self.ple, self.streams = mixer, mlp, ple, streams
        self.attn_hyper_connection = GatedConnection(streams, place)
        self.mlp_hyper_connection = GatedConnection(streams, place)

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return self.self_attn.init_cache(layout), self.ple and self.ple.init_cache(layout)

    def keep_path(self, block: Block, cache: PyTree, path: Int[Array, "rows steps"]) -> PyTree:
        mixed, added = cache
        mixed = self.self_attn.keep_path(block, mixed, path)
        return mixed, self.ple and self.ple.keep_path(block, added, path)

    def __call__(
        self, x: Float[Array, "rows width streams*embed"], block: AnyBlock, cache: Any
    ) -> LayerOutput:
        own, added = cache
        if self.ple is not None:
            y, added, _ = self.ple(x, block, added)
            x += y
        read, weights = self.attn_hyper_connection.open(x)
        y, own, selection = self.self_attn(read, block, own)
        x += self.streams.spread(y, weights)
        read, weights = self.mlp_hyper_connection.open(x)
        x += self.streams.spread(self.mlp(read, block), weights)
        return LayerOutput(x, (own, added), selection)
