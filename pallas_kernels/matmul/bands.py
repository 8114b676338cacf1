"""Multiplies by a matrix one band of its outputs at a time, so that it is never unpacked whole."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jspec.pallas_kernels.matmul.packed import Matrix, Packed
from jspec.pallas_kernels.storage import LANES


def by_bands(
    multiply: Callable[[Matrix], Array], weight: Matrix, wanted: int, axis: int
) -> Float[Array, "_ _"]:
    """`multiply` of each band of about `wanted` outputs, joined along their `axis`.

    Bands of a bfloat16 matrix may come as bits, since a CPU would widen all of it to slice it.
    """
    outputs = weight.shape[0]
    even = math.ceil(outputs / math.ceil(outputs / max(wanted, 1)))
    if (size := even + -even % LANES) >= outputs:
        return multiply(weight)

    def band(start: Array | int) -> Array:
        is_bfloat16 = not isinstance(weight, Packed) and weight.dtype == jnp.bfloat16
        held = jax.tree.map(lambda x: x.view(jnp.uint16), weight) if is_bfloat16 else weight
        return multiply(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), held))

    def step(index: Array, product: Array) -> Array:
        start = jnp.minimum(index * size, outputs - size)  # The last may overlap.
        return lax.dynamic_update_slice_in_dim(product, band(start), start, axis)

    shape = list(jax.eval_shape(band, 0).shape)
    shape[axis] = outputs
    return lax.fori_loop(0, math.ceil(outputs / size), step, jnp.zeros(shape, jnp.float32))
