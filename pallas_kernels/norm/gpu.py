"""An addition and a norm in one launch, on Pallas's Triton backend. A program takes one token."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.norm.reference import Norm

Ref = Any


class Launch(NamedTuple):
    warps: int


@functools.partial(jax.jit, static_argnames=("launch", "interpret"))
def add_and_norm(
    terms: list[Float[Array, "tokens size"]], norm: Norm, launch: Launch, interpret: bool
) -> tuple[Float[Array, "tokens size"], Float[Array, "tokens size"]]:
    shape = terms[0].shape
    return pl.pallas_call(
        _kernel,
        grid=shape[:1],
        out_shape=tuple(jax.ShapeDtypeStruct(shape, d) for d in (jnp.float32, norm.weight.dtype)),
        compiler_params=triton.CompilerParams(num_warps=launch.warps, num_stages=1),
        interpret=interpret,
        name="add_and_norm",
    )(terms, norm)


def _kernel(terms: list[Ref], norm: Ref, sum_ref: Ref, normed_ref: Ref) -> None:
    token, size = pl.program_id(0), sum_ref.shape[1]
    columns = jnp.arange(pl.next_power_of_2(size))
    real = columns < size
    x = functools.reduce(jnp.add, (load(term.at[token, columns], real) for term in terms))
    triton.store(sum_ref.at[token, columns], x, mask=real)
    normed = normaliser(norm, x, real)(x, columns)
    triton.store(normed_ref.at[token, columns], normed.astype(normed_ref.dtype), mask=real)


def load(view: Ref, real: Bool[Array, "..."]) -> Float[Array, "..."]:
    """In float32, with zeros where it is not `real`."""
    return triton.load(view, mask=jnp.broadcast_to(real, view.shape), other=0).astype(jnp.float32)


def normaliser(
    norm: Ref, x: Float[Array, "*vectors padded"], real: Bool[Array, "#*vectors padded"]
) -> Callable[[Array, Array], Array]:
    """Measures the vectors `x`, and gives a function that normalises any of their numbers."""
    size = norm.weight.shape[0]
    mean = 0.0 if norm.bias is None else x.sum(-1)[..., None] / size
    centred = jnp.where(real, x - mean, 0)
    scale = lax.rsqrt((centred * centred).sum(-1)[..., None] / size + norm.eps)

    def normalise(values: Float[Array, "*vectors padded"], columns: Int[Array, "..."]) -> Array:
        inside = columns < size
        values = (values - mean) * scale * (load(norm.weight.at[columns], inside) + norm.offset)
        return values if norm.bias is None else values + load(norm.bias.at[columns], inside)

    return normalise
