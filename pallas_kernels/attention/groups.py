"""Sparse attention that selects whole groups of consecutive positions, by one key for each group.

The cache has an entry for each position. A group's last holds the key of the whole group, and the
others hold what it was pooled from. With groups of four:

    position    0   1   2   3      4   5
    entry       a   b   c   abcd   e   f

So a rejected draft leaves nothing to undo, and each of a tree's paths pools its own groups.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jspec.pallas_kernels.attention.branches import Branches
from jspec.pallas_kernels.attention.pages import write_entries
from jspec.pallas_kernels.attention.selection import QUERIES_AT_ONCE, Selection
from jspec.pallas_kernels.precision import batched_einsum
from jspec.pallas_kernels.storage import from_storage

Where = tuple[Int[Array, "rows max_pages"], Int[Array, " rows"], Int[Array, " rows"]]
"""A block's page table, starts and counts."""
_STEP = 4  # So many times as many groups as are kept are scored at once.


def pool_groups(
    cache: Shaped[Array, "pages page_size dim"],
    entries: Float[Array, "rows width dim"],
    where: Where,
    group: int,
    pool: Callable[[Float[Array, "rows width group dim"], Int[Array, "rows width"]], Array],
    branches: Branches | None = None,
) -> Shaped[Array, "pages page_size dim"]:
    """Cache a block's entries. `pool` makes a key of a group's entries and its first position."""
    positions = _positions(where, entries.shape[1], branches)
    members = (positions[..., None] + jnp.arange(1 - group, 1)[None, None]).clip(0)
    cache = write_entries(cache, entries, *where)
    # Read out whole, or XLA would copy the pages to read them as it writes.
    held = lax.optimization_barrier(_read(cache, _places(cache, where[0], members, branches)))
    held = held[..., : entries.shape[-1]]
    is_last = (positions % group == group - 1)[..., None]
    keys = jnp.where(is_last, pool(held, members[..., 0]), held[:, :, -1])
    return write_entries(cache, keys, *where)


def select_groups(
    queries: Float[Array, "rows width heads dim"],
    cache: Shaped[Array, "pages page_size dim"],
    where: Where,
    group: int,
    limit: int,
    branches: Branches | None = None,
    head_weights: Float[Array, "rows width heads"] | None = None,
) -> Selection:
    """For each query, the `limit` whole groups with the highest sum of relu(q . k) over the heads,
    and then the positions of its own unfinished group. Ties go to the earlier group.

    With `head_weights`, that sum is weighted.
    """
    (page_table, _, counts), (rows, width, _, dim) = where, queries.shape
    positions = _positions(where, width, branches)
    lengths = jnp.where(jnp.arange(width)[None] < counts[:, None], positions + 1, 0)
    whole, step_groups = lengths // group, _STEP * limit
    common = jnp.minimum(whole, branches.shared[:, None] // group) if branches else whole

    def scored(subscripts: str, queries: Array, weights: Array | None, places: Array) -> Array:
        keys = _read(cache, places)[..., :dim].astype(queries.dtype)
        scores = jax.nn.relu(batched_einsum(subscripts, queries, keys))
        return (scores if weights is None else scores * weights[..., None]).sum(-2)

    def best_of(*candidates: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, groups = (jnp.concatenate(parts, -1) for parts in zip(*candidates, strict=True))
        scores, kept = lax.top_k(scores, limit)
        return scores, jnp.take_along_axis(groups, kept, -1)

    def select(row: tuple[Array, ...]) -> tuple[Array, Array]:
        queries, weights, table, common, needed = row

        def step(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            groups = index * step_groups + jnp.arange(step_groups)[None]
            [[places]] = _places(cache, table[None], (groups[None] + 1) * group - 1, None)
            scores = scored("whd,td->wht", queries, weights, places)
            scores = jnp.where(groups < common[:, None], scores, -jnp.inf)
            return best_of(best, (scores, jnp.broadcast_to(groups, scores.shape)))

        nothing = jnp.full((width, limit), -jnp.inf), jnp.zeros((width, limit), jnp.int32)
        return lax.fori_loop(0, needed, step, nothing)

    # A context within the limit is selected whole, with no scoring.
    needed = jnp.where(whole.max(1) > limit, -(-common.max(1) // step_groups), 0)
    batch = min(max(QUERIES_AT_ONCE // width, 1), rows)
    best = lax.map(select, (queries, head_weights, page_table, common, needed), batch_size=batch)
    if branches:  # The groups that end within the tree differ from path to path.
        groups = (
            common[..., None] + jnp.arange(-(-branches.ancestors.shape[2] // group))[None, None]
        )
        places = _places(cache, page_table, (groups + 1) * group - 1, branches)
        scores = scored("rwhd,rwtd->rwht", queries, head_weights, places)
        best = best_of(best, (jnp.where(groups < whole[..., None], scores, -jnp.inf), groups))

    ranked = jnp.concatenate([best[1], whole[..., None]], -1)
    groups = jnp.where(whole[..., None] > limit, ranked, jnp.arange(limit + 1)[None, None])
    chosen = groups[..., None] * group + jnp.arange(group)[None, None, None]
    places = _places(cache, page_table, chosen.reshape(rows, width, -1), branches)
    return Selection(places, jnp.minimum(whole, limit) * group + lengths % group)


def _positions(where: Where, width: int, branches: Branches | None) -> Int[Array, "rows width"]:
    return branches.positions if branches else where[1][:, None] + jnp.arange(width)[None]


def _places(
    cache: Shaped[Array, "pages page_size dim"],
    page_table: Int[Array, "rows max_pages"],
    positions: Int[Array, "rows width n"],
    branches: Branches | None,
) -> Int[Array, "rows width n"]:
    """Those positions of each token's path, as a `Selection` gives them."""
    index, offset = jnp.divmod(
        branches.places(positions) if branches else positions, cache.shape[1]
    )
    pages = jnp.take_along_axis(page_table[:, None], index, -1, mode="clip")
    return pages * cache.shape[1] + offset


def _read(
    cache: Shaped[Array, "pages page_size dim"], places: Int[Array, "*places"]
) -> Float[Array, "*places dim"]:
    return from_storage(cache.at[jnp.divmod(places, cache.shape[1])].get(mode="clip"))
