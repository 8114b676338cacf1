"""The delta rule in plain `jnp`: a loop over the rows in use, with the states updated in place."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.delta_rule.chunk import DeltaInputs, run_chunk


def run(
    states: Float[Array, "slots heads key_dim value_dim"],
    inputs: DeltaInputs,
    slots: Int[Array, " rows"],
    fresh: Bool[Array, " rows"],
    kept: Int[Array, " rows"],
) -> tuple[Float[Array, "rows heads tokens value_dim"], Float[Array, "slots heads ..."]]:
    every_head = jax.vmap(functools.partial(run_chunk, solve=_solve), (0, 0, None))
    in_use = jnp.argsort(kept == 0)

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        row = in_use[index]
        heads = states.shape[1]
        own = jax.tree.map(lambda x: jnp.repeat(x[row], heads // x.shape[1], 0), inputs)
        # Copied out whole, or XLA would copy all the states to read this one after the update.
        state = lax.optimization_barrier(jnp.where(fresh[row], 0, states[slots[row]]))
        output, state = every_head(state, own, kept[row])
        return outputs.at[row].set(output), states.at[slots[row]].set(state)

    return lax.fori_loop(0, (kept > 0).sum(), step, (jnp.zeros_like(inputs.values), states))


def _solve(lower: Array, right: Array) -> Array:
    if len(lower) == 1:
        return right
    return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True, unit_diagonal=True)
