"""Products that are summed and returned in float32, whatever their operands."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def _precision(operand: Array) -> lax.Precision | None:
    # On accelerators, float32 operands would otherwise be rounded to ten bits or fewer.
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=_precision(a), preferred_element_type=jnp.float32)


def batched_einsum(subscripts: str, a: Array, b: Array) -> Array:
    """XLA's CPU backend has no batched product of bfloat16 operands, so they are widened."""

    def widened(a: Array, b: Array) -> Array:
        return einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))

    # Without this a CPU hoists and keeps a weight's widened copy, and an A100 fuses a slice into
    # the product, which it then fails to tile.
    a, b = lax.optimization_barrier((a, b))
    return lax.platform_dependent(a, b, cpu=widened, default=functools.partial(einsum, subscripts))


def dot(a: Array, b: Array, axes: tuple[int, int] = (1, 0)) -> Array:
    """Two matrices, contracted over `axes`. This form also lowers inside a kernel."""
    contraction = ((axes[0],), (axes[1],)), ((), ())
    return lax.dot_general(a, b, contraction, _precision(a), jnp.float32)
