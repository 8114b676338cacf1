"""Acceptance's pass over the vocabulary for TPUs.

A program reads one stretch of the vocabulary, at one position of several rows, and updates their
best tokens and their masses. The residual distribution is never written to memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.acceptance.reference import Residual, subtract
from jspec.pallas_kernels.backend import tpu_call

Ref = Any
_BLOCK = 2**17  # Logits in a program, counting rows in eights.


def choose(
    logits: Float[Array, "rows width vocab"],
    noise: Float[Array, "rows width vocab"] | None,
    residual: Residual | None,
    *,
    interpret: bool,
) -> tuple[Int[Array, "rows width"], Float[Array, "rows width"]]:
    rows, width, vocab = logits.shape
    tile = min(rows, 32)
    stretch = min(_BLOCK // max(pl.next_power_of_2(tile), 8), vocab)

    def kernel(wide: Ref, narrow: Ref, best_ref: Ref, token_ref: Ref, mass_ref: Ref) -> None:
        logits_ref, noise_ref, draft_probs_ref = wide
        step, part = pl.program_id(0), pl.program_id(2)
        tokens = part * stretch + lax.broadcasted_iota(jnp.int32, (tile, stretch), 1)

        @pl.when(part == 0)
        def _() -> None:
            for ref, value in (best_ref, -jnp.inf), (token_ref, 0), (mass_ref, 0):
                ref[...] = jnp.full(ref.shape, value, ref.dtype)

        scores = logits_ref[...]
        if draft_probs_ref is not None:
            lse, weight, length = (ref[...] for ref in narrow)
            drafted = step < jnp.broadcast_to(length, scores.shape)
            scores, spare = subtract(scores, draft_probs_ref[...], lse, weight, drafted)
            mass_ref[...] += jnp.where(tokens < vocab, spare, 0).sum(1, keepdims=True)
        if noise_ref is not None:
            scores += noise_ref[...]
        scores = jnp.where(tokens < vocab, scores, -jnp.inf)
        best = scores.max(1, keepdims=True)
        token = jnp.where(scores == best, tokens, vocab - 1).min(1, keepdims=True)
        token_ref[...] = jnp.where(best > best_ref[...], token, token_ref[...])
        best_ref[...] = jnp.maximum(best, best_ref[...])

    def spec(array: Any) -> pl.BlockSpec:
        """An array with fewer positions, or with one number for each, repeats its last."""
        last, is_wide = array.shape[0] - 1, array.shape[2] > 1
        return pl.BlockSpec(
            (None, tile, stretch if is_wide else 1),
            lambda step, band, part: (jnp.minimum(step, last), band, part if is_wide else 0),
        )

    wide, narrow = (logits, noise, residual and residual.draft_probs), []
    if residual is not None:
        narrow = [residual.lse, residual.weights, residual.lengths[:, None]]
    # Positions go first: there are too few of them to fill a tile.
    inputs = jax.tree.map(lambda x: jnp.atleast_3d(x).swapaxes(0, 1), [wide, narrow])
    results = [
        jax.ShapeDtypeStruct((width, rows, 1), dtype)
        for dtype in (jnp.float32, jnp.int32, jnp.float32)
    ]
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=0,
        grid=(width, pl.cdiv(rows, tile), pl.cdiv(vocab, stretch)),
        in_specs=jax.tree.map(spec, inputs),
        out_specs=jax.tree.map(spec, results),
    )
    _, tokens, mass = tpu_call(
        kernel, grid, results, parallel_axes=2, interpret=interpret, name="acceptance"
    )(*inputs)
    return tokens[..., 0].T, mass[..., 0].T
