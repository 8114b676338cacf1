"""Quantised weights, as they are held on the device."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int8, Shaped

from jspec.pallas_kernels.storage import from_storage, widen_float


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Packed:
    """`weight[n, k] = (code[n, k] - zeros[n, g]) * scales[n, g] * gains[n, 0]`, for k in group g.

    `kind` is int8, fp8 (e4m3), int4, nvfp4 or mxfp4 (both e2m1). Four-bit codes lie two to a byte,
    the even `k` in the low nibble. Scales are held as `storage` says, but mxfp4's are exponents.
    With an `order`, column `k` is that of the input `order[0, k]`.
    """

    codes: Shaped[Array, "*experts outputs bytes"]
    scales: Shaped[Array, "*experts outputs groups"]
    zeros: Int8[Array, "*experts outputs groups"] | None = None
    gains: Float[Array, "*experts outputs 1"] | None = None
    order: Int[Array, "*experts 1 inputs"] | None = None
    kind: str = field(metadata={"static": True})
    group_size: int = field(metadata={"static": True})

    @property
    def codes_per_byte(self) -> int:
        return codes_per_byte(self.kind)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.codes_per_byte)


Matrix = Array | Packed


def codes_per_byte(kind: str) -> int:
    return 2 if kind.endswith("4") else 1


def decode_codes(codes: Shaped[Array, "*shape"], kind: str) -> list[Float[Array, "*shape"]]:
    """One plane of values for each code in a byte: the even inputs, then the odd ones."""
    if kind == "int8":
        return [codes.astype(jnp.float32)]
    if kind == "fp8":
        return [widen_float(codes, 4, 3)]
    nibbles = codes & 15, codes >> 4
    if kind == "int4":
        return [nibble.astype(jnp.int32).astype(jnp.float32) - 8 for nibble in nibbles]
    return [widen_float(nibble, 2, 1) for nibble in nibbles]


def decode_scales(scales: Shaped[Array, "*shape"], kind: str) -> Float[Array, "*shape"]:
    if kind == "mxfp4":
        return lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    return from_storage(scales).astype(jnp.float32)


def unpack(weight: Matrix) -> Float[Array, "*experts outputs inputs"]:
    """The weight's values. Those of a packed one are float32."""
    if not isinstance(weight, Packed):
        return from_storage(weight)

    def per_input(per_group: Array) -> Array:
        return jnp.repeat(per_group, weight.group_size, -1)[..., : weight.shape[-1]]

    values = jnp.stack(decode_codes(weight.codes, weight.kind), -1).reshape(weight.shape)
    if weight.zeros is not None:
        values -= per_input(weight.zeros)
    scales = decode_scales(weight.scales, weight.kind)
    values *= per_input(scales if weight.gains is None else scales * weight.gains)
    if weight.order is None:
        return values
    return jnp.take_along_axis(values, weight.order.argsort(-1), -1)


def unpack_planes(weight: Matrix) -> list[Float[Array, "outputs ..."]]:
    """The weight's values in float32, laid out for a sum that unpacks them in registers.

    Of n planes, each has every nth input. A scale stays fixed along the innermost axis.
    """
    if not isinstance(weight, Packed) or weight.shape[1] % weight.group_size:
        return [unpack(weight).astype(jnp.float32)]
    planes = decode_codes(weight.codes.reshape(*weight.scales.shape, -1), weight.kind)
    if weight.zeros is not None:
        planes = [plane - weight.zeros[..., None] for plane in planes]
    scales = decode_scales(weight.scales, weight.kind)
    scales = scales if weight.gains is None else scales * weight.gains
    return [plane * scales[..., None] for plane in planes]
