"""Activations times weights, plain or packed. Sums are in float32, and so are the results."""

from typing import Literal

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.pallas_kernels.backend import (
    Kernels,
    is_addressable,
    uses_tpu,
    uses_triton,
)
from jspec.pallas_kernels.matmul import reference, tpu
from jspec.pallas_kernels.matmul.groups import Groups, group_by_expert
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, unpack
from jspec.pallas_kernels.matmul.problems import Format, GroupedMatmul, Matmul
from jspec.pallas_kernels.tuning import size_class

__all__ = [
    "Groups",
    "Packed",
    "group_by_expert",
    "grouped_matmul",
    "matmul",
    "matmul_kernel",
    "unpack",
]

_MOST_ROWS, _MOST_TILES = 1024, 64  # These fill a device, so what suits them suits any more.


def matmul(
    x: Float[Array, "*batch inputs"], weight: Matrix, kernels: Kernels = "reference"
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`."""
    rows = x.reshape(-1, x.shape[-1])
    if matmul_kernel(weight, x.dtype, kernels) == "reference":
        product = reference.multiply(rows, weight)
    else:
        (outputs, inputs), size = weight.shape, size_class(len(rows), 16, _MOST_ROWS)
        problem = Matmul(kernels, x.dtype.name, Format.of(weight), outputs, inputs, size)
        product = problem.run(problem.choose(), rows, weight)
    return product.reshape(*x.shape[:-1], -1)


def grouped_matmul(
    x: Float[Array, "tokens one_or_choices inputs"],
    weights: Matrix,
    groups: Groups,
    choices: int,
    kernels: Kernels,
) -> Float[Array, "tokens choices outputs"]:
    """Each choice's row times its expert's matrix, from `weights[experts, outputs, inputs]`.

    Only the chosen experts are read. The result for a choice that is in no tile means nothing.
    """
    rows, fan_out = x.reshape(-1, x.shape[-1]), choices // x.shape[1]
    if matmul_kernel(weights, x.dtype, kernels) == "reference":
        products = reference.multiply_groups(rows, weights, groups, fan_out)
    else:
        (_, outputs, inputs), (tiles, tile) = weights.shape, groups.members.shape
        size, held = tile * size_class(tiles, most=_MOST_TILES), Format.of(weights)
        problem = GroupedMatmul(kernels, x.dtype.name, held, outputs, inputs, size, tile)
        products = problem.run(problem.choose(), rows, weights, groups, fan_out=fan_out)
    return products.reshape(len(x), choices, -1)


def matmul_kernel(
    weights: Matrix, dtype: DTypeLike, kernels: Kernels
) -> Literal["tpu", "triton", "reference"]:
    """What multiplies rows of `dtype` by a stack of experts, or by a packed matrix."""
    if uses_tpu(kernels) and tpu.fits(weights, dtype):
        return "tpu"
    addressable = all(map(is_addressable, jax.tree.leaves(weights)))
    return "triton" if uses_triton(kernels) and addressable else "reference"
