"""How arrays that get indexed (embeddings, caches) are held.

XLA's CPU backend converts a whole bfloat16 array to gather from it or scatter into it. There, such
arrays are held as their `uint16` bits, and only the part that is read turns back into numbers.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped


def storage_dtype(dtype: DTypeLike, platform: str) -> np.dtype:
    """The dtype in which to hold an indexed array of `dtype` values."""
    return np.dtype(np.uint16 if platform == "cpu" and dtype == jnp.bfloat16 else dtype)


def to_storage(values: Float[Array, "*shape"], storage: DTypeLike) -> Shaped[Array, "*shape"]:
    if storage == jnp.uint16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    return values.astype(storage)


def from_storage(stored: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The values held in `stored`: bits become float32, which is exact, and floats are kept."""
    if stored.dtype == jnp.uint16:
        return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return stored


def take(
    stored: Shaped[Array, "entries ..."], indices: Int[Array, "*indices"]
) -> Float[Array, "..."]:
    return from_storage(jnp.take(stored, indices, axis=0, mode="clip"))
