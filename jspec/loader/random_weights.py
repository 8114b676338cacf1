"""Weights for `load_format="dummy"`."""

import functools
import zlib
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.layers import Weight
from jspec.layers.fusion import declared_names, join_members, output_axis
from jspec.pallas_kernels import Packed, to_storage

_SPREAD = 0.02  # Of random weights.
_MOST_ROWS = 2**22  # Later ones repeat these. Drawing a whole n-gram table would not fit beside it.
_CODE_SPREAD = {"int8": 74, "fp8": 100, "int4": 4.6, "nvfp4": 3, "mxfp4": 3}  # Of random bytes.


def random_weight(name: str, weight: Weight) -> Array | Packed:
    """Random weights, which depend only on the names and shapes of the declared parameters."""
    like, axis = weight.get_value(), output_axis(weight)
    if not weight.members:
        return _draw(name, like)
    drawn = [
        _draw(declared, jax.tree.map(functools.partial(member.within, axis=axis), like))
        for declared, member in zip(declared_names(name, weight), weight.members, strict=True)
    ]

    return jax.tree.map(
        lambda like, *arrays: join_members(arrays, like, weight.members, axis), like, *drawn
    )


def _draw(name: str, like: Any) -> Array | Packed:
    seed = np.uint32(zlib.crc32(name.encode()))

    def random(like: Any, mean: float = 0, spread: float = 0, draw: Any = _normal) -> Any:
        if like is None:
            return None
        return _sharded(draw, like.sharding)(seed, mean, spread, like.shape, like.dtype)

    if not isinstance(like, Packed):
        is_gain = like.ndim == 1 and name.endswith(".weight")
        return random(like, float(is_gain), _SPREAD)
    scale = _SPREAD / _CODE_SPREAD[like.kind]
    scales = random(like.scales, scale)
    if like.kind == "mxfp4":
        scales = jnp.full_like(scales, 127 + round(np.log2(scale)))
    codes, zeros, gains = random(like.codes, draw=_bytes), random(like.zeros), random(like.gains, 1)
    order = random(like.order, draw=_natural_order)
    return replace(like, codes=codes, scales=scales, zeros=zeros, gains=gains, order=order)


@functools.cache
def _sharded(draw: Any, sharding: Any) -> Any:
    return jax.jit(draw, static_argnums=(3, 4), out_shardings=sharding)


def _normal(seed: Array, mean: float, spread: float, shape: tuple[int, ...], dtype: Any) -> Array:
    noise = jax.random.normal(jax.random.key(seed, impl="rbg"), _drawn(shape), jnp.float32)
    return _repeated(to_storage(mean + spread * noise, dtype), shape)


def _bytes(seed: Array, mean: float, spread: float, shape: tuple[int, ...], dtype: Any) -> Array:
    bits = jax.random.bits(jax.random.key(seed, impl="rbg"), _drawn(shape), jnp.uint8)
    return _repeated(bits.view(dtype), shape)


def _drawn(shape: tuple[int, ...]) -> tuple[int, ...]:
    return min(shape[0], _MOST_ROWS), *shape[1:]


def _repeated(rows: Array, shape: tuple[int, ...]) -> Array:
    return rows if rows.shape == shape else rows[jnp.arange(shape[0]) % len(rows)]


def _natural_order(
    seed: Array, mean: float, spread: float, shape: tuple[int, ...], dtype: Any
) -> Array:
    return jax.lax.broadcasted_iota(dtype, shape, len(shape) - 1)
