"""What makes compressed entries, and what picks those that are worth reading."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm
from jspec.layers.rope import TrailingRope
from jspec.layers.weight import Placement
from jspec.pallas_kernels.attention.compression import Closing


class Compressor(nnx.Module):
    """Averages each group of `rate` tokens, with a softmax over them for every dimension.

    If groups `overlap`, a token makes two offers: to the next group, and to its own. The attention
    that holds this applies `wkv` and `wgate`, and keeps their results until a group is complete.
    """

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        dim: int,
        rate: int,
        overlap: bool,
        rope: TrailingRope,
        eps: float,
    ) -> None:
        offers = dim * (1 + overlap)
        self.wkv, self.wgate = (
            Linear((offers, embed), (None, "embed"), place, packable=False) for _ in range(2)
        )
        self.ape = place.exact.weight((rate, offers), (None, None))
        self.norm = RMSNorm(dim, eps, place)
        self.dim, self.rate, self.overlap, self.rope = dim, rate, overlap, rope
        self.span, self.inputs = rate * (1 + overlap), 2 * offers

    def __call__(
        self, inputs: Float[Array, "rows groups span inputs"], groups: Closing
    ) -> Float[Array, "rows groups dim"]:
        values, gates = jnp.split(inputs, 2, -1)
        gates += jnp.tile(self.ape.get_value(), (1, 1, 1 + self.overlap, 1))
        if self.overlap:
            exists = (groups.members >= 0)[..., None]
            values = jnp.where(exists, self._offered(values), 0)
            gates = jnp.where(exists, self._offered(gates), -jnp.inf)
        pooled = self.norm((values * jax.nn.softmax(gates, 2)).sum(2))
        return self.rope(pooled[:, :, None], groups.ends + 1 - self.rate)[:, :, 0]

    def _offered(
        self, both: Float[Array, "rows groups span 2*dim"]
    ) -> Float[Array, "rows groups span dim"]:
        before, own = jnp.split(both, 2, 2)
        return jnp.concatenate([before[..., : self.dim], own[..., self.dim :]], 2)


class EntryIndexer(nnx.Module):
    """Scores entries by small keys of its own. The attention that holds it applies `wq_b`."""

    def __init__(
        self,
        place: Placement,
        compressor: Compressor,
        *,
        embed: int,
        query_rank: int,
        heads: int,
        limit: int,
    ) -> None:
        self.compressor, self.limit = compressor, limit
        self.wq_b = Linear((heads * compressor.dim, query_rank), (None, None), place)
        self.weights_proj = Linear((heads, embed), (None, "embed"), place, packable=False)
