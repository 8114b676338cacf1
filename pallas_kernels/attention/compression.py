"""Compressed entries: one for each group of `rate` tokens, seen from the group's last token on.

An entry is kept in the page of that last token, so it is shared, freed and overwritten with it.
With a rate of 4 and pages of 6 tokens, each page has room for two:

    position   0 1 2 3 4 5 | 6 7 8 9 10 11
    entry            0     |   1        2

A block's queries read from pages only the entries that were complete before it. Those that it
completes itself are at hand, and may differ between the branches of a tree.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jspec.pallas_kernels.attention.branches import Branches
from jspec.pallas_kernels.attention.pages import locate, read_stored
from jspec.pallas_kernels.attention.selection import Selection
from jspec.pallas_kernels.precision import batched_einsum
from jspec.pallas_kernels.storage import from_storage, take

_QUERIES_AT_ONCE = 512  # Each has a score for every index head and entry of a step.


class Closing(NamedTuple):
    """The groups that a block may complete, in order."""

    ends: Int[Array, "rows groups"]
    """The position of each one's last token."""
    members: Int[Array, "rows groups span"]
    """The places of the tokens up to that one. Those before the text are negative."""
    visible: Bool[Array, "rows width groups"]
    """Whether it is complete, and on a query's path."""


def closing_groups(
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    branches: Branches | None,
    *,
    width: int,
    rate: int,
    span: int,
) -> Closing:
    """In a tree, any token may close a group, so each is given one."""
    back, columns = jnp.arange(1 - span, 1)[None, None], jnp.arange(width)[None]
    real = columns < counts[:, None]
    if branches is None:
        ends = (starts[:, None] // rate + 1 + jnp.arange(-(-width // rate))[None]) * rate - 1
        visible = ends[:, None] <= (starts[:, None] + columns)[..., None]
        return Closing(ends, ends[..., None] + back, visible & real[..., None])
    ends, anchors = branches.positions, width - branches.ancestors.shape[2]
    on_path = jnp.pad(branches.ancestors, ((0, 0), (0, 0), (anchors, 0)), constant_values=True)
    visible = on_path & ((ends + 1) % rate == 0)[:, None] & real[..., None]
    return Closing(ends, branches.places(ends[..., None] + back), visible)


def read_members(
    pages: Shaped[Array, "pages page_size size"],
    page_table: Int[Array, "rows max_pages"],
    members: Int[Array, "rows groups span"],
) -> Float[Array, "rows groups span size"]:
    places = members.reshape(len(members), -1).clip(0)
    held = read_stored(pages, *locate(pages, page_table, places, jnp.ones(places.shape, bool)))
    return from_storage(held).astype(jnp.float32).reshape(*members.shape, -1)


def entries_per_page(page_size: int, rate: int) -> int:
    return -(-page_size // rate)


def row_each(values: Shaped[Array, "rows n *entry"]) -> Shaped[Array, "each 1 *entry"]:
    """With a row to spare, since XLA's CPU backend copies the pages to write a lone entry."""
    flat = values.reshape(-1, 1, *values.shape[2:])
    return jnp.concatenate([flat, jnp.zeros_like(flat[:1])])


class EntryTable(NamedTuple):
    """Finds entries by their numbers. A place is counted through all the pages."""

    page_table: Int[Array, "*rows max_pages"]
    page_size: int
    rate: int

    def places(self, entries: Int[Array, "*rows n"]) -> Int[Array, "*rows n"]:
        index, offset = jnp.divmod((entries + 1) * self.rate - 1, self.page_size)
        pages = jnp.take_along_axis(self.page_table, index, -1, mode="clip")
        return pages * entries_per_page(self.page_size, self.rate) + offset // self.rate

    def as_rows(
        self, entries: Int[Array, "rows n"], wanted: Bool[Array, "rows n"]
    ) -> tuple[Int[Array, "each 1"], Int[Array, " each"], Int[Array, " each"]]:
        """The page table, starts and counts for writing them, as `row_each` lays them out."""
        per_page = entries_per_page(self.page_size, self.rate)
        pages, offsets = jnp.divmod(self.places(entries), per_page)
        return row_each(pages), row_each(offsets)[:, 0], row_each(wanted.astype(jnp.int32))[:, 0]

    def all_places(self) -> Int[Array, "rows entries"]:
        count = -(-self.page_table.shape[1] * self.page_size // self.rate)
        return self.places(jnp.arange(count)[None])


def select_entries(
    queries: Float[Array, "rows width heads dim"],
    head_weights: Float[Array, "rows width heads"],
    keys: Shaped[Array, "pages per_page dim"],
    table: EntryTable,
    earlier: Int[Array, " rows"],
    own_keys: Float[Array, "rows groups dim"],
    visible: Bool[Array, "rows width groups"],
    limit: int,
) -> tuple[Selection, Bool[Array, "rows width groups"]]:
    """Each query's `limit` entries of most weight * relu(q . k), and the first of any that tie.

    Gives those among the `earlier` ones in pages, and those among the block's own.
    """
    keys, (rows, width) = keys.reshape(-1, keys.shape[-1]), queries.shape[:2]
    batch = min(max(_QUERIES_AT_ONCE // width, 1), rows)
    # Each step sorts. With few queries there is room for longer steps, and so for fewer.
    stride = limit * min(max(_QUERIES_AT_ONCE // (batch * width), 1), 8)

    def select(row: tuple[Array, ...]) -> tuple[Selection, Array]:
        queries, head_weights, pages, earlier, own_keys, visible = row
        places = table._replace(page_table=pages).places

        def best(so_far: _Ranking, keys: Array, ids: Array, seen: Array) -> _Ranking:
            scores = jax.nn.relu(batched_einsum("whd,td->wht", queries, keys.astype(queries.dtype)))
            scores = jnp.where(seen, (scores * head_weights[..., None]).sum(1), -jnp.inf)
            scores, kept = lax.top_k(jnp.hstack([so_far.scores, scores]), limit)
            ids = jnp.hstack([so_far.places, jnp.tile(ids, (width, 1))])
            return _Ranking(scores, jnp.take_along_axis(ids, kept, 1))

        def step(index: Array, so_far: _Ranking) -> _Ranking:
            entries = index * stride + jnp.arange(stride)
            held = take(keys, ids := places(entries))[:, : queries.shape[-1]]
            return best(so_far, held, ids, (entries < earlier)[None])

        # Within the limit they are all selected, with no scoring.
        needed = jnp.where(earlier + visible.sum(1).max() > limit, -(-earlier // stride), 0)
        first = jnp.tile(places(jnp.arange(limit)), (width, 1))
        ranked = lax.fori_loop(0, needed, step, _Ranking(jnp.full(first.shape, -jnp.inf), first))
        # The block's own entries have no places yet. Any that are taken displace the last of those.
        own = -1 - jnp.arange(len(own_keys))
        final = best(ranked, own_keys, own, visible).places
        taken = visible & (final[..., None] == own[None, None]).any(1)
        return Selection(ranked.places, jnp.minimum(earlier, limit - taken.sum(1))), taken

    by_row = queries, head_weights, table.page_table, earlier, own_keys, visible
    return lax.map(select, by_row, batch_size=batch)


class _Ranking(NamedTuple):
    """The best first."""

    scores: Float[Array, "width limit"]
    places: Int[Array, "width limit"]
