"""Projections that read one input, and so can be one product.

A layer declares its projections one by one, under their names in checkpoints, and a `Fusion` of
them. When weights are planned, those that are held alike become one matrix. Each device's part of
it is that device's part of every member, end to end. With one key head on two devices:

    device 0    q0 k v
    device 1    q1 k v

A module whose weights are never planned, such as one in training, keeps them apart.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jspec.layers.lora import Chosen
from jspec.layers.weight import Weight
from jspec.pallas_kernels import is_addressable


class Member(NamedTuple):
    """One of the parameters that a joined one is made of."""

    name: str
    """Within the layer."""
    outputs: int
    """On each device."""
    copied: tuple[str, ...]
    """The mesh axes that divide the joined parameter, but not this one."""

    def within(self, joined: ShapeDtypeStruct, axis: int) -> ShapeDtypeStruct:
        """The array that it would be by itself."""
        spec, shape = list(joined.sharding.spec), list(joined.shape)
        dividing = tuple(name for name in _mesh_axes(joined, axis) if name not in self.copied)
        spec[axis] = dividing or None
        shape[axis] = self.outputs * math.prod(joined.sharding.mesh.shape[n] for n in dividing)
        sharding = joined.sharding.update(spec=PartitionSpec(*spec))
        return joined.update(shape=tuple(shape), sharding=sharding)


class Joined(nnx.Module):
    """The parameters of the projections `names`, which no longer have their own."""

    def __init__(self, names: Sequence[str], projections: Sequence[Any]) -> None:
        self.names = tuple(names)
        self.weight = _join(
            {f"{n}.weight": p.weight for n, p in zip(names, projections, strict=True)}
        )
        biases = {f"{n}.bias": p.bias for n, p in zip(names, projections, strict=True)}
        self.bias = None if projections[0].bias is None else _join(biases)

    def split(self, y: Float[Array, "*batch outputs"]) -> dict[str, Array]:
        *ends, _ = itertools.accumulate(member.outputs for member in self.weight.members)
        return dict(zip(self.names, jnp.split(y, ends, -1), strict=True))


class Fusion(nnx.Module):
    """`names` are attributes of the layer that holds this, perhaps dotted ones.

    Each is a projection: it has a `weight`, a `bias`, a `place`, and a method
    `multiply(weight, bias, x, ...)`, as `Linear` has. The layer uses them only through this.
    """

    def __init__(self, *names: str) -> None:
        self.names = names
        self.joined = nnx.List[Joined]()

    def __call__(self, layer: nnx.Module, x: Array, *rest: Any) -> tuple[Array, ...]:
        """Each projection's result, in float32."""
        results: dict[str, Array] = {}
        for joined in self.joined:
            results |= joined.split(_multiply(layer, joined.names[0], joined, x, *rest))
        for name in self.names:
            if name not in results:
                results[name] = _multiply(layer, name, attrgetter(name)(layer), x, *rest)
        return tuple(results[name] for name in self.names)

    def whole(self, layer: nnx.Module, x: Array, *rest: Any) -> Float[Array, "*batch outputs"]:
        """The results end to end. A kernel reads this, since slicing for it would be a launch."""
        if self.joined and self.joined[0].names == self.names:
            return _multiply(layer, self.names[0], self.joined[0], x, *rest)
        return jnp.concatenate(self(layer, x, *rest), -1)

    def join(self, layer: nnx.Module) -> None:
        """Once each weight has the form in which it will be held, and before it has a value."""
        alike: dict[Hashable, dict[str, Any]] = {}
        for name in self.names:
            projection = attrgetter(name)(layer)
            # Weights in activation order have each their own, which only their values show.
            if getattr(projection.weight.get_value(), "order", None) is None:
                alike.setdefault(_form(projection), {})[name] = projection
        for group in alike.values():
            joined = Joined(list(group), list(group.values()))
            arrays = jax.tree.leaves(joined.weight)
            if len(group) > 1 and all(is_addressable(_on_one_device(a)) for a in arrays):
                self.joined.append(joined)
                for projection in group.values():
                    del projection.weight, projection.bias


def fuse(module: nnx.Module) -> None:
    """Join what every `Fusion` in it can."""
    for _, layer in list(nnx.iter_modules(module)):
        for fusion in [value for value in vars(layer).values() if isinstance(value, Fusion)]:
            fusion.join(layer)


