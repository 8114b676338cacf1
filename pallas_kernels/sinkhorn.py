"""Sinkhorn's iteration, which brings the sums of a small matrix's rows and columns near one.

XLA would launch kernels for every step of it. On Triton, a program takes a few matrices through
all the steps in its registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float

from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_triton
from jspec.pallas_kernels.masked import Ref, lanes, load, store

_MATRICES = 8  # For each program.


def sinkhorn(
    logits: Float[Array, "*batch n n"], iterations: int, eps: float, kernels: Kernels
) -> Float[Array, "*batch n n"]:
    """An iteration normalises the rows and then the columns. The first takes the rows' softmax.

    `eps` is added to that softmax, and to every sum that divides.
    """
    if not uses_triton(kernels):
        return _balanced(logits, True, iterations, eps)
    stack = logits.reshape(-1, *logits.shape[-2:])
    return pl.pallas_call(
        functools.partial(_kernel, iterations=iterations, eps=eps),
        jax.ShapeDtypeStruct(stack.shape, stack.dtype),
        grid=(pl.cdiv(len(stack), _MATRICES),),
        compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
        interpret=is_interpreted(kernels),
        name="sinkhorn",
    )(stack).reshape(logits.shape)


def _kernel(logits_ref: Ref, balanced_ref: Ref, *, iterations: int, eps: float) -> None:
    size, matrices = logits_ref.shape[1], pl.program_id(0) * _MATRICES + lanes(_MATRICES)
    index = matrices[:, None, None], lanes(size)[None, :, None], lanes(size)[None, None]
    logits = jnp.where(index[2] < size, load(logits_ref, *index), -jnp.inf)
    real = (index[1] < size) & (index[2] < size)
    store(balanced_ref, *index, values=_balanced(logits, real, iterations, eps))


def _balanced(
    logits: Float[Array, "*batch n n"], real: Bool[Array, "..."] | bool, iterations: int, eps: float
) -> Float[Array, "*batch n n"]:
    def normalised(matrix: Array, axis: int) -> Array:
        return jnp.where(real, matrix / (matrix.sum(axis, keepdims=True) + eps), 0)

    first = normalised(jnp.where(real, jax.nn.softmax(logits) + eps, 0), -2)
    return lax.fori_loop(1, iterations, lambda _, x: normalised(normalised(x, -1), -2), first)
