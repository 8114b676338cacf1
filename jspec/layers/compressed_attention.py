"""DeepSeek-V4's attention: a sliding window, and compressed entries for the whole text.

All heads share one entry for each position, which is both its key and its value. A layer may also
read an entry for each group of tokens: all of them, or those that an indexer picks.

What a compressor needs of a token lies in the window's pages, beside that token's entry. A group is
compressed from there by whichever block completes it, so a rejected draft leaves nothing to undo.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.compressor import Compressor, EntryIndexer
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear, as_ordered
from jspec.layers.norm import RMSNorm, unit_rms
from jspec.layers.rope import TrailingRope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import (
    KVPages,
    Selection,
    from_storage,
    group_by_expert,
    grouped_matmul,
    move_entries,
    to_storage,
    write_entries,
)
from jspec.pallas_kernels.attention import compression, shared
from jspec.utils.errors import SetupError


class GroupedLinear(nnx.Module):
    """A matrix for each group of heads. They are multiplied as experts that every token chooses."""

    def __init__(self, place: Placement, *, groups: int, outputs: int, inputs: int) -> None:
        self.groups = place.share(groups, "heads", "groups of attention heads")  # On this device.
        shape = groups * outputs, inputs
        self.weight = place.weight(shape, ("heads", None), indexed=True, packable=True)
        self.place = place

    def __call__(
        self, x: Float[Array, "rows width heads dim"]
    ) -> Float[Array, "rows width groups*outputs"]:
        (rows, width), count, kernels = x.shape[:2], self.groups, self.place.kernels
        x = x.astype(self.place.dtype).reshape(rows * width, count, -1)
        x, weight = as_ordered(x, self.weight.get_value(), self.place.split, None)
        stack = jax.tree.map(lambda part: part.reshape(count, -1, part.shape[-1]), weight)
        tiles = group_by_expert(jnp.tile(jnp.arange(count), (len(x), 1)), count, kernels)
        return grouped_matmul(x, stack, tiles, count, kernels).reshape(rows, width, -1)


class WindowAttention(nnx.Module):
    """The window alone."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        heads: int,
        dim: int,
        query_rank: int,
        groups: int,
        output_rank: int,
        window: int,
        rope: TrailingRope,
        eps: float,
    ) -> None:
        if heads % groups:
            raise SetupError(f"{heads} heads cannot form {groups} groups. Correct config.json.")
        self.wq_a = Linear((query_rank, embed), (None, "embed"), place)
        self.q_norm = RMSNorm(query_rank, eps, place)
        self.wq_b = Linear((heads * dim, query_rank), ("heads", None), place)
        self.wkv = Linear((dim, embed), (None, "embed"), place)
        self.kv_norm = RMSNorm(dim, eps, place)
        self.wo_a = GroupedLinear(
            place, groups=groups, outputs=output_rank, inputs=heads * dim // groups
        )
        self.wo_b = Linear((embed, groups * output_rank), ("embed", "heads"), place)
        self.attn_sink = place.exact.weight((heads,), ("heads",))
        self.inputs, self.queries = Fusion("wq_a", "wkv"), Fusion("wq_b")
        self.dim, self.window, self.rope, self.eps, self.place = dim, window, rope, eps, place
        self.reach = window  # How far back the window's pages are read.

    def init_cache(self, layout: CacheLayout) -> Any:
        return self._pages(layout.window_pages or layout.num_pages, layout.page_size)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Any
    ) -> LayerOutput:
        low, entries, *from_input = self.inputs(self, x)
        queries, *from_query = self.queries(self, self.q_norm(low))
        queries = self._rotated(
            unit_rms(queries.reshape(*x.shape[:2], -1, self.dim), self.eps), block
        )
        arrays = (
            queries,
            self._entries(entries, block),
            *self._extras(from_input, from_query, block),
        )
        mixed, cache = block.mix(self._mix, cache, *arrays)
        y = self.wo_b(self.wo_a(self.rope.undo(mixed, block.positions)), jnp.float32)
        return LayerOutput(y, cache)

    def keep_path(self, block: Block, cache: Any, path: Int[Array, "rows steps"]) -> Any:
        return move_entries(cache, *self._where(block), path, block.kernels)

    def _extras(
        self, from_input: list[Array], from_query: list[Array], block: AnyBlock
    ) -> tuple[Any, ...]:
        """What `_mix` takes of the projections that a subclass adds."""
        return ()

    def _mix(self, block: Block, cache: Any, *arrays: Any) -> tuple[Array, Any]:
        part, cache = self._slide(block, cache, *arrays)
        return part.mixed, cache

    def _slide(
        self, block: Block, pages: KVPages, queries: Array, entries: Array
    ) -> tuple[shared.Part, KVPages]:
        pages = shared.write_shared(pages, entries, *self._where(block))
        part = shared.attend_to_window(
            queries,
            pages,
            *self._where(block),
            window=self.window,
            sinks=self.attn_sink.get_value(),
            kernels=block.kernels,
            branches=block.branches,
        )
        return part, pages

    def _entries(
        self, projected: Float[Array, "rows width dim"], block: AnyBlock
    ) -> Float[Array, "rows width dim"]:
        return self._rotated(self.kv_norm(projected)[:, :, None], block)[:, :, 0]

    def _rotated(self, x: Array, block: AnyBlock) -> Float[Array, "rows width heads dim"]:
        return self.rope(x, block.positions).astype(self.place.dtype)

    def _pages(self, count: int, size: int) -> KVPages:
        widths = shared.FLAG_WIDTH, self.dim
        return KVPages(*(self.place.pages((count, size, 1, n), (None, None)) for n in widths))

    def _where(self, block: Block) -> tuple[Array, Array, Array]:
        table = block.page_table if block.window_table is None else block.window_table
        return table, block.starts, block.counts