def declared_names(name: str, weight: Weight) -> list[str]:
    """What the parameter of this dotted name was declared as: itself, or its members."""
    layer = name.split(".")[:-4]  # Less the fusion, its list, the index and "weight" or "bias".
    return [".".join([*layer, member.name]) for member in weight.members] or [name]


def output_axis(weight: Weight) -> int:
    return int(weight.axes[0] == "experts")


@functools.cache
def member_arrays(
    like: ShapeDtypeStruct, members: tuple[Member, ...], axis: int
) -> list[ShapeDtypeStruct]:
    """What each would be by itself. A parameter that was never joined is its own only member."""
    return [member.within(like, axis) for member in members] or [like]


def join_members(
    arrays: Sequence[Any], like: ShapeDtypeStruct, members: tuple[Member, ...], axis: int
) -> Array:
    """A parameter's array from its members', with which it shares no memory."""
    return _joiner(like, members, axis)(*arrays)


def split_members(array: Array, members: tuple[Member, ...], axis: int) -> list[Array]:
    """The other way."""
    like = ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    return _splitter(like, members, axis)(array)


@functools.cache
def _joiner(like: ShapeDtypeStruct, members: tuple[Member, ...], axis: int) -> Any:
    def join(*arrays: Array) -> Array:
        bits = [array.view(f"u{array.itemsize}") for array in arrays]  # A CPU would widen numbers.
        return jnp.concatenate(bits, axis).view(like.dtype).copy()

    on_each = jax.shard_map(
        join,
        mesh=like.sharding.mesh,
        in_specs=tuple(own.sharding.spec for own in member_arrays(like, members, axis)),
        out_specs=like.sharding.spec,
        check_vma=False,
    )
    return jax.jit(on_each, out_shardings=like.sharding)


@functools.cache
def _splitter(like: ShapeDtypeStruct, members: tuple[Member, ...], axis: int) -> Any:
    *ends, _ = itertools.accumulate(member.outputs for member in members)
    shardings = [own.sharding for own in member_arrays(like, members, axis)]
    on_each = jax.shard_map(
        lambda array: jnp.split(array, ends, axis),
        mesh=like.sharding.mesh,
        in_specs=like.sharding.spec,
        out_specs=[sharding.spec for sharding in shardings],
        check_vma=False,
    )
    return jax.jit(on_each, out_shardings=shardings)


def _multiply(layer: nnx.Module, name: str, holder: Any, *arguments: Any) -> Array:
    y = attrgetter(name)(layer).multiply(holder.weight, holder.bias, *arguments)
    names = holder.names if isinstance(holder, Joined) else [name]
    adapters: list[Any] = [getattr(attrgetter(own)(layer), "lora", None) for own in names]
    if not isinstance(adapters[0], Chosen):
        return y
    return y + jnp.concatenate([adapter(*arguments) for adapter in adapters], -1)


def _form(projection: Any) -> Hashable:
    """All that must agree: everything but the number of outputs, and how they are divided."""
    axis = output_axis(projection.weight)
    arrays, packing = jax.tree.flatten(projection.weight.get_value())
    others = [
        (a.dtype, a.shape[:axis], a.shape[axis + 1 :], _mesh_axes(a, a.ndim - 1)) for a in arrays
    ]
    return type(projection).multiply, projection.place, projection.bias is None, packing, *others


def _join(weights: dict[str, Weight]) -> Weight:
    axis = output_axis(next(iter(weights.values())))
    firsts = {name: jax.tree.leaves(weight)[0] for name, weight in weights.items()}
    finest = max(firsts, key=lambda name: len(_mesh_axes(firsts[name], axis)))
    dividing = _mesh_axes(firsts[finest], axis)
    members = tuple(
        Member(
            name,
            _on_one_device(first).shape[axis],
            tuple(n for n in dividing if n not in _mesh_axes(first, axis)),
        )
        for name, first in firsts.items()
    )
    whole, like = Member("", sum(member.outputs for member in members), ()), weights[finest]
    value = jax.tree.map(lambda array: whole.within(array, axis), like.get_value())
    return Weight(
        value, axes=like.axes, packable=like.packable, stored_shape=value.shape, members=members
    )


def _mesh_axes(array: ShapeDtypeStruct, axis: int) -> tuple[str, ...]:
    names = array.sharding.spec[axis]
    return (names,) if isinstance(names, str) else names or ()


def _on_one_device(array: ShapeDtypeStruct) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
