"""Skips work that writes to a cache."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree


def only_if(wanted: Bool[Array, ""], update: Callable[[PyTree], PyTree], held: PyTree) -> PyTree:
    """`update(held)` or `held`, as a loop of one turn or none.

    On a GPU the idle branch of a `cond` copies what passes through it. A loop updates in place.
    """
    return lax.fori_loop(0, wanted.astype(jnp.int32), lambda _, held: update(held), held)
