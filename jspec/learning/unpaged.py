"""Attention for training, where rounds at many anchors of one row run at once."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jspec.pallas_kernels import batched_einsum


class RowCache(NamedTuple):
    """One layer's. Each round sees the row before it, and all that the round itself has added."""

    visible: Bool[Array, "rounds length"]
    row: Float[Array, "2 length kv_heads head_dim"] | None = None
    """Keys and values. They come from the first call, which has a round for each position."""
    own: Float[Array, "2 rounds added kv_heads head_dim"] | None = None
    causal: bool = False
    """Whether a slot of a block is kept from seeing later ones."""

    def for_rounds(self, visible: Bool[Array, "rounds length"]) -> Self:
        return self._replace(visible=visible, own=None)

    def write(self, keys: Array, values: Array) -> Self:
        return self._replace(row=jnp.stack([keys[:, 0], values[:, 0]]))

    def attend(
        self, queries: Array, keys: Array, values: Array, scale: float
    ) -> tuple[Float[Array, "rounds width heads head_dim"], Self]:
        row = self.write(keys, values).row if self.row is None else self.row
        assert row is not None
        own = jnp.stack([keys, values])
        own = own if self.own is None else jnp.concatenate([self.own, own], 2)
        grouped = queries.reshape(*keys.shape[:3], -1, keys.shape[3])

        before = batched_einsum("rwhgd,thd->hrwgt", grouped, row[0])
        before = jnp.where(self.visible[None, :, None, None], before, -jnp.inf)
        within = batched_einsum("rwhgd,rthd->hrwgt", grouped, own[0])
        if self.causal:
            within = jnp.where(
                jnp.tri(keys.shape[1], dtype=bool)[None, None, :, None], within, -jnp.inf
            )
        weights = jax.nn.softmax(jnp.concatenate([before, within], -1) * scale).astype(own.dtype)
        before, within = jnp.split(weights, [row.shape[1]], -1)
        mixed = batched_einsum("hrwgt,thd->rwhgd", before, row[1])
        mixed += batched_einsum("hrwgt,rthd->rwhgd", within, own[1])
        return mixed.reshape(queries.shape), self._replace(row=row, own=own)
