"""A pass over the vocabulary for TPUs.

A program reads one stretch of the vocabulary, at one position of several rows, and updates their
best tokens and their totals. Neither the noise nor the residual distribution is written to memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from jspec.pallas_kernels.acceptance.scores import Draw, Winners, score
from jspec.pallas_kernels.backend import tpu_call

Ref = Any


class Tiles(NamedTuple):
    block: int
    """Logits in a program, counting rows in eights."""


CANDIDATES = Tiles(2**16), Tiles(2**17), Tiles(2**15)


def sweep(
    logits: Float[Array, "rows width vocab"],
    draft_probs: Float[Array, "rows width-1 vocab"] | None,
    draw: Draw | None,
    tiles: Tiles,
    interpret: bool,
) -> Winners:
    rows, width, vocab = logits.shape
    tile = min(rows, 32)
    stretch = min(tiles.block // max(pl.next_power_of_2(tile), 8), vocab)

    def kernel(inputs: Ref, token_ref: Ref, best_ref: Ref, total_ref: Ref) -> None:
        part = pl.program_id(2)
        tokens = part * stretch + lax.broadcasted_iota(jnp.int32, (tile, stretch), 1)

        @pl.when(part == 0)
        def _() -> None:
            for ref, value in (token_ref, 0), (best_ref, -jnp.inf), (total_ref, 0):
                ref[...] = jnp.full(ref.shape, value, ref.dtype)

        loaded = jax.tree.map(lambda ref: jnp.broadcast_to(ref[...], tokens.shape), inputs)
        scores, terms = score(tokens, *loaded)
        scores = jnp.where(tokens < vocab, scores, -jnp.inf)
        best = scores.max(1, keepdims=True)
        token = jnp.where(scores == best, tokens, vocab - 1).min(1, keepdims=True)
        token_ref[...] = jnp.where(best > best_ref[...], token, token_ref[...])
        best_ref[...] = jnp.maximum(best, best_ref[...])
        total_ref[...] += jnp.where(tokens < vocab, terms, 0).sum(1, keepdims=True)

    def spec(array: Any) -> pl.BlockSpec:
        """An array with fewer positions, or with one number for each, repeats its last."""
        last, is_wide = array.shape[0] - 1, array.shape[2] > 1
        return pl.BlockSpec(
            (None, tile, stretch if is_wide else 1),
            lambda step, band, part: (jnp.minimum(step, last), band, part if is_wide else 0),
        )

    # Positions go first: there are too few of them to fill a tile.
    inputs = jax.tree.map(lambda x: jnp.atleast_3d(x).swapaxes(0, 1), (logits, draft_probs, draw))
    results = [
        jax.ShapeDtypeStruct((width, rows, 1), dtype)
        for dtype in (jnp.int32, jnp.float32, jnp.float32)
    ]
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=0,
        grid=(width, pl.cdiv(rows, tile), pl.cdiv(vocab, stretch)),
        in_specs=[jax.tree.map(spec, inputs)],
        out_specs=jax.tree.map(spec, results),
    )
    call = tpu_call(kernel, grid, results, parallel_axes=2, interpret=interpret, name="acceptance")
    return Winners(*(result[..., 0].T for result in call(inputs)))
