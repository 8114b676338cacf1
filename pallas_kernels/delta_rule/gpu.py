"""The delta rule for NVIDIA GPUs, on Pallas's Triton backend.

A program holds one band of one head's state in registers, and takes it through all the rows of one
slot. The state is therefore read once and written once, in place.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.delta_rule.chunk import DeltaInputs, run_chunk
from jspec.pallas_kernels.precision import dot

Ref = Any
MAX_TOKENS = 64  # A longer chunk, which only 32 drafts make, would not fit in shared memory.
_BAND = 32


def run(
    states: Float[Array, "slots heads key_dim value_dim"],
    inputs: DeltaInputs,
    slots: Int[Array, " rows"],
    fresh: Bool[Array, " rows"],
    kept: Int[Array, " rows"],
    interpret: bool,
) -> tuple[Float[Array, "rows heads tokens value_dim"], Float[Array, "slots heads ..."]]:
    rows, heads, tokens, value_dim = inputs.values.shape

    def pad(x: Array, mode: str = "constant") -> Array:
        extra = [max(pl.next_power_of_2(size), 16) - size for size in x.shape[2:]]
        return jnp.pad(x, [(0, size) for size in (0, 0, *extra)], mode)

    inputs = DeltaInputs(*map(pad, inputs))._replace(log_decays=pad(inputs.log_decays, "edge"))
    band = min(_BAND, inputs.values.shape[3])
    # A slot's first row runs all of its rows.
    together = (slots[:, None] == slots[None]) & (kept > 0)[None]
    spans = jnp.where(together.argmax(1) == jnp.arange(rows), together.sum(1), 0)
    outputs, states = pl.pallas_call(
        _kernel,
        grid=(rows, heads, pl.cdiv(value_dim, band)),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs.values, states)],
        input_output_aliases={0: 1},
        compiler_params=triton.CompilerParams(num_warps=8 if tokens > 16 else 4, num_stages=1),
        interpret=interpret,
        name="delta_rule",
    )(states, inputs, slots, fresh.astype(jnp.int32), kept, spans)
    return outputs[:, :, :tokens, :value_dim], states


def _kernel(
    states_ref: Ref,
    inputs: Ref,
    slots_ref: Ref,
    fresh_ref: Ref,
    kept_ref: Ref,
    spans_ref: Ref,
    outputs_ref: Ref,
    new_states_ref: Ref,
) -> None:
    first, head = pl.program_id(0), pl.program_id(1)
    heads, key_dim, value_dim = states_ref.shape[1:]
    key_head = lax.div(head, heads // inputs.keys.shape[1])
    band = min(_BAND, outputs_ref.shape[3])
    start = pl.program_id(2) * band
    lines, columns = jnp.arange(inputs.keys.shape[3])[:, None], start + jnp.arange(band)[None]

    def step(row: Array, state: Array) -> Array:
        own = DeltaInputs(
            inputs.queries[row, key_head],
            inputs.keys[row, key_head],
            inputs.values[row, head, :, pl.ds(start, band)],
            inputs.log_decays[row, head],
            inputs.strengths[row, head],
        )
        outputs_ref[row, head, :, pl.ds(start, band)], state = run_chunk(
            state, own, kept_ref[row], _solve
        )
        return state

    @pl.when(spans_ref[first] > 0)
    def _() -> None:
        where = slots_ref[first], head, lines, columns
        real = (lines < key_dim) & (columns < value_dim)
        state = triton.load(states_ref.at[where], mask=real & (fresh_ref[first] == 0), other=0)
        state = lax.fori_loop(first, first + spans_ref[first], step, state)
        triton.store(new_states_ref.at[where], state, mask=real)


def _solve(lower: Array, right: Array) -> Array:
    """Invert diagonal blocks of doubling size. Unlike a power series, this loses no accuracy."""
    index = jnp.arange(len(lower))
    apart = index[:, None] ^ index[None]  # Its top bit is the size of the block that joins two.
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0))
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= dot(dot(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return dot(inverse, right)
