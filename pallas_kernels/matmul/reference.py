"""Products in plain `jnp`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jspec.pallas_kernels.matmul import cpu
from jspec.pallas_kernels.matmul.bands import by_bands
from jspec.pallas_kernels.matmul.groups import Groups
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, unpack, unpack_planes
from jspec.pallas_kernels.precision import einsum

_BAND_SIZE = 2**22  # Weights that an accelerator unpacks at a time.


def multiply(x: Float[Array, "rows inputs"], weight: Matrix) -> Float[Array, "rows outputs"]:
    # Tying the weight to `x` stops XLA from hoisting a widened copy of it out of a loop.
    def on_cpu(x: Array, weight: Matrix) -> Array:
        return cpu.multiply(*lax.optimization_barrier((x, weight)))

    def elsewhere(x: Array, weight: Matrix) -> Array:
        return _dot(*lax.optimization_barrier((x, weight)))

    default = elsewhere if isinstance(weight, Packed) else _dot
    return lax.platform_dependent(x, weight, cpu=on_cpu, default=default)


def multiply_groups(
    x: Float[Array, "rows inputs"], weights: Matrix, groups: Groups, fan_out: int
) -> Float[Array, "rows*fan_out outputs"]:
    """A loop over the tiles in use, each reading one expert."""

    def step(tile: Array, products: Array) -> Array:
        members, expert = groups.members[tile], groups.experts[tile]
        weight = jax.tree.map(lambda part: part[expert], weights)
        rows = jnp.take(x, members // fan_out, axis=0, mode="clip")
        product = lax.platform_dependent(rows, weight, cpu=cpu.multiply, default=_dot)
        return products.at[members].set(product, mode="drop")

    return lax.fori_loop(
        0, groups.used, step, jnp.zeros((len(x) * fan_out, weights.shape[1]), jnp.float32)
    )


def _dot(x: Float[Array, "rows inputs"], weight: Matrix) -> Float[Array, "rows outputs"]:
    if len(x) == 1:
        return _sum(x[0], weight)[None]

    def multiply_band(band: Matrix) -> Array:
        return einsum("ri,oi->ro", x, unpack(band).astype(x.dtype))

    if not isinstance(weight, Packed):
        return multiply_band(weight)
    return by_bands(multiply_band, weight, _BAND_SIZE // weight.shape[1], axis=1)


def _sum(row: Float[Array, " inputs"], weight: Matrix) -> Float[Array, " outputs"]:
    """For a dot with a single row, a T4 would copy a matrix as large as a head to float32."""
    planes, row = unpack_planes(weight), row.astype(jnp.float32)
    shares = row.reshape(-1, len(planes)).T.reshape(len(planes), 1, *planes[0].shape[1:])
    terms = functools.reduce(jnp.add, map(jnp.multiply, planes, shares))
    return terms.sum(range(1, terms.ndim))
