"""Gated DeltaNet, and Kimi's delta attention, whose decay has a gate for each channel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jspec.layers.block import AnyBlock, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.mlp import Activation
from jspec.layers.norm import RMSNorm
from jspec.layers.recurrent import Recurrent
from jspec.layers.trail import Trail
from jspec.layers.weight import Placement
from jspec.pallas_kernels import KimiRule, Recurrence, Rule


class GatedDeltaNet(Recurrent):
    """`in_proj_qkv` and `conv1d` go key head by key head. `gate` is the activation of z."""

    def __init__(self, place: Placement, *, embed: int, gate: str = "silu", **sizes: Any) -> None:
        super().__init__(place, Rule(Activation(gate)), **sizes)
        values, axes = self.heads * self.value_dim, ("heads", "embed")
        self.in_proj_qkv = Linear((self.channels, embed), axes, place)
        self.in_proj_z = Linear((values, embed), axes, place)
        self.in_proj_b = Linear((self.heads, embed), axes, place, packable=False)
        self.in_proj_a = Linear((self.heads, embed), axes, place, packable=False)
        self.qkvz, self.ba = Fusion("in_proj_qkv", "in_proj_z"), Fusion("in_proj_b", "in_proj_a")
        self.conv1d = place.weight((self.channels, 1, self.taps), ("heads", None, None))
        self.norm = RMSNorm(self.value_dim, self.eps, place)
        self.out_proj = Linear((embed, values), axes[::-1], place)

    @jax.named_scope("delta_net")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Recurrence
    ) -> LayerOutput:
        qkvz, ba = self.qkvz.whole(self, x), self.ba.whole(self, x)
        gated, cache = block.mix(self._mix, cache, qkvz, ba)
        return LayerOutput(self.out_proj(gated, jnp.float32), cache)

    def _own_weights(self) -> dict[str, Array]:
        gains = self.norm.weight.get_value()[None]
        return {"convolution": self.conv1d.get_value()[:, 0], "gains": gains}


class KimiDeltaAttention(Recurrent):
    """Its gates of decay (`f`) and of output (`g`) each pass through a narrow projection."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        heads: int,
        dim: int,
        floor: float | None,
        **options: Any,
    ) -> None:
        options |= {"key_heads": heads, "heads": heads, "key_dim": dim, "value_dim": dim}
        super().__init__(place, KimiRule(floor=floor), **options)
        size, axes = heads * dim, ("heads", "embed")
        self.q_proj, self.k_proj, self.v_proj = (Linear((size, embed), axes, place) for _ in "qkv")
        self.b_proj = Linear((heads, embed), axes, place)
        self.f_a_proj, self.g_a_proj = (Linear((dim, embed), (None, "embed"), place) for _ in "fg")
        self.f_b_proj, self.g_b_proj = (Linear((size, dim), ("heads", None), place) for _ in "fg")
        self.inputs = Fusion("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            place.exact.weight((size, 1, self.taps), ("heads", None, None)) for _ in "qkv"
        )
        self.o_norm = RMSNorm(dim, self.eps, place)
        self.o_proj = Linear((embed, size), axes[::-1], place)

    @jax.named_scope("delta_attention")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Recurrence
    ) -> LayerOutput:
        *qkv, b, f, g = self.inputs(self, x)
        by_head = jnp.stack([part.reshape(*x.shape[:2], -1, self.key_dim) for part in qkv], 3)
        qkvz = jnp.concatenate([by_head.reshape(*x.shape[:2], -1), self.g_b_proj.partial(g)], -1)
        ba = jnp.concatenate([b, self.f_b_proj.partial(f)], -1)
        gated, cache = block.mix(self._mix, cache, qkvz, ba)
        return LayerOutput(self.o_proj(gated, jnp.float32), cache)

    def _own_weights(self) -> dict[str, Array]:
        parts = self.q_conv1d, self.k_conv1d, self.v_conv1d
        by_head = jnp.stack([p.get_value().reshape(-1, self.key_dim, self.taps) for p in parts], 1)
        gains = self.o_norm.weight.get_value()[None]
        return {"convolution": by_head.reshape(-1, self.taps), "gains": gains}


def is_recurrent(caches: PyTree) -> bool:
    return any(map(_is_recurrence, jax.tree.leaves(caches, _is_recurrence)))


def map_recurrences(change: Callable[[Any], Any], caches: PyTree) -> PyTree:
    """Change what is kept by slot: each `Recurrence` and `Trail`. The others stay as they are."""
    return jax.tree.map(
        lambda part: change(part) if _is_recurrence(part) else part, caches, is_leaf=_is_recurrence
    )


def _is_recurrence(part: PyTree) -> bool:
    return isinstance(part, Recurrence | Trail)
