"""Carries out a plan: reads the values of its modules. The plan itself keeps only shapes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.convert import Quantized, Stored, Tensor
from jspec.drafters import Drafter
from jspec.layers import Weight
from jspec.layers.fusion import (
    declared_names,
    join_members,
    member_arrays,
    output_axis,
    split_members,
)
from jspec.loader.random_weights import random_weight
from jspec.loader.weight_mapping import ParameterTensors, parameters
from jspec.loader.weights import Weights
from jspec.models import Model, StoredModule
from jspec.pallas_kernels import Packed, unpack
from jspec.plan.memory import size_of
from jspec.plan.plan import Plan
from jspec.utils.console import progress
from jspec.utils.problems import as_setup_error

_ALIGNMENT = 64
_READERS, _THREADED_BYTES = 8, 2**22

Stages = Sequence[Sequence[Tensor]]
"""For each stage that has its own values: one tensor, or one for each expert."""


class Modules(NamedTuple):
    target: Model
    drafter: Drafter


def load_weights(plan: Plan, target: Model | None = None) -> Modules:
    """Copies of the plan's modules, with values. A loaded `target` is taken as it is.

    Host memory holds one parameter at a time.
    """
    parts: list[tuple[StoredModule, Weights]] = [(plan.target, plan.weights)] * (target is None)
    if plan.drafting.module is not None and plan.drafting.weights is not None:
        parts.append((plan.drafting.module, plan.drafting.weights))
    loaded: dict[int, Any] = {}
    try:
        with as_setup_error(), jax.set_mesh(None):
            for weight, value in _values(parts):
                loaded[id(weight)] = weight.replace(value)
    except BaseException:
        for array in jax.tree.leaves(loaded):  # A notebook keeps the traceback, and so these.
            array.delete()
        raise
    return jax.tree.map(
        lambda weight: loaded.get(id(weight), weight),
        Modules(plan.target if target is None else target, plan.drafting.drafter),
        is_leaf=lambda part: isinstance(part, Weight),
    )


def _values(parts: list[tuple[StoredModule, Weights]]) -> Iterator[tuple[Weight, Array | Packed]]:
    for _, weights in parts:
        weights.fetch()
    total = sum(size_of(module) for module, _ in parts)
    with progress("Loading", total=total, unit="B", unit_scale=True) as bar:
        for module, weights in parts:
            for name, weight in parameters(module).items():
                if weights.checkpoint is None:
                    yield weight, random_weight(name, weight)
                else:
                    stored = [weights.by_parameter[n] for n in declared_names(name, weight)]
                    yield weight, read_weight(stored, weight)
                bar.update(size_of(weight))


def read_weight(
    stored: Sequence[tuple[ParameterTensors, ...] | None], weight: Weight, old: Any = None
) -> Array | Packed:
    """`stored` has an entry for each declared parameter that `weight` holds. None keeps `old`'s."""

    def place(like: jax.ShapeDtypeStruct, pick: Callable[[Any], Tensor], old: Any) -> Array:
        tensors = [[list(map(pick, pieces)) for pieces in stages or ()] for stages in stored]
        axis = output_axis(weight)
        members = list(zip(tensors, member_arrays(like, weight.members, axis), strict=True))
        if all(tensors) and not any(map(_is_on_device, tensors)):
            return _place(members, like, axis)
        arrays = [old] * len(members) if all(tensors) else split_members(old, weight.members, axis)
        for index, (stages, own) in enumerate(members):
            if _is_on_device(stages):
                arrays[index] = _move(stages, own)
            elif stages:
                arrays[index] = _place([(stages, own)], own, axis)
        return join_members(arrays, like, weight.members, axis)

    if not isinstance(like := weight.get_value(), Packed):
        return place(like, _as_floats, old)
    arrays: dict[str, Any] = {
        name: place(part, functools.partial(_packed_part, name), getattr(old, name, None))
        for name, part in vars(like).items()
        if isinstance(part, jax.ShapeDtypeStruct)
    }
    return replace(like, **arrays)


def _is_on_device(stages: Stages) -> bool:
    return any(tensor.on_device for tensors in stages for tensor in tensors)


