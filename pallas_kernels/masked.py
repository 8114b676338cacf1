"""Loads and stores for Triton kernels, whose tiles are powers of two and may overhang an array."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

Ref = Any


def lanes(size: int, least: int = 1) -> Int[Array, " padded"]:
    return jnp.arange(max(pl.next_power_of_2(size), least))


def load(ref: Ref, *index: Array | int, where: Array | bool = True, other: float = 0) -> Array:
    """`ref[index]`, with `other` past the end of any axis. An index must not be negative."""
    return triton.load(ref.at[index], mask=_inside(ref, index, where), other=other)


def store(ref: Ref, *index: Array | int, values: Array, where: Array | bool = True) -> None:
    """`ref[index] = values`, except past the end of any axis. No place may be indexed twice."""
    triton.store(ref.at[index], values.astype(ref.dtype), mask=_inside(ref, index, where))


def _inside(ref: Ref, index: tuple[Array | int, ...], where: Array | bool) -> Array:
    bounds = [i < size for i, size in zip(index, ref.shape, strict=True) if jnp.ndim(i)]
    return functools.reduce(jnp.logical_and, bounds, jnp.asarray(where))
