"""What a forward pass is told about its tokens and its cache."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.pallas_kernels import Branches, Kernels, Selection
from jspec.pallas_kernels.storage import after


@dataclass(frozen=True)
class CacheLayout:
    """The sizes that caches are allocated by. Pages count tokens, so all layers share page ids."""

    num_pages: int
    page_size: int
    num_slots: int
    """How many sequences can run at once. Each keeps one slot for as long as it runs."""
    window_pages: int = 0
    """A second pool, for layers with a sliding window. Without one, they use the first."""
    rewind: int = 0
    """A block may start this many positions before the end of its sequence's last one."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    """A run of consecutive tokens in each row.

    With `starts=[7, 0]`, `counts=[3, 1]` and a width of 4, row 0 holds positions 7 to 9 and row 1
    holds position 0. The rest is padding, which is computed but never cached. A sequence
    may fill several adjacent rows, in order, all but the last of them completely.
    """

    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    kernels: Kernels = field(metadata={"static": True})
    slots: Int[Array, " rows"] | None = None
    window_table: Int[Array, "rows max_pages"] | None = None
    """The page table for the window pool. Pages behind the window are gone from it."""
    selection: Selection | None = None
    """The positions that sparse attention is to read, if an earlier layer has chosen them."""
    is_prefill: bool = field(default=False, metadata={"static": True})
    branches: Branches | None = None
    """If the tokens form a tree. Their places in the cache are consecutive all the same."""
    layer_input: Float[Array, "rows width size"] | None = None
    """What the model gives this layer beside the residual stream: see `Model.layer_inputs`."""
    adapters: Int[Array, " rows"] | None = None
    """Each row's LoRA adapter, counted from 1, if the engine has room for any."""

    @property
    def token_adapters(self) -> Int[Array, "rows width"] | None:
        if self.adapters is None:
            return None
        return jnp.broadcast_to(self.adapters[:, None], self.tokens.shape)

    @property
    def positions(self) -> Int[Array, "rows width"]:
        if self.branches:
            return self.branches.positions
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])[None]

    @property
    def real(self) -> Bool[Array, "rows width"]:
        return jnp.arange(self.tokens.shape[1])[None] < self.counts[:, None]

    @property
    def extent(self) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        """Where each row's sequence starts and ends in this block, over all the rows it fills."""
        assert self.slots is not None
        same = (self.slots[:, None] == self.slots[None]) & (self.counts > 0)[None]
        ends = self.starts + self.counts
        return (
            jnp.where(same, self.starts[None], self.starts[:, None]).min(1),
            jnp.where(same, ends[None], ends[:, None]).max(1),
        )

    def without(self, rows: Bool[Array, " rows"], num_slots: int) -> Self:
        """With those rows turned into padding."""
        assert self.slots is not None
        slots = jnp.where(rows, num_slots, self.slots)
        return replace(self, slots=slots, counts=jnp.where(rows, 0, self.counts))

    def mix(
        self, mixer: Callable[..., tuple[PyTree, PyTree]], cache: PyTree, *arrays: PyTree
    ) -> tuple[PyTree, PyTree]:
        """`mixer(block, cache, *arrays)`: the part of a layer that looks across positions.

        It takes and gives arrays of shape `[rows, width, ...]`, and also gives the new cache.
        """
        return mixer(self, cache, *arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedBlock:
    """The tokens of several blocks in one row, without their padding, to share a pass.

    Most of a layer treats each token alone, and so reads its weights once for all of them. Only
    `mix` sees the blocks again, one after another, each with the kernel that suits its shape.
    """

    parts: tuple[Block, ...]
    places: tuple[Int[Array, "rows width"], ...]
    """Where each part's tokens are in the row. Its padding points past the end."""
    sources: Int[Array, " size"]
    """The other way: an index into the parts, flattened and joined."""
    selection: Selection | None = None
    layer_input: Float[Array, "1 size inputs"] | None = None

    @classmethod
    def of(cls, parts: tuple[Block, ...], size: int) -> Self:
        """Together, the parts must have no more than `size` tokens."""
        real = jnp.concatenate([part.real.ravel() for part in parts])
        flat = jnp.where(real, jnp.cumsum(real) - 1, size)
        ends = itertools.accumulate(part.tokens.size for part in parts)
        places = tuple(
            flat[end - part.tokens.size : end].reshape(part.tokens.shape)
            for part, end in zip(parts, ends, strict=True)
        )
        sources = jnp.full(size, len(real)).at[flat].set(jnp.arange(len(real)), mode="drop")
        return cls(parts, places, sources)

    @property
    def kernels(self) -> Kernels:
        return self.parts[0].kernels

    @property
    def tokens(self) -> Int[Array, "1 size"]:
        return self.pack([part.tokens for part in self.parts])

    @property
    def positions(self) -> Int[Array, "1 size"]:
        return self.pack([part.positions for part in self.parts])

    @property
    def token_adapters(self) -> Int[Array, "1 size"] | None:
        return self.pack([part.token_adapters for part in self.parts])

    @property
    def real(self) -> Bool[Array, "1 size"]:
        return self.sources[None] < sum(part.tokens.size for part in self.parts)

    def pack(self, by_part: list[PyTree]) -> PyTree:
        """From `[rows, width, ...]` for each part to `[1, size, ...]`, padded with zeros."""

        def pack(*arrays: Array) -> Array:
            joined = jnp.concatenate([a.reshape(-1, *a.shape[2:]) for a in arrays])
            return joined.at[self.sources[None]].get(mode="fill", fill_value=0)

        return jax.tree.map(pack, *by_part)

    def unpack(self, packed: PyTree) -> list[PyTree]:
        def take(places: Array, array: Array) -> Array:
            return array[0].at[places].get(mode="fill", fill_value=0)

        return [jax.tree.map(functools.partial(take, places), packed) for places in self.places]

    def mix(
        self, mixer: Callable[..., tuple[PyTree, PyTree]], cache: PyTree, *arrays: PyTree
    ) -> tuple[PyTree, PyTree]:
        """In order, so a sequence that one part begins can go on in the next."""
        results: list[PyTree] = []
        for part, (selection, own) in zip(
            self.parts, self.unpack((self.selection, arrays)), strict=True
        ):
            if results:  # Even beside kernels, an indexer reads its cache in plain JAX.
                part = replace(part, counts=after(jax.tree.leaves(results[-1])[0], part.counts))
            result, cache = mixer(replace(part, selection=selection), cache, *own)
            results.append(result)
        return self.pack(results), cache


AnyBlock = Block | PackedBlock


class LayerOutput(NamedTuple):
    """What a layer, or the part of it that mixes positions, makes of a block."""

    x: Float[Array, "rows width embed"]
    cache: PyTree
    selection: Selection | None = None
    """For the next layer's block, if that layer shares it."""