def _move(stages: Stages, like: jax.ShapeDtypeStruct) -> Array:
    """From device to device. The result may be the trainer's own array, which it may donate."""
    shape, dtype = (like.shape[0] // len(stages), *like.shape[1:]), _number_type(like)

    def of_stage(tensors: Sequence[Tensor]) -> Array:
        if not tensors:
            return jnp.zeros(shape, dtype)
        views = (tensor.view() for tensor in tensors)
        arrays = [
            view if isinstance(view, Array) and view.dtype == dtype else jnp.asarray(view, dtype)
            for view in views
        ]
        array = arrays[0] if arrays[0].ndim == like.ndim else jnp.stack(arrays)
        padding = [(0, size - filled) for size, filled in zip(shape, array.shape, strict=True)]
        return array if array.shape == shape else jnp.pad(array, padding)

    first, *rest = map(of_stage, stages)
    array = jnp.concatenate([first, *rest]) if rest else first
    is_there = array.sharding.is_equivalent_to(like.sharding, like.ndim)
    return array if is_there else jax.device_put(array, like.sharding)  # Slow even if it is there.


def _packed_part(name: str, stored: Quantized) -> Tensor:
    return stored.parts[name]


def _as_floats(stored: Stored) -> Tensor:
    """For the few weights that a checkpoint may quantise, but that are used unpacked."""
    if isinstance(stored, Tensor):
        return stored

    def view() -> np.ndarray:
        parts: dict[str, Any] = {name: part.view() for name, part in stored.parts.items()}
        return np.asarray(_unpack(Packed(**parts, kind=stored.kind, group_size=stored.group_size)))

    return Tensor(stored.shape, np.dtype(np.float32), view)


_unpack = jax.jit(unpack)


def _place(
    members: Sequence[tuple[Stages, jax.ShapeDtypeStruct]], like: jax.ShapeDtypeStruct, axis: int
) -> Array:
    """An array whose part on each device is that device's part of each member, along `axis`.

    Only the slices that this host's devices hold are read.
    """
    indices = like.sharding.addressable_devices_indices_map(like.shape)
    shards: dict[tuple[int, ...], np.ndarray] = {}
    copies: dict[int, tuple[Tensor, list[Any]]] = {}  # For each tensor: into where, from where.
    ends = np.cumsum([own.sharding.shard_shape(own.shape)[axis] for _, own in members])
    for corner, device in {_corner(index): device for device, index in indices.items()}.items():
        shard = shards[corner] = _aligned(like.sharding.shard_shape(like.shape), _number_type(like))
        for (stages, own), target in zip(members, np.split(shard, ends[:-1], axis), strict=True):
            for tensor, *copy in _copies(stages, own, device, target):
                copies.setdefault(id(tensor), (tensor, []))[1].append(copy)

    def fill(tensor: Tensor, targets: list[Any]) -> None:
        read = tensor.read_slice or tensor.view().__getitem__  # Viewed once: it may be repacked.
        for target, index in targets:
            np.copyto(target, read(index), "unsafe")

    with ThreadPoolExecutor(_READERS) as pool:  # A small matrix is copied before a thread starts.
        is_large = like.size * like.dtype.itemsize > _THREADED_BYTES and len(copies) > 1
        list((pool.map if is_large else map)(lambda job: fill(*job), copies.values()))
    array = jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: shards[_corner(index)].view(like.dtype)
    )
    return array.block_until_ready()


def _copies(
    stages: Stages, like: jax.ShapeDtypeStruct, device: Any, shard: np.ndarray
) -> list[tuple[Tensor, np.ndarray, tuple[slice, ...]]]:
    """Each tensor that fills some of a device's `shard`, where, and from which of its slices."""
    index = like.sharding.devices_indices_map(like.shape)[device]
    stage, start = divmod(index[0].start or 0, like.shape[0] // len(stages))
    tensors = stages[stage]
    if tensors and len(tensors[0].shape) == like.ndim:
        copies, filled = [], 0
        for piece in tensors[0].shards or tensors[:1]:
            rows = slice(max(start, 0), min(start + len(shard), piece.shape[0]))
            if (count := rows.stop - rows.start) > 0:
                copies.append((piece, shard[filled : filled + count], (rows, *index[1:])))
                filled += count
            start -= piece.shape[0]
    else:
        copies = [(t, shard[i], index[1:]) for i, t in enumerate(tensors[start:][: len(shard)])]
        filled = len(copies)
    shard[filled:] = 0  # The padding of a vocabulary, or a slot that this stage skips.
    return copies


def _corner(index: Any) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def _number_type(like: jax.ShapeDtypeStruct) -> np.dtype:
    return np.dtype(jnp.bfloat16 if like.dtype == np.uint16 else like.dtype)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that JAX's CPU backend adopts as it is, huge pages from NumPy's allocator included."""
    size = int(np.prod(shape)) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned_copy(values: np.ndarray) -> np.ndarray:
    copy = _aligned(values.shape, values.dtype)
    np.copyto(copy, values)
    return copy
