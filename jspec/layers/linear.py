"""Weight matrices: multiplied, or looked up by row."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.layers.lora import Chosen, LowRank
from jspec.layers.weight import Placement, Weight
from jspec.pallas_kernels import Packed, matmul, take, unpack
from jspec.sharding import Axes, Sharding


def as_ordered(
    x: Float[Array, "*batch inputs"],
    weight: Array | Packed,
    split: Sharding,
    inputs: str | None,
    experts: Int[Array, "*batch"] | None = None,
) -> tuple[Float[Array, "*batch inputs"], Array | Packed]:
    """Operands for a kernel, if the weight's columns are sorted by group: `x` is sorted alike.

    A device's columns may then be those of any device's inputs.
    """
    if not isinstance(weight, Packed) or weight.order is None:
        return x, weight
    x = split.gather(x) if split.ways(inputs) > 1 else x
    if experts is None:
        x = jnp.take(x, weight.order[0], -1, mode="clip")
    else:
        x = jnp.take_along_axis(x, take(weight.order[:, 0], experts), -1, mode="clip")
    return x, replace(weight, order=None)


class Linear(nnx.Module):
    """`shape` and `axes` are in the weight's own order: outputs, then inputs."""

    lora: LowRank | Chosen | None = None

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        place: Placement,
        *,
        bias: bool = False,
        packable: bool = True,
    ) -> None:
        self.weight = place.weight(shape, axes, packable=packable)
        self.bias = place.weight(shape[:1], axes[:1]) if bias else None
        self.place, self.inputs = place, axes[1]

    def __call__(
        self, x: Float[Array, "*batch inputs"], dtype: DTypeLike | None = None
    ) -> Float[Array, "*batch outputs"]:
        """The result has the model's dtype, unless `dtype` is given."""
        y, split = self.partial(x), self.place.split
        return (split.sum(y) if split.ways(self.inputs) > 1 else y).astype(
            dtype or self.place.dtype
        )

    def partial(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """This device's term of the result, if the inputs are divided. The first has the bias."""
        y = self.multiply(self.weight, self.bias, x)
        return y + self.lora(x) if isinstance(self.lora, Chosen) else y

    def multiply(
        self, weight: Weight, bias: Weight | None, x: Float[Array, "*batch inputs"]
    ) -> Float[Array, "*batch outputs"]:
        """`partial` with these parameters, which may be a `Fusion`'s."""
        x, place = x.astype(self.place.dtype), self.place
        y = matmul(*as_ordered(x, weight.get_value(), place.split, self.inputs), place.kernels)
        if bias is None:
            return y
        first = self.place.split.index(self.inputs) == 0
        return y + jnp.broadcast_to(bias.get_value() * first, y.shape)


class Embedding(nnx.Module):
    def __init__(
        self, shape: tuple[int, int], axes: Axes, place: Placement, *, packable: bool = False
    ) -> None:
        self.weight = place.weight(shape, axes, indexed=True, packable=packable)
        self.place, self.size, self.axis = place, shape[0], axes[0]

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        """Rows in float32. An id past the table gives the last row."""
        table, split = self.weight.get_value(), self.place.split

        def rows(ids: Array) -> Array:
            held = jax.tree.map(lambda part: jnp.take(part, ids, axis=0, mode="clip"), table)
            return unpack(held).astype(jnp.float32)

        if split.ways(self.axis) == 1:
            return rows(ids)
        owner, row = jnp.divmod(jnp.clip(ids, 0, self.size - 1), table.shape[0])
        mine = (owner == split.index(self.axis))[..., None]
        return split.sum(jnp.where(mine, rows(row), 0))

    def attend(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        """Use this device's part of the table as a tied output head."""
        return matmul(x.astype(self.place.dtype), self.weight.get_value())
