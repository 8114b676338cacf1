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
    log_decays: Float[Array, "*rows heads tokens #key_dim"]
    strengths: Float[Array, "*rows heads tokens 1"]


class Algebra(NamedTuple):
    """The two steps that kernels take in another way than the reference."""

    solve: Callable[[Array, Array], Array] | None
    """`(I + A)^-1 B`, for a strictly lower A. None if the rule corrects nothing."""
    overlaps: Callable[[Array, Array, Array, Array], Array]
    """`_overlaps`, where each channel has its own decay."""


def run_chunk(
    state: Float[Array, "key_dim value_dim"],
    inputs: DeltaInputs,
    kept: Int[Array, ""],
    algebra: Algebra,
    follows: Bool[Array, "tokens tokens"] | None = None,
    late_queries: Callable[[], Array] | None = None,
) -> tuple[Float[Array, "tokens value_dim"], Float[Array, "key_dim value_dim"]]:
    """`log_decays` are cumulative here.

    Token i adds `k_i u_i` to the state. Its correction u_i depends on the earlier ones through
    the overlap of their keys with its own, so all of them solve one triangular system. In a tree,
    a token `follows` only itself and some of the earlier ones.

    With `late_queries`, a kernel need not hold the queries in shared memory while it solves.
    """
    queries, keys, values, decayed, strengths = inputs
    index = jnp.arange(len(keys))
    later, earlier = index[:, None], index[None]
    follows = later >= earlier if follows is None else follows
    since_start, by_channel = jnp.exp(decayed), decayed.shape[1] > 1
    overlaps = algebra.overlaps if by_channel else _overlaps

    def read(x: Array) -> Array:
        return dot(since_start * x, state) if by_channel else since_start * dot(x, state)

    if algebra.solve is None:
        corrections = strengths * values
    else:
        lower = jnp.where(later > earlier, strengths * overlaps(keys, keys, decayed, follows), 0)
        corrections = algebra.solve(lower, strengths * (values - read(keys)))
    queries = late_queries() if late_queries else queries
    outputs = read(queries) + dot(overlaps(queries, keys, decayed, follows), corrections)

    at_cut = jnp.where(later == kept - 1, decayed, 0).sum(0)
    until_cut = jnp.exp(jnp.where(later < kept, at_cut[None] - decayed, -jnp.inf))
    return outputs, jnp.exp(at_cut)[:, None] * state + dot(keys * until_cut, corrections, (0, 0))


def _overlaps(
    readers: Float[Array, "tokens key_dim"],
    keys: Float[Array, "tokens key_dim"],
    decayed: Float[Array, "tokens 1"],
    follows: Bool[Array, "tokens tokens"],
) -> Float[Array, "tokens tokens"]:
    """Each reader times each key that it follows, as that has decayed by the reader's turn."""
    between = jnp.exp(jnp.where(follows, decayed - decayed.sum(1)[None], -jnp.inf))
    return dot(readers, keys, (1, 1)) * between
