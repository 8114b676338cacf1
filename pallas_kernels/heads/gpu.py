"""Head norms, rotation and the write to the cache in one launch, on Pallas's Triton backend.

A program takes one key head of one token: its key, its value, and the queries that read them.
Triton cannot shuffle a vector, so each number's partner in the rotation is loaded a second time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.backend import is_addressable
from jspec.pallas_kernels.heads.reference import Heads, Rotation
from jspec.pallas_kernels.norm.gpu import Launch, load, normaliser
from jspec.pallas_kernels.norm.reference import Norm
from jspec.pallas_kernels.storage import narrow_to_e4m3, to_storage

Ref = Any


class _Turn(NamedTuple):
    """A head comes out as `x[own] * cos + x[other] * sin`, or as `x[own]` where not `turned`."""

    own: Int[Array, "1 dim"]
    other: Int[Array, "1 dim"]
    cos: Float[Array, "1 dim"]
    sin: Float[Array, "1 dim"]
    turned: Array


def fits(heads: Heads, pages: KVPages) -> bool:
    """Not if an architecture has brought a norm or a rotation of its own."""
    return (
        all(isinstance(norm, Norm | None) for norm in (heads.query_norm, heads.key_norm))
        and (heads.rope is None or type(heads.rope).__call__ is Rotation.__call__)
        and all(is_addressable(part) and part.shape[-1] == heads.dim for part in pages)
    )


@functools.partial(jax.jit, static_argnames=("launch", "interpret"))
def cache_heads(
    heads: Heads,
    projected: Float[Array, "rows width outputs"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    positions: Int[Array, "rows width"] | None,
    launch: Launch,
    interpret: bool,
) -> tuple[Float[Array, "rows width heads dim"], KVPages]:
    rows, width, outputs = projected.shape
    like = jax.ShapeDtypeStruct((rows, width, heads.count_queries(outputs), heads.dim), heads.dtype)
    frequencies = heads.rope.frequencies if isinstance(heads.rope, Rotation) else None
    pages, queries = pl.pallas_call(
        _kernel,
        grid=(rows * width, heads.kv_heads),
        out_shape=(
            jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), pages),
            [like] if like.size else [],
        ),
        input_output_aliases={0: 0, 1: 1},
        compiler_params=triton.CompilerParams(num_warps=launch.warps, num_stages=1),
        interpret=interpret,
        name="cache_heads",
    )(
        pages,
        heads,
        np.array(frequencies, np.float32) if frequencies else None,
        projected.reshape(rows * width, -1, heads.dim),
        page_table,
        starts,
        counts,
        positions,
    )
    return queries[0] if queries else jnp.zeros(like.shape, like.dtype), pages


def _kernel(
    _aliased: Ref,
    heads: Ref,
    frequencies_ref: Ref,
    projected_ref: Ref,
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    positions_ref: Ref | None,
    pages: Ref,
    queries_refs: list[Ref],
) -> None:
    token, head = pl.program_id(0), pl.program_id(1)
    tokens, vectors, dim = projected_ref.shape
    width, (num_pages, page_size, kv_heads, _) = tokens // len(starts_ref), pages.keys.shape
    row, column = lax.div(token, width), lax.rem(token, width)
    place, dims = starts_ref[row] + column, jnp.arange(pl.next_power_of_2(dim))[None]
    position, inside = place if positions_ref is None else positions_ref[row, column], dims < dim
    turn = None if frequencies_ref is None else _turn(heads.rope, frequencies_ref, position, dims)

    def rounded(x: Array) -> Array:
        return x.astype(heads.dtype).astype(jnp.float32)

    def read(index: Array, columns: Array, real: Array) -> Array:
        return rounded(load(projected_ref.at[token, index, columns], real))

    def placed(index: Array, real: Array, norm: Ref) -> Array:
        x = read(index, dims if turn is None else turn.own, real)
        normalise = (lambda x, _: x) if norm is None else normaliser(norm, x, real)
        if turn is None:
            return normalise(x, dims)
        x, other = normalise(x, turn.own), normalise(read(index, turn.other, real), turn.other)
        return jnp.where(turn.turned, x * turn.cos + other * turn.sin, x)

    for queries_ref in queries_refs:
        group = queries_ref.shape[2] // kv_heads
        members = jnp.arange(pl.next_power_of_2(group))[:, None]
        index, real = head * group + members, (members < group) & inside
        queries = placed(index * (1 + heads.gated), real, heads.query_norm)
        queries = queries if heads.key_scale is None else queries * heads.key_scale[head]
        view = queries_ref.at[row, column, index, dims]
        triton.store(view, queries.astype(heads.dtype), mask=real)

    entry = jnp.minimum(lax.div(place, page_size), table_ref.shape[1] - 1)
    page = table_ref[row, entry]

    @pl.when((column < counts_ref[row]) & (page >= 0) & (page < num_pages))
    def _store() -> None:
        key = placed(vectors - 2 * kv_heads + head, inside, heads.key_norm)
        value = read(vectors - kv_heads + head, dims, inside)
        key, value = (
            rounded(x if scale is None else x / scale[head])
            for x, scale in ((key, heads.key_scale), (value, heads.value_scale))
        )
        finite = jnp.abs(value) < jnp.inf  # One that overflowed poisons its key, as `KVPages` asks.
        entries = jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)
        for ref, x in zip(pages, entries, strict=True):
            stored = narrow_to_e4m3(x) if ref.dtype == jnp.uint8 else to_storage(x, ref.dtype)
            view = ref.at[page, lax.rem(place, page_size), head, dims]
            triton.store(view, stored, mask=inside)


def _turn(rope: Rotation, frequencies_ref: Ref, position: Array, dims: Array) -> _Turn:
    pairs = len(rope.frequencies)
    turned, second = dims < 2 * pairs, (dims >= pairs).astype(jnp.int32)
    pair = dims - second * pairs
    angles = position.astype(jnp.float32) * load(frequencies_ref.at[pair], turned)
    cos, sin = jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain
    if rope.interleaved:
        own, other = jnp.where(turned, 2 * pair + second, dims), 2 * pair + 1 - second
    else:
        own, other = dims, pair + (1 - second) * pairs
    return _Turn(own, jnp.where(turned, other, dims), cos, jnp.where(second, sin, -sin), turned)
