"""The gated delta rule: the recurrence of Gated DeltaNet, a chunk of tokens at a time."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_triton
from jspec.pallas_kernels.delta_rule import gpu, reference
from jspec.pallas_kernels.delta_rule.chunk import DeltaInputs

__all__ = ["DeltaInputs", "delta_rule"]


def delta_rule(
    states: Float[Array, "slots heads key_dim value_dim"],
    inputs: DeltaInputs,
    slots: Int[Array, " rows"],
    fresh: Bool[Array, " rows"],
    kept: Int[Array, " rows"],
    kernels: Kernels,
) -> tuple[Float[Array, "rows heads tokens value_dim"], Float[Array, "slots heads ..."]]:
    """Run each row from its slot's state S, or from zero if it is `fresh`. For each token,

        S <- exp(log_decay) S;   S <- S + k (strength (v - k S));   output q S.

    The slot is left with its state after the row's first `kept` tokens, and the next row goes on
    from there if it has the same slot. A row that keeps nothing is skipped, and its outputs mean
    nothing. Everything is float32, and must be finite.
    """
    inputs = inputs._replace(log_decays=jnp.cumsum(inputs.log_decays, -1))
    if not uses_triton(kernels) or inputs.keys.shape[2] > gpu.MAX_TOKENS:
        return reference.run(states, inputs, slots, fresh, kept)
    return gpu.run(states, inputs, slots, fresh, kept, is_interpreted(kernels))
