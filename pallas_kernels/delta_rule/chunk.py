"""One head's recurrence over a chunk, as matrix products (arXiv 2412.06464)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.precision import dot


class DeltaInputs(NamedTuple):
    """Head `h` uses key head `h // (heads // key_heads)`."""

    queries: Float[Array, "*rows key_heads tokens key_dim"]
    keys: Float[Array, "*rows key_heads tokens key_dim"]
    values: Float[Array, "*rows heads tokens value_dim"]
    log_decays: Float[Array, "*rows heads tokens"]
    strengths: Float[Array, "*rows heads tokens"]


def run_chunk(
    state: Float[Array, "key_dim value_dim"],
    inputs: DeltaInputs,
    kept: Int[Array, ""],
    solve: Callable[[Array, Array], Array],
    follows: Bool[Array, "tokens tokens"] | None = None,
) -> tuple[Float[Array, "tokens value_dim"], Float[Array, "key_dim value_dim"]]:
    """`log_decays` are cumulative here. `solve(A, B)` is `(I + A)^-1 B`, for strictly lower A.

    Token i adds `k_i u_i` to the state. Its correction u_i depends on the earlier ones through
    the overlap of their keys with its own, so all of them solve one triangular system. In a tree,
    a token `follows` only itself and some of the earlier ones.
    """
    queries, keys, values, decayed, strengths = inputs
    index = jnp.arange(len(keys))
    later, earlier = index[:, None], index[None]
    follows = later >= earlier if follows is None else follows
    between = jnp.exp(jnp.where(follows, decayed[:, None] - decayed[None], -jnp.inf))
    since_start, strengths = jnp.exp(decayed)[:, None], strengths[:, None]

    overlap = jnp.where(later > earlier, strengths * dot(keys, keys, (1, 1)) * between, 0)
    corrections = solve(overlap, strengths * (values - since_start * dot(keys, state)))
    outputs = since_start * dot(queries, state)
    outputs += dot(dot(queries, keys, (1, 1)) * between, corrections)

    at_cut = jnp.where(index == kept - 1, decayed, 0).sum()
    until_cut = jnp.exp(jnp.where(index < kept, at_cut - decayed, -jnp.inf))[:, None]
    return outputs, jnp.exp(at_cut) * state + dot(keys * until_cut, corrections, (0, 0))
