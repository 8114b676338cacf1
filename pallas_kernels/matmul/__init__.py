"""Activations times weights, plain or packed. Sums are in float32, and so are the results."""

from typing import Literal

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.pallas_kernels.backend import (
    Kernels,
    is_addressable,
    is_interpreted,
    uses_tpu,
    uses_triton,
)
from jspec.pallas_kernels.matmul import gpu, reference, tpu
from jspec.pallas_kernels.matmul.groups import Groups, group_by_expert
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, unpack

__all__ = [
    "Groups",
    "Packed",
    "group_by_expert",
    "grouped_matmul",
    "matmul",
    "matmul_kernel",
    "unpack",
]

_KERNELS = {"tpu": tpu, "triton": gpu}
_PACKED_ROWS = 256  # Past this, unpacking a matrix once costs little beside multiplying by it.


def matmul(
    x: Float[Array, "*batch inputs"], weight: Matrix, kernels: Kernels = "reference"
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`."""
    rows = x.reshape(-1, x.shape[-1])
    kernel = _KERNELS.get(matmul_kernel(weight, x.dtype, kernels))
    if kernel and isinstance(weight, Packed) and len(rows) <= _PACKED_ROWS:
        product = kernel.multiply(rows, weight, is_interpreted(kernels))
    else:
        product = reference.multiply(rows, weight)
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
    if kernel := _KERNELS.get(matmul_kernel(weights, x.dtype, kernels)):
        products = kernel.multiply_groups(rows, weights, groups, fan_out, is_interpreted(kernels))
    else:
        products = reference.multiply_groups(rows, weights, groups, fan_out)
    return products.reshape(len(x), choices, -1)


def matmul_kernel(
    weights: Matrix, dtype: DTypeLike, kernels: Kernels
) -> Literal["tpu", "triton", "reference"]:
    """What multiplies rows of `dtype` by a stack of experts, or a few by a packed matrix."""
    if uses_tpu(kernels) and tpu.fits(weights, dtype):
        return "tpu"
    addressable = all(map(is_addressable, jax.tree.leaves(weights)))
    return "triton" if uses_triton(kernels) and addressable else "reference"
