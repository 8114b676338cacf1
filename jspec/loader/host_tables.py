"""Leaves a model's n-gram tables on the host, where each pass asks for the rows that it needs.

They stay in the checkpoint's files, which are mapped into memory. Every device and engine on a host
therefore shares one copy, in the system's cache of files.
"""

import functools
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.convert import Quantized, Stored, Tensor
from jspec.pallas_kernels import Packed, unpack


class HostTable:
    """A `dummy` one is all zeros."""

    def __init__(self, stored: Stored, *, preload: bool, dummy: bool) -> None:
        self.stored, self._preload, self._dummy = stored, preload, dummy
        self._parts = stored.parts if isinstance(stored, Quantized) else {"values": stored}

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(
            np.prod(part.shape).item() * part.dtype.itemsize for part in self._parts.values()
        )

    def open(self) -> None:
        """Once its files are there. To preload them, it reads a byte of every page."""
        arrays = [shard for shards in self._shards.values() for shard in shards]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_touch, arrays * self._preload))

    def like(self, shape: tuple[int, ...]) -> dict[str, jax.ShapeDtypeStruct]:
        """Of the rows for ids of this shape."""
        return {
            name: jax.ShapeDtypeStruct((*shape, part.shape[1]), _held_as(part))
            for name, part in self._parts.items()
        }

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        found = {name: np.zeros(a.shape, a.dtype) for name, a in self.like(ids.shape).items()}
        for name, shards in self._shards.items():
            starts = np.cumsum([0, *map(len, shards[:-1])])
            owners = np.searchsorted(starts, ids, "right") - 1
            for owner in np.unique(owners):
                mine = owners == owner
                found[name][mine] = shards[owner][ids[mine] - starts[owner]]
        return found

    @functools.cached_property
    def _shards(self) -> dict[str, list[np.ndarray]]:
        parts = {} if self._dummy else self._parts
        return {n: [np.asarray(s.view()) for s in p.shards or [p]] for n, p in parts.items()}


class HostEmbedding(nnx.Module):
    """Stands in for an `Embedding`. JAX's caches outlive a plan, so it does not keep the table."""

    def __init__(self, table: HostTable) -> None:
        self.table = weakref.ref(table)

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        reference: Any = self.table
        stored, like = reference().stored, reference().like(ids.shape)
        parts = jax.pure_callback(lambda ids: reference().rows(np.asarray(ids)), like, ids)
        if isinstance(stored, Tensor):
            return jnp.asarray(parts["values"], jnp.float32)
        return unpack(Packed(**parts, kind=stored.kind, group_size=stored.group_size))


def _held_as(part: Tensor) -> np.dtype:
    return np.dtype(np.float32) if part.dtype == np.float64 else part.dtype


def _touch(shard: np.ndarray) -> None:
    shard.reshape(-1)[:: mmap.PAGESIZE // shard.itemsize].copy()
