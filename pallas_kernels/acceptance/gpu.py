"""A pass over the vocabulary for NVIDIA GPUs, on Pallas's Triton backend.

A program reads one stretch of one position's vocabulary, and reports its best token and its total.
Neither the noise nor the residual distribution is ever written to memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float

from jspec.pallas_kernels.acceptance.scores import Draw, Winners, score

Ref = Any


class Tiles(NamedTuple):
    stretch: int
    warps: int


CANDIDATES = Tiles(2048, 4), Tiles(4096, 8), Tiles(1024, 4)


def sweep(
    logits: Float[Array, "rows width vocab"],
    draft_probs: Float[Array, "rows width-1 vocab"] | None,
    draw: Draw | None,
    wanted: Bool[Array, "rows width"] | None,
    tiles: Tiles,
    interpret: bool,
) -> Winners:
    """Positions that are not `wanted` are skipped, and their results mean nothing."""
    rows, width, vocab = logits.shape
    stretch = min(tiles.stretch, pl.next_power_of_2(vocab))
    grid = (rows, width, pl.cdiv(vocab, stretch))

    def kernel(inputs: tuple[Ref, ...], token_ref: Ref, best_ref: Ref, total_ref: Ref) -> None:
        logits_ref, probs_ref, draw_refs, wanted_ref = inputs
        row, step, part = map(pl.program_id, range(3))

        @pl.when(wanted_ref is None or wanted_ref[row, step] > 0)
        def _() -> None:
            tokens = part * stretch + jnp.arange(stretch)
            real = tokens < vocab

            def load(ref: Ref, step: Array, other: float) -> Array:
                return triton.load(ref.at[row, step, tokens], mask=real, other=other)

            scores, terms = score(
                tokens,
                load(logits_ref, step, -jnp.inf),
                None if probs_ref is None else load(probs_ref, jnp.minimum(step, width - 2), 0),
                jax.tree.map(lambda ref: ref[row, step], draw_refs),
            )
            best = scores.max()
            token_ref[row, step, part] = jnp.where(scores == best, tokens, vocab - 1).min()
            best_ref[row, step, part] = best
            total_ref[row, step, part] = jnp.where(real, terms, 0).sum()

    tokens, scores, totals = pl.pallas_call(
        kernel,
        grid=grid,
        out_shape=[
            jax.ShapeDtypeStruct(grid, dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)
        ],
        compiler_params=triton.CompilerParams(num_warps=tiles.warps),
        interpret=interpret,
        name="acceptance",
    )((logits, draft_probs, draw, None if wanted is None else wanted.astype(jnp.int32)))
    best = scores.max(-1)
    token = jnp.min(tokens, axis=-1, where=scores == best[..., None], initial=vocab - 1)
    return Winners(token, best, totals.sum(-1))
