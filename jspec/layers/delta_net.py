"""Gated DeltaNet: a recurrence in place of attention, which can go back over rejected drafts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.mlp import Activation
from jspec.layers.norm import RMSNorm
from jspec.layers.weight import Placement
from jspec.pallas_kernels import DeltaWeights, Recurrence, Spans, gated_delta_rule, keep_path
from jspec.utils.errors import SetupError


class GatedDeltaNet(nnx.Module):
    """`in_proj_qkv` and `conv1d` go key head by key head: its query, its key, then its values."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        key_heads: int,
        heads: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        activation: str,
        eps: float,
    ) -> None:
        if heads % key_heads:
            raise SetupError(
                f"{heads} value heads cannot share {key_heads} key heads. Correct config.json."
            )
        place.share(key_heads, "heads", "recurrent key heads")
        channels, axes = 2 * key_heads * key_dim + heads * value_dim, ("heads", "embed")
        self.in_proj_qkv = Linear((channels, embed), axes, place)
        self.in_proj_z = Linear((heads * value_dim, embed), axes, place)
        self.in_proj_b = Linear((heads, embed), axes, place, packable=False)
        self.in_proj_a = Linear((heads, embed), axes, place, packable=False)
        self.qkvz, self.ba = Fusion("in_proj_qkv", "in_proj_z"), Fusion("in_proj_b", "in_proj_a")
        self.conv1d = place.weight((channels, 1, taps), ("heads", None, None))
        self.A_log = place.exact.weight((heads,), ("heads",))
        self.dt_bias = place.exact.weight((heads,), ("heads",))
        self.norm = RMSNorm(value_dim, eps, place)
        self.out_proj = Linear((embed, heads * value_dim), axes[::-1], place)
        self.key_heads, self.heads, self.key_dim, self.value_dim = (
            key_heads,
            heads,
            key_dim,
            value_dim,
        )
        self.channels, self.taps = channels, taps
        self.activation, self.place = Activation(activation), place
        self.widest = 2 * channels // place.split.ways()

    def init_cache(self, layout: CacheLayout) -> Recurrence:
        slots, ring = layout.num_slots, layout.rewind + self.taps - 1
        state = slots, self.heads, self.key_dim, self.value_dim
        recent = slots, ring, self.key_heads, (self.channels + 2 * self.heads) // self.key_heads
        return Recurrence(
            self.place.exact.zeros(state, ("slots", "heads", None, None)),
            jnp.zeros(slots, jnp.int32),
            self.place.zeros(recent, ("slots", None, "heads", None)),
        )

    @jax.named_scope("delta_net")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Recurrence
    ) -> LayerOutput:
        qkvz, ba = self.qkvz.whole(self, x), self.ba.whole(self, x)
        gated, cache = block.mix(self._mix, cache, qkvz, ba)
        return LayerOutput(self.out_proj(gated, jnp.float32), cache)

    def keep_path(
        self, block: Block, cache: Recurrence, path: Int[Array, "rows steps"]
    ) -> Recurrence:
        assert block.slots is not None
        return keep_path(cache, block.slots, block.starts, block.counts, path)

    def _mix(
        self,
        block: Block,
        cache: Recurrence,
        qkvz: Float[Array, "rows width channels+heads*value_dim"],
        ba: Float[Array, "rows width 2*heads"],
    ) -> tuple[Float[Array, "rows width heads*value_dim"], Recurrence]:
        assert block.slots is not None
        weights = DeltaWeights(
            convolution=self.conv1d.get_value()[:, 0],
            log_rates=self.A_log.get_value(),
            rate_biases=self.dt_bias.get_value(),
            gains=self.norm.weight.get_value(),
            eps=self.norm.eps,
            activation=self.activation,
        )
        spans = Spans(block.slots, block.starts, block.counts, *block.extent)
        # The exact GELU needs `erf`, which Pallas cannot lower to Triton.
        kernels = "reference" if self.activation.name == "gelu" else block.kernels
        return gated_delta_rule(
            qkvz, ba, weights, cache, spans, self.place.dtype, kernels, block.branches
        )


def map_recurrences(change: Callable[[Recurrence], Recurrence], caches: PyTree) -> PyTree:
    """The others stay as they are."""

    def is_recurrence(part: PyTree) -> bool:
        return isinstance(part, Recurrence)

    return jax.tree.map(
        lambda part: change(part) if is_recurrence(part) else part, caches, is_leaf=is_recurrence
    )
