"""How arrays that get indexed (embeddings, caches, stacks of experts) are held.

XLA's CPU backend converts a whole bfloat16 array to gather from it or scatter into it. There, such
arrays are held as their `uint16` bits, and only the part that is read turns back into numbers.
float8 (e4m3) is held as `uint8` everywhere, since GPUs before the H100 cannot load it.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt8

_FP8_MAX = 448
LANES = 128  # The width of a TPU's registers, and of the tiles in its memory.


def storage_width(size: int, platform: str) -> int:
    """The last axis of a cache. Unless it is whole lanes, a TPU spreads each page over them all."""
    return size + -size % LANES if platform == "tpu" else size


def pad_to(values: Shaped[Array, "*batch size"], width: int) -> Shaped[Array, "*batch width"]:
    extra = width - values.shape[-1]
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)]) if extra else values


def storage_dtype(dtype: DTypeLike, platform: str) -> np.dtype:
    """The dtype in which to hold an indexed array of `dtype` values."""
    if dtype == jnp.float8_e4m3fn:
        return np.dtype(np.uint8)
    return np.dtype(np.uint16 if platform == "cpu" and dtype == jnp.bfloat16 else dtype)


def to_storage(values: Float[Array, "*shape"], storage: DTypeLike) -> Shaped[Array, "*shape"]:
    if storage == jnp.uint16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    if storage == jnp.uint8:
        values = jnp.clip(values, -_FP8_MAX, _FP8_MAX).astype(jnp.float8_e4m3fn)
        return lax.bitcast_convert_type(values, jnp.uint8)
    return values.astype(storage)


def from_storage(stored: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The values held in `stored`: bits become float32, which is exact, and floats are kept."""
    if stored.dtype == jnp.uint16:
        return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    if stored.dtype == jnp.uint8:
        return jnp.where(stored & 0x7F == 0x7F, jnp.nan, widen_float(stored, 4, 3))
    return stored


def widen_float(
    bits: UInt8[Array, "*shape"], exponent: int, mantissa: int
) -> Float[Array, "*shape"]:
    """Decode a small float that has no NaN, by laying its fields over those of a float16.

    That gets subnormals right too. Only the exponent's bias differs, which a product corrects.
    """
    bits, width = bits.astype(jnp.uint16), exponent + mantissa
    half = (bits >> width << 15) | ((bits & (2**width - 1)) << (10 - mantissa))
    rebias = 2.0 ** (16 - 2 ** (exponent - 1))
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * rebias


def narrow_to_e4m3(values: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """`to_storage` of float32 values as fp8, for kernels on GPUs that have no such type.

    Between 2**e and 2**(e + 1), e4m3 steps by 2**(e - 3), and so does float32 just above
    2**(e + 20). Adding that power therefore rounds, and leaves the count of steps in the low bits.
    """
    sign = lax.bitcast_convert_type(values, jnp.int32) >> 24 & 0x80
    size = jnp.minimum(jnp.abs(values), _FP8_MAX)
    least = 127 - 6  # Below that exponent come the subnormals, whose steps shrink no further.
    exponent = jnp.maximum(lax.bitcast_convert_type(size, jnp.int32) >> 23, least)
    power = lax.bitcast_convert_type((exponent + 20) << 23, jnp.float32)
    steps = lax.bitcast_convert_type(size + power, jnp.int32) & 0xFF
    code = jnp.where(jnp.isnan(values), 0x7F, sign | (8 * (exponent - least) + steps))
    return code.astype(jnp.uint8)


def take(
    stored: Shaped[Array, "entries ..."], indices: Int[Array, "*indices"]
) -> Float[Array, "..."]:
    return from_storage(jnp.take(stored, indices, axis=0, mode="clip"))


def after(earlier: Shaped[Array, "..."], counts: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """The same `counts`, but known only once `earlier` is.

    XLA copies a whole cache to write to it, unless the write depends on every earlier read. It
    removes an `optimization_barrier` before it decides that.
    """
    return counts + (earlier.ravel()[0].astype(jnp.float32) > jnp.inf)
