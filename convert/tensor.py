"""Stored arrays, known by shape and dtype before any of them is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

Kind = Literal["int8", "fp8", "int4", "nvfp4", "mxfp4"]


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    view: Callable[[], np.ndarray]
    """Maps the array into memory. Only the slices that are then touched are read from disk."""
    read_slice: Callable[[tuple[slice, ...]], np.ndarray] | None = None
    """For an array that cannot be mapped, and whose `view` therefore reads it all."""
    on_device: bool = False
    """Its `view` is an array of JAX."""
    shards: tuple["Tensor", ...] = ()
    """If it is stored as several, each with some of its rows. Its `view` then copies them all."""


@dataclass(frozen=True)
class Quantized:
    """A weight of shape `[..., outputs, inputs]`, in the form that every format is brought to.

        weight[n, k] = (code[n, k] - zeros[n, g]) * scales[n, g] * gains[n, 0]

    where `g = k // group_size`. These have one row per output, so rows can be picked freely.

    | kind  | codes                            | scales                       |
    |-------|----------------------------------|------------------------------|
    | int8  | int8                             | float32, float16 or bfloat16 |
    | fp8   | uint8: the bits of an e4m3       | the same                     |
    | int4  | uint8: two nibbles, each less 8  | the same                     |
    | nvfp4 | uint8: two nibbles, each an e2m1 | uint8: the bits of an e4m3   |
    | mxfp4 | the same                         | uint8: 2 ** (scale - 127)    |

    A byte's low nibble is the even `k`. The last group may be short. `zeros` (int8, shaped like
    `scales`) and `gains` (float32) are optional. So is `order` (int32, `[..., 1, inputs]`), for
    groups in activation order: column `k` is then that of the input `order[0, k]`.
    """

    kind: Kind
    shape: tuple[int, ...]
    group_size: int
    parts: dict[str, Tensor]
    """`codes` and `scales`, and perhaps `zeros`, `gains` and `order`."""


Stored = Tensor | Quantized


def transpose(tensor: Tensor) -> Tensor:
    """With its last two axes swapped."""
    shape = (*tensor.shape[:-2], *tensor.shape[:-3:-1])
    return Tensor(
        shape, tensor.dtype, lambda: tensor.view().swapaxes(-1, -2), on_device=tensor.on_device
    )


def regroup(stored: Quantized, size: int) -> Quantized:
    """The same weight in smaller groups, whose `size` divides the present one."""
    groups = np.arange(0, stored.shape[-1], size) // stored.group_size

    def spread(tensor: Tensor) -> Tensor:
        shape = (*tensor.shape[:-1], len(groups))
        return Tensor(shape, tensor.dtype, lambda: tensor.view()[..., groups])

    parts = {n: spread(p) if n in ("scales", "zeros") else p for n, p in stored.parts.items()}
    return Quantized(stored.kind, stored.shape, size, parts)


def take_rows(stored: Stored, rows: slice | np.ndarray, axis: int) -> Stored:
    """Some of its outputs, which lie along `axis`."""
    count = len(range(stored.shape[axis])[rows] if isinstance(rows, slice) else rows)
    shape = (*stored.shape[:axis], count, *stored.shape[axis + 1 :])

    def take(tensor: Tensor) -> Tensor:
        kept = (*shape[: axis + 1], *tensor.shape[axis + 1 :])
        index = (slice(None),) * axis + (rows,)
        return Tensor(kept, tensor.dtype, lambda: tensor.view()[index], on_device=tensor.on_device)

    if isinstance(stored, Tensor):
        return take(stored)
    parts = {name: part if name == "order" else take(part) for name, part in stored.parts.items()}
    return Quantized(stored.kind, shape, stored.group_size, parts)


def stack_rows(shards: Sequence[Any]) -> Stored:
    """One weight of several that are alike, each with the next of its rows."""
    first = shards[0]
    shape = sum(shard.shape[0] for shard in shards), *first.shape[1:]
    if isinstance(first, Quantized):
        parts: dict[str, Any] = {n: stack_rows([s.parts[n] for s in shards]) for n in first.parts}
        return replace(first, shape=shape, parts=parts)
    return Tensor(
        shape, first.dtype, lambda: np.concatenate([s.view() for s in shards]), shards=tuple(shards)
    )


def halves(tensor: Tensor) -> Tensor:
    """64-bit integers as pairs of 32-bit ones, the lower first."""

    def view() -> np.ndarray:
        return np.asarray(tensor.view(), "<i8")[..., None].view("<i4")

    return Tensor((*tensor.shape, 2), np.dtype(np.int32), view)