class BlockWindowAttention(WindowAttention):
    """A block sees all of itself, and the window `remember`ed before it. It is not cached."""

    def remember(
        self, x: Float[Array, "rows width embed"], block: Block, cache: KVPages
    ) -> KVPages:
        entries = self._entries(self.inputs(self, x)[1], block)
        return shared.write_shared(cache, entries, *self._where(block))

    def _mix(self, block: Block, cache: KVPages, *arrays: Any) -> tuple[Array, KVPages]:
        (queries, entries), (table, starts, counts) = arrays, self._where(block)
        page_size, sizes = cache.keys.shape[1], jnp.minimum(starts, self.window)[:, None]
        positions = starts[:, None] - sizes + jnp.arange(self.window)[None]
        pages = jnp.take_along_axis(table, positions // page_size, 1, mode="clip")
        places = (pages * page_size + positions % page_size)[:, None]
        before = shared.attend_to_places(queries, cache, places, sizes, counts, block.kernels)
        own = shared.attend_to_own(queries, entries, jnp.ones((1, 1, entries.shape[1]), bool))
        sinks = jnp.broadcast_to(self.attn_sink.get_value(), own.lse.shape)
        return shared.merged(before, own, shared.Part(jnp.zeros_like(own.mixed), sinks)), cache


class CompressedCache(NamedTuple):
    window: KVPages
    inputs: Shaped[Array, "window_pages page_size inputs"]
    """Of the compressor, and then of the indexer's."""
    entries: KVPages
    index_keys: Shaped[Array, "pages per_page dim"] | None


class CompressedAttention(WindowAttention):
    def __init__(
        self,
        place: Placement,
        compressor: Compressor,
        indexer: EntryIndexer | None,
        **options: Any,
    ) -> None:
        super().__init__(place, **options)
        self.compressor, self.entry_indexer = compressor, indexer
        names = ["compressor.wkv", "compressor.wgate"]
        if indexer is not None:
            names += [f"entry_indexer.{name}" for name in (*names, "weights_proj")]
            self.queries = Fusion("wq_b", "entry_indexer.wq_b")
        self.inputs = Fusion("wq_a", "wkv", *names)
        self.reach = max(self.window, compressor.span)
        # Three parts of the softmax are live at once.
        self.widest = 2 * options["heads"] * self.dim // place.split.ways()

    def init_cache(self, layout: CacheLayout) -> CompressedCache:
        window, indexer = super().init_cache(layout), self.entry_indexer
        size = sum(compressor.inputs for compressor in self._compressors)
        per_page = compression.entries_per_page(layout.page_size, self.compressor.rate)
        shape = layout.num_pages, per_page
        return CompressedCache(
            window,
            replace(self.place, cache_dtype=None).pages((*window.keys.shape[:2], size), (None,)),
            self._pages(*shape),
            self.place.pages((*shape, indexer.compressor.dim), (None,)) if indexer else None,
        )

    def keep_path(
        self, block: Block, cache: CompressedCache, path: Int[Array, "rows steps"]
    ) -> CompressedCache:
        window, inputs = super().keep_path(block, cache[:2], path)
        chain = replace(block, tokens=path, branches=None)
        return self._compress(chain, cache._replace(window=window, inputs=inputs))[-1]

    @property
    def _compressors(self) -> list[Compressor]:
        return [self.compressor, *([self.entry_indexer.compressor] if self.entry_indexer else [])]

    def _extras(
        self, from_input: list[Array], from_query: list[Array], block: AnyBlock
    ) -> tuple[Any, ...]:
        """The compressors' inputs, and what the indexer asks. It needs no constant factors."""
        asked = None
        if self.entry_indexer is not None:
            (*from_input, head_weights), [queries] = from_input, from_query
            asked = self._rotated(queries.reshape(*head_weights.shape, -1), block), head_weights
        return jnp.concatenate(from_input, -1).astype(self.place.dtype), asked

    def _mix(
        self, block: Block, cache: CompressedCache, *arrays: Any
    ) -> tuple[Array, CompressedCache]:
        queries, entries, inputs, asked = arrays
        near, window = self._slide(block, cache.window, queries, entries)
        inputs = write_entries(cache.inputs, inputs, *self._where(block))
        groups, (own, *own_keys), cache = self._compress(
            block, cache._replace(window=window, inputs=inputs)
        )
        where, visible = self._entry_table(block, cache), groups.visible
        earlier = jnp.where(block.counts > 0, block.starts // where.rate, 0)
        if self.entry_indexer is None or cache.index_keys is None:
            selection = Selection(where.all_places()[:, None], earlier[:, None])
        else:
            (index_queries, head_weights), limit = asked, self.entry_indexer.limit
            among = cache.index_keys, where, earlier, own_keys[0], visible
            selection, visible = compression.select_entries(
                index_queries, head_weights, *among, limit
            )
        far = shared.attend_to_places(
            queries, cache.entries, *selection, block.counts, block.kernels
        )
        mixed = shared.merged(near, far, shared.attend_to_own(queries, own, visible))
        return mixed.astype(queries.dtype), cache

    @jax.named_scope("compress")
    def _compress(
        self, block: Block, cache: CompressedCache
    ) -> tuple[compression.Closing, list[Array], CompressedCache]:
        """The groups that the block completes, and each compressor's entries for them.

        They are rounded as the cache holds them, and written there unless the block is a tree.
        """
        (table, starts, counts), rate = self._where(block), self.compressor.rate
        sizes = {"width": block.tokens.shape[1], "rate": rate, "span": self.compressor.span}
        groups = compression.closing_groups(starts, counts, block.branches, **sizes)
        inputs, made = compression.read_members(cache.inputs, table, groups.members), []
        for compressor in self._compressors:
            own, inputs = jnp.split(inputs, [compressor.inputs], -1)
            stored = to_storage(compressor(own, groups), cache.entries.values.dtype)
            made.append(from_storage(stored).astype(self.place.dtype))
        if block.branches:
            return groups, made, cache

        is_whole = groups.ends < (starts + counts)[:, None]
        where = self._entry_table(block, cache).as_rows(groups.ends // rate, is_whole)
        new = [compression.row_each(entries) for entries in made]
        entries, keys = shared.write_shared(cache.entries, new[0], *where), cache.index_keys
        keys = None if keys is None else write_entries(keys, new[1], *where)
        return groups, made, cache._replace(entries=entries, index_keys=keys)

    def _entry_table(self, block: Block, cache: CompressedCache) -> compression.EntryTable:
        return compression.EntryTable(block.page_table, cache.inputs.shape[1], self.compressor.rate)
