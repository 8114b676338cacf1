"""Gated DeltaNet: a recurrence in place of attention, which can go back over rejected drafts.

A recurrent state cannot be cut back as a paged cache can. So it trails the newest position by
`rewind`, and the inputs since are kept. Each block first replays those that lie before its start:

    position     10 11 12 13 14 15 16
    last block       a  b  c  d  e        rewind is 4, so the state stops after a
    this block             C  D  E  F     c was rejected: b is replayed, and then C follows it

That takes one state per sequence, read and written once per block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.linear import Linear
from jspec.layers.mlp import Activation
from jspec.layers.norm import RMSNorm
from jspec.layers.weight import Placement
from jspec.pallas_kernels import DeltaInputs, delta_rule, from_storage, to_storage
from jspec.utils.errors import SetupError


class Recurrence(NamedTuple):
    state: Float[Array, "slots heads key_dim value_dim"]
    settled: Int[Array, " slots"]
    """How many positions `state` has taken in."""
    recent: Shaped[Array, "slots ring key_heads inputs"]
    """The inputs of position `p` are at `p % ring`: those to replay, and the convolution's."""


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
        (rows, width), key_heads = x.shape[:2], cache.recent.shape[2]
        projections = self.in_proj_qkv, self.in_proj_b, self.in_proj_a
        new = jnp.concatenate([p(x).reshape(rows, width, key_heads, -1) for p in projections], -1)
        # The chunk's products would spread a NaN to earlier positions, so it goes around them.
        sound = jnp.isfinite(new).all((2, 3))
        new = jnp.where((sound & block.real)[..., None, None], new, 0)
        outputs, cache = block.mix(self._mix, cache, new)
        gated = self.norm(outputs).reshape(rows, width, -1) * jax.nn.silu(
            self.in_proj_z(x, jnp.float32)
        )
        y = jnp.where(sound[..., None], self.out_proj(gated, jnp.float32), jnp.nan)
        return LayerOutput(y, cache)

    def _mix(
        self, block: Block, cache: Recurrence, new: Float[Array, "rows width key_heads inputs"]
    ) -> tuple[Float[Array, "rows width heads value_dim"], Recurrence]:
        assert block.slots is not None
        width, ring = new.shape[1], cache.recent.shape[1]
        rewind, (first, end) = ring - self.taps + 1, block.extent
        inputs = jnp.concatenate([_earlier(new, block, cache.recent), new], 1, dtype=jnp.float32)

        settled = jnp.where(first > 0, cache.settled[block.slots], 0)
        positions = block.starts[:, None] + jnp.arange(-rewind, width)[None]
        unsettled = self._prepare(inputs, positions >= settled[:, None])
        outputs, state = delta_rule(
            cache.state, unsettled, block.slots, block.starts == 0, block.counts, block.kernels
        )

        # XLA would copy the ring and `settled` unless their writes depend on what read them. The
        # outputs are always finite, but it cannot know that.
        slots = jnp.where(
            (block.counts > 0) & jnp.isfinite(outputs[:, 0, 0, 0]), block.slots, len(state)
        )
        newest = block.real & (block.positions >= end[:, None] - ring)
        places = slots[:, None], jnp.where(newest, block.positions % ring, ring)
        recent = cache.recent.at[places].set(to_storage(new, cache.recent.dtype), mode="drop")
        settled = cache.settled.at[slots].set(jnp.maximum(settled, end - rewind), mode="drop")

        outputs = jnp.where(block.real[..., None, None], outputs[:, :, rewind:].swapaxes(1, 2), 0)
        return outputs, Recurrence(state, settled, recent)

    def _prepare(
        self, inputs: Float[Array, "rows tokens+taps-1 key_heads inputs"], live: Array
    ) -> DeltaInputs:
        """Convolve, and split by head. A token that is not `live` leaves the state as it is."""
        (rows, tokens), channels = live.shape, self.channels // self.key_heads
        kernel = self.conv1d.get_value().reshape(1, 1, -1, channels, self.taps)
        taps = [inputs[:, i : i + tokens, :, :channels] * kernel[..., i] for i in range(self.taps)]
        mixed = self.activation(sum(taps[1:], taps[0]))
        queries, keys, values = jnp.split(mixed, [self.key_dim, 2 * self.key_dim], -1)
        b, a = (
            part.reshape(rows, tokens, -1)
            for part in jnp.split(inputs[:, -tokens:, :, channels:], 2, -1)
        )
        rates = jax.nn.softplus(a + self.dt_bias.get_value()[None, None])
        by_token = DeltaInputs(
            _unit(queries) * self.key_dim**-0.5,
            _unit(keys),
            values.reshape(rows, tokens, -1, self.value_dim),
            jnp.where(live[..., None], -jnp.exp(self.A_log.get_value())[None, None] * rates, 0),
            jnp.where(live[..., None], jax.nn.sigmoid(b), 0),
        )
        return DeltaInputs(*(part.swapaxes(1, 2) for part in by_token))


def _earlier(
    new: Float[Array, "rows width *inputs"],
    block: Block,
    recent: Shaped[Array, "slots ring *inputs"],
) -> Float[Array, "rows ring *inputs"]:
    """The inputs that precede each row: from the rows above it, or else from the ring."""
    assert block.slots is not None
    (rows, width), ring = new.shape[:2], recent.shape[1]
    back = jnp.arange(-ring, 0)[None]
    positions = block.starts[:, None] + back
    above = new.reshape(rows * width, *new.shape[2:])[jnp.arange(rows)[:, None] * width + back]
    stored = from_storage(recent[block.slots[:, None], positions % ring])
    stored = jnp.where((positions >= 0)[..., None, None], stored, 0)
    return jnp.where((positions >= block.extent[0][:, None])[..., None, None], above, stored)


def _unit(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
