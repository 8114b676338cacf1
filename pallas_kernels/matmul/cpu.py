"""Products on a CPU, where XLA's own reads 16-bit or packed weights far below memory speed."""

import math
import operator
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from numpy._core._multiarray_umath import __cpu_features__

from jspec.pallas_kernels.matmul.bands import by_bands
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, unpack, unpack_planes
from jspec.pallas_kernels.precision import einsum

_IS_WIDE = __cpu_features__.get("AVX512F") and "max_isa=AVX2" not in os.getenv("XLA_FLAGS", "")
# There a dot is about 1.5 times as fast in float32 as in bfloat16, the widening included.
_ONLY_AVX2 = __cpu_features__.get("AVX2") and not __cpu_features__.get("AVX512F")
_REGISTERS, _ROWS_PER_PASS = (32, 8) if _IS_WIDE else (16, 6)
# XLA's dot takes as long for 16 rows as for 64, which is about three passes.
_STREAMED_ROWS = 2 * _ROWS_PER_PASS
# In weights. The copy of a band has to stay in the cache. Between these, a matrix has four.
_LEAST_BAND, _MOST_BAND = 2**19, 2**21


def multiply(x: Float[Array, "rows inputs"], weight: Matrix) -> Float[Array, "rows outputs"]:
    if len(x) > _STREAMED_ROWS:
        return lax.optimization_barrier(_dot(x, weight)).T
    passes = jnp.array_split(x.astype(jnp.float32), math.ceil(len(x) / _ROWS_PER_PASS))
    return jnp.concatenate([_stream(rows, weight) for rows in passes])


def _dot(x: Float[Array, "rows inputs"], weight: Matrix) -> Float[Array, "outputs rows"]:
    """The right operand is the one that gets repacked, so the weight goes on the left.

    A dot needs a copy of a matrix that is packed or held as bits. A band's stays in the cache.
    """
    dtype = None if isinstance(weight, Packed) else weight.dtype
    widens = dtype is None or (_ONLY_AVX2 and dtype in (jnp.bfloat16, jnp.uint16))
    if not widens and dtype != jnp.uint16:
        return einsum("oi,ri->or", unpack(weight), x)
    x = x.astype(jnp.float32) if widens else x

    def multiply_band(band: Any) -> Array:
        values = unpack(band).astype(jnp.float32) if widens else band.view(jnp.bfloat16)
        return einsum("oi,ri->or", values, x)

    size = min(max(math.prod(weight.shape) // 4, _LEAST_BAND), _MOST_BAND)
    return by_bands(multiply_band, weight, size // weight.shape[1], axis=0)


def _stream(x: Float[Array, "rows inputs"], weight: Matrix) -> Float[Array, "rows outputs"]:
    """Multiply a few rows while reading each weight once, at close to memory speed.

    XLA turns a reduction with several results into one loop with a register for each. Giving it
    one result per row and band of the weight makes that loop a blocked matmul kernel, which
    widens the weights in registers. It is vectorised under `compiler_options("cpu")`.
    """
    outputs = weight.shape[0]
    # A band takes a register for its weights, and one for each row's sum. The inputs take one more.
    count = min((_REGISTERS - 1) // (len(x) + 1), 4)
    size = math.ceil(outputs / count)
    starts = [min(band * size, outputs - size) for band in range(count)]  # The last may overlap.
    slices = [operator.itemgetter(slice(start, start + size)) for start in starts]
    bands = [unpack_planes(jax.tree.map(part, weight)) for part in slices]
    planes, plane_shape = len(bands[0]), bands[0][0].shape
    x = x.reshape(len(x), -1, planes).swapaxes(1, 2)  # The inputs that each plane multiplies.
    x = x.reshape(len(x), planes, 1, *plane_shape[1:])
    x = lax.optimization_barrier(x) if planes > 1 else x
    terms = tuple(sum(map(jnp.multiply, band, row)) for row in x for band in bands)
    sums = lax.reduce(
        terms,
        (jnp.float32(0),) * len(terms),
        lambda a, b: tuple(map(jnp.add, a, b)),
        range(1, len(plane_shape)),
    )
    fresh = [sum_[i % count * size - starts[i % count] :] for i, sum_ in enumerate(sums)]
    return jnp.concatenate(fresh).reshape(len(x), outputs)
