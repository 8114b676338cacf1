"""Manifold-constrained hyper-connections (mHC): several residual streams in place of one.

A block reads a weighted sum of the streams. Its output is added to each with another weight, while
the streams are mixed with each other. All the weights are computed from the token's own streams,
which lie end to end in one array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.layers.block import AnyBlock, LayerOutput
from jspec.layers.norm import RMSNorm, unit_rms
from jspec.layers.transformer_layer import FeedForward, Mixer, TransformerLayer
from jspec.layers.weight import Placement
from jspec.pallas_kernels import matmul, sinkhorn

Streams = Float[Array, "*batch streams*embed"]


@dataclass(frozen=True, kw_only=True)
class Manifold:
    """The settings that all of a model's connections share."""

    streams: int
    embed: int
    iterations: int
    """Of Sinkhorn's, which bring the sums of the mixing matrix's rows and columns near one."""
    eps: float
    norm_eps: float

    def apart(self, x: Streams) -> Float[Array, "*batch streams embed"]:
        return x.reshape(*x.shape[:-1], self.streams, self.embed)


class Update(NamedTuple):
    """How a block's output joins the streams that it read."""

    streams: Float[Array, "*batch streams embed"]
    shares: Float[Array, "*batch streams"]
    mixing: Float[Array, "*batch source streams"]

    def __call__(self, output: Float[Array, "*batch embed"]) -> Streams:
        mixed = (self.mixing[..., None] * self.streams[..., None, :]).sum(-3)
        mixed += self.shares[..., None] * output[..., None, :]
        return mixed.reshape(*output.shape[:-1], -1)


class _Weighing(nnx.Module):
    """Computes runs of weights from the streams. Each run has a scale of its own."""

    def __init__(self, manifold: Manifold, place: Placement, runs: tuple[int, ...]) -> None:
        self.fn = place.exact.weight((sum(runs), manifold.streams * manifold.embed), (None, None))
        self.base = place.exact.weight((sum(runs),), (None,))
        self.scale = place.exact.weight((len(runs),), (None,))
        self.manifold, self.runs = manifold, runs

    def logits(self, x: Streams) -> Float[Array, "*batch weights"]:
        scales = self.scale.get_value().repeat(np.array(self.runs))
        projected = matmul(unit_rms(x, self.manifold.norm_eps), self.fn.get_value())
        scales, base = (
            jnp.broadcast_to(a, projected.shape) for a in (scales, self.base.get_value())
        )
        return projected * scales + base

    def read(
        self, x: Streams, logits: Float[Array, "*batch streams"]
    ) -> Float[Array, "*batch embed"]:
        weights = jax.nn.sigmoid(logits) + self.manifold.eps
        return (weights[..., None] * self.manifold.apart(x)).sum(-2)


class HyperHead(_Weighing):
    """Makes one stream of them, after the last layer."""

    def __init__(self, manifold: Manifold, place: Placement) -> None:
        super().__init__(manifold, place, (manifold.streams,))

    def __call__(self, x: Streams) -> Float[Array, "*batch embed"]:
        return self.read(x, self.logits(x))


class HyperConnection(_Weighing):
    """Gives a block's input, and what to do with its output."""

    def __init__(self, manifold: Manifold, place: Placement) -> None:
        count = manifold.streams
        super().__init__(manifold, place, (count, count, count * count))
        self.kernels = place.kernels

    @jax.named_scope("hyper_connection")
    def __call__(self, x: Streams) -> tuple[Float[Array, "*batch embed"], Update]:
        count = self.manifold.streams
        reads, writes, mixing = jnp.split(self.logits(x), [count, 2 * count], -1)
        mixing = mixing.reshape(*x.shape[:-1], count, count)
        mixing = sinkhorn(mixing, self.manifold.iterations, self.manifold.eps, self.kernels)
        update = Update(self.manifold.apart(x), 2 * jax.nn.sigmoid(writes), mixing)
        return self.read(x, reads), update


class HyperLayer(TransformerLayer):
    renamed = {"attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_"}
    """For the `renamed` of a model that has it."""

    def __init__(
        self,
        mixer: Mixer,
        mlp: FeedForward,
        norm: Callable[[], RMSNorm],
        manifold: Manifold,
        place: Placement,
    ) -> None:
        super().__init__(mixer, mlp, norm)
        self.attn_hc, self.ffn_hc = (HyperConnection(manifold, place) for _ in range(2))

    def __call__(self, x: Streams, block: AnyBlock, cache: PyTree) -> LayerOutput:
        read, update = self.attn_hc(x)
        mixed = self.self_attn(self.input_layernorm(read), block, cache)
        read, update = self.ffn_hc(update(mixed.x))
        return mixed._replace(x=update(self.mlp(self.post_attention_layernorm(read), block)))
