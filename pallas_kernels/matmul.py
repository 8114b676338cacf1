"""Activations times a weight matrix."""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from pallas_kernels.storage import from_storage

_STREAMED_ROWS = 12  # Up to here, streaming beats XLA's CPU dot, which repacks the weights.
_ROWS_PER_PASS = 6  # Two bands of six rows fill twelve of AVX2's sixteen registers.


def matmul(
    x: Float[Array, "*batch inputs"], weight: Shaped[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`, summed in float32 and returned as `dtype`."""
    rows = x.reshape(-1, x.shape[-1])
    product = lax.platform_dependent(
        rows,
        weight,
        cpu=lambda rows, weight: _on_cpu(rows, weight).astype(dtype),
        default=lambda rows, weight: _dot(rows, from_storage(weight)).astype(dtype),
    )
    return product.reshape(*x.shape[:-1], -1)


def _dot(a: Float[Array, "m inputs"], b: Float[Array, "n inputs"]) -> Float[Array, "m n"]:
    # On accelerators, float32 operands would otherwise be rounded to ten bits or fewer.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum("mi,ni->mn", a, b, precision=precision, preferred_element_type=jnp.float32)


def _on_cpu(
    x: Float[Array, "rows inputs"], weight: Shaped[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    # Tying the weight to `x` stops XLA from hoisting a float32 copy of it out of a loop.
    x, weight = lax.optimization_barrier((x, weight))
    if len(x) > _STREAMED_ROWS:
        # The right operand is the one that gets repacked, so the weight goes on the left.
        return lax.optimization_barrier(_dot(from_storage(weight), x)).T
    passes = jnp.array_split(x.astype(jnp.float32), math.ceil(len(x) / _ROWS_PER_PASS))
    return jnp.concatenate([_stream(rows, weight) for rows in passes])


def _stream(
    x: Float[Array, "rows inputs"], weight: Shaped[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """Multiply a few rows while reading each weight once, at close to memory speed.

    XLA turns a reduction with several results into one loop with a register for each. Giving it
    one result per row and band of the weight makes that loop a blocked matmul kernel, which
    widens 16-bit weights in registers. It is vectorised under `compiler_options("cpu")`.
    """
    outputs = len(weight)
    count = 4 if len(x) <= 2 else 2
    size = math.ceil(outputs / count)
    starts = [min(band * size, outputs - size) for band in range(count)]  # The last may overlap.
    bands = [from_storage(weight[start : start + size]).astype(jnp.float32) for start in starts]
    terms = tuple(band * row[None] for row in x for band in bands)
    sums = lax.reduce(
        terms, (jnp.float32(0),) * len(terms), lambda a, b: tuple(map(jnp.add, a, b)), (1,)
    )
    fresh = [sum_[i % count * size - starts[i % count] :] for i, sum_ in enumerate(sums)]
    return jnp.concatenate(fresh).reshape(len(x), outputs)
