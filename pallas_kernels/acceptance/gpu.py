"""Acceptance's pass over the vocabulary for NVIDIA GPUs, on Pallas's Triton backend.

A program reads one stretch of one position's vocabulary, and reports its best token and its mass.
The residual distribution is never written to memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.acceptance.reference import Residual, subtract

Ref = Any
_STRETCH = 2048


def choose(
    logits: Float[Array, "rows width vocab"],
    noise: Float[Array, "rows width vocab"] | None,
    residual: Residual | None,
    *,
    interpret: bool,
) -> tuple[Int[Array, "rows width"], Float[Array, "rows width"]]:
    rows, width, vocab = logits.shape
    stretch = min(_STRETCH, pl.next_power_of_2(vocab))
    grid = (rows, width, pl.cdiv(vocab, stretch))

    def kernel(inputs: tuple[Ref, Ref, Ref], best_ref: Ref, token_ref: Ref, mass_ref: Ref) -> None:
        logits_ref, noise_ref, residual_ref = inputs
        row, step, part = map(pl.program_id, range(3))
        tokens = part * stretch + jnp.arange(stretch)

        def load(ref: Ref, step: Array, other: float) -> Array:
            return triton.load(ref.at[row, step, tokens], mask=tokens < vocab, other=other)

        scores, mass = load(logits_ref, step, -jnp.inf), jnp.float32(0)
        if residual_ref is not None:
            scores, spare = subtract(
                scores,
                load(residual_ref.draft_probs, jnp.minimum(step, width - 2), 0),
                residual_ref.lse[row, step],
                residual_ref.weights[row, step],
                step < residual_ref.lengths[row],
            )
            mass = spare.sum()
        if noise_ref is not None:
            scores += load(noise_ref, step, 0)
        best = scores.max()
        best_ref[row, step, part] = best
        token_ref[row, step, part] = jnp.where(scores == best, tokens, vocab - 1).min()
        mass_ref[row, step, part] = mass

    best, tokens, mass = pl.pallas_call(
        kernel,
        grid=grid,
        out_shape=[
            jax.ShapeDtypeStruct(grid, dtype) for dtype in (jnp.float32, jnp.int32, jnp.float32)
        ],
        compiler_params=triton.CompilerParams(num_warps=4),
        interpret=interpret,
        name="acceptance",
    )((logits, noise, residual))
    winners = best == best.max(-1, keepdims=True)
    return jnp.min(tokens, axis=-1, where=winners, initial=vocab - 1), mass.sum(-1)
