import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jspec.pallas_kernels import (
    KVPages,
    block_attention,
    latent_attention,
    paged_attention,
    select_positions,
    sparse_latent_attention,
    storage_dtype,
    storage_width,
    write_pages,
)
from jspec.pallas_kernels.attention import reference


def empty_pages(kernels, shape, dims, dtype):
    """As they are held where these kernels run."""
    platform = "tpu" if "tpu" in kernels else jax.default_backend()
    storage = storage_dtype(dtype, platform)
    return KVPages(*(jnp.zeros((*shape, storage_width(dim, platform)), storage) for dim in dims))


def dense_attention(queries, keys, values, start):
    """One row in float64, with no pages: [width, heads, dim] on [length, kv_heads, dim]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = keys.repeat(group, 1), values.repeat(group, 1)
    scores = np.einsum("qhd,khd->hqk", queries, keys) * 0.3
    visible = np.arange(len(keys))[None] <= start + np.arange(len(queries))[:, None]
    return np.einsum("hqk,khd->qhd", softmax(np.where(visible, scores, -np.inf), -1), values)


@pytest.mark.parametrize(
    ("width", "heads", "kv_heads", "dim", "page_size", "dtype", "tolerance"),
    [
        (1, 4, 4, 16, 16, jnp.float32, 2e-5),
        (5, 9, 3, 64, 1, jnp.float32, 2e-5),
        (32, 8, 1, 80, 7, jnp.float32, 2e-5),
        (5, 8, 2, 128, 16, jnp.bfloat16, 3e-2),
        (32, 4, 2, 8, 128, jnp.float16, 4e-3),
    ],
)
def test_matches_dense_attention(
    request, kernels, width, heads, kv_heads, dim, page_size, dtype, tolerance
):
    if "tpu" not in kernels or (page_size % 8 == 0 and dtype != jnp.float16):
        request.getfixturevalue("no_fallback")
    rng = np.random.default_rng(0)
    starts = np.array([0, 63, 1100, 5, 128 - width], np.int32)
    counts = np.array([width, width, max(width - 2, 1), 0, width], np.int32)
    rows, length = len(starts), 1100 + width
    max_pages = -(-length // page_size)
    table = rng.permutation(rows * max_pages).reshape(rows, -1).astype(np.int32)
    queries = rng.normal(size=(rows, width, heads, dim)).astype(dtype)
    keys, values = rng.normal(size=(2, rows, length, kv_heads, dim)).astype(dtype)

    @jax.jit
    def attend(queries, keys, values):
        pages = empty_pages(kernels, (table.size, page_size, kv_heads), (dim, dim), dtype)
        # An earlier owner leaves NaN in every page, and none of it may show.
        stale, zero = jnp.full_like(keys, jnp.nan), jnp.zeros_like(starts)
        pages = write_pages(pages, stale, stale, table, zero, zero + length)
        pages = write_pages(pages, keys, values, table, zero, starts + counts)
        return paged_attention(queries, pages, table, starts, counts, scale=0.3, kernels=kernels)

    actual = np.asarray(attend(queries, keys, values), np.float64)
    for row in np.flatnonzero(counts):
        exact = (array[row].astype(np.float64) for array in (queries, keys, values))
        expected = dense_attention(*exact, starts[row])
        real = slice(counts[row])
        np.testing.assert_allclose(actual[row, real], expected[real], atol=tolerance)


@pytest.mark.parametrize("kernels", ["tpu_interpret"])
@pytest.mark.parametrize(
    ("width", "group", "kv_heads", "dim", "dtype", "window", "tolerance"),
    [
        (7, 3, 8, 128, jnp.float8_e4m3fn, 300, 2e-5),  # Four heads to a word, in two steps.
        (13, 3, 2, 256, jnp.bfloat16, None, 3e-2),  # Two lines to a head, and several tiles.
        (1, 2, 3, 128, jnp.bfloat16, None, 3e-2),  # Head by head.
    ],
)
def test_each_layout_of_a_tpus_pages(
    kernels, no_fallback, width, group, kv_heads, dim, dtype, window, tolerance
):
    rng = np.random.default_rng(0)
    starts, counts = np.int32([9, 530, 0, 31]), np.int32([0, width, 1, width])
    table = rng.permutation(4 * 17).reshape(4, 17).astype(np.int32)
    number = jnp.float32 if dtype == jnp.float8_e4m3fn else dtype
    queries = (0.3 * rng.normal(size=(4, width, kv_heads * group, dim))).astype(number)
    keys, values = rng.normal(size=(2, 4, 544, kv_heads, dim)).astype(dtype).astype(number)
    pages = empty_pages(kernels, (table.size, 32, kv_heads), (dim, dim), dtype)
    pages = jax.jit(write_pages)(pages, keys, values, table, 0 * starts, starts + counts)
    # The interpreter raises if a page is read that the row does not need.
    positions, oldest = np.arange(17)[None] * 32, starts - (window or 999) + 1
    unread = (positions >= (starts + counts)[:, None]) | (positions + 32 <= oldest[:, None])
    table[unread | (counts == 0)[:, None]] = table.size

    attend = functools.partial(paged_attention, scale=0.3, kernels=kernels, window=window)
    actual = np.asarray(jax.jit(attend)(queries, pages, table, starts, counts), float)
    for row, i in zip(*np.nonzero(np.arange(width) < counts[:, None]), strict=True):
        seen = slice(max(oldest[row] + i, 0), starts[row] + i + 1)
        exact = queries[row, i : i + 1], keys[row, seen], values[row, seen]
        expected = dense_attention(*(x.astype(float) for x in exact), 999)
        np.testing.assert_allclose(actual[row, i], expected[0], atol=tolerance)


def test_an_overflowed_value_reaches_only_the_queries_that_see_it(kernels, no_fallback):
    ones, table = jnp.ones((1, 4, 1, 16)), jnp.zeros((1, 1), jnp.int32)
    where = table, jnp.array([0]), jnp.array([4])
    pages = empty_pages(kernels, (1, 8, 1), (16, 16), jnp.float32)
    pages = write_pages(pages, ones, ones.at[0, 2].set(jnp.inf), *where)
    attend = jax.jit(functools.partial(paged_attention, scale=1.0, kernels=kernels))
    finite = np.isfinite(attend(ones, pages, *where)).all((0, 2, 3))
    assert finite.tolist() == [True, True, False, False]


def test_padding_is_never_written():
    pages = KVPages(*jnp.zeros((2, 4, 2, 1, 1)))
    new = jnp.ones((2, 3, 1, 1))
    table, starts, counts = jnp.array([[3, 1], [0, 2]]), jnp.array([1, 0]), jnp.array([2, 0])
    written = write_pages(pages, new, new, table, starts, counts)
    assert np.argwhere(written.keys[..., 0, 0]).tolist() == [[1, 0], [3, 1]]


def filled(kernels, rng, key_dim, value_dim, kv_heads=1, dtype=jnp.float32):
    """Three rows of 400 positions, in shuffled pages of 8."""
    table = rng.permutation(150).reshape(3, 50).astype(np.int32)
    keys, values = (
        rng.normal(size=(3, 400, kv_heads, d)).astype(np.float32) for d in (key_dim, value_dim)
    )
    empty = empty_pages(kernels, (150, 8, kv_heads), (key_dim, value_dim), dtype)
    where = table, np.zeros(3, np.int32), np.full(3, 400, np.int32)
    return jax.jit(write_pages)(empty, keys, values, *where), table, keys, values


STARTS, COUNTS = np.int32([0, 68, 395]), np.int32([5, 5, 3])
QUERIES = [(row, i) for row in range(3) for i in range(COUNTS[row])]


def test_a_window_and_sinks_over_an_fp8_cache(kernels, no_fallback):
    rng = np.random.default_rng(0)
    pages, table, *exact = filled(kernels, rng, 16, 16, kv_heads=2, dtype=jnp.float8_e4m3fn)
    keys, values = (x.astype(jnp.float8_e4m3fn).astype(float).repeat(2, 2) for x in exact)
    queries, sinks = np.float32(rng.normal(size=(3, 5, 4, 16))), np.float32([-9, 0, 3, 6])
    table[2, : (395 - 69) // 8] = -1  # Given back.
    attend = functools.partial(paged_attention, scale=0.3, kernels=kernels, window=70)
    actual = np.asarray(jax.jit(attend)(queries, pages, table, STARTS, COUNTS, sinks=sinks))
    for row, i in QUERIES:
        seen = slice(max(STARTS[row] + i - 69, 0), STARTS[row] + i + 1)
        scores = np.einsum("hd,khd->kh", queries[row, i], keys[row, seen]) * 0.3
        weights = softmax(np.vstack([scores, sinks]), 0)[:-1]
        expected = np.einsum("kh,khd->hd", weights, values[row, seen])
        np.testing.assert_allclose(actual[row, i], expected, atol=2e-5)


@pytest.mark.parametrize(("items", "window"), [(1, None), (4, 70)])
def test_the_reference_reads_only_the_pages_in_use(monkeypatch, items, window):
    """One item a turn is a CPU's way, and several a T4's, where a turn can span rows."""
    rng, read = np.random.default_rng(0), []
    pages, table, keys, values = filled("reference", rng, 16, 16, kv_heads=2)
    pages = pages._replace(keys=pages.keys.at[table[0]].set(jnp.nan))  # It must stay in its rows.
    sources = [0, 2, *[1] * 6, 0]
    starts, counts = np.int32([3, 395, *[390] * 5, 20, 0]), np.int32([5, 3, *[0] * 5, 5, 0])
    queries, take = np.float32(rng.normal(size=(9, 5, 4, 16))), reference.take

    def counted(part, ids):
        jax.debug.callback(lambda: read.append(ids.size))
        return take(part, ids)

    monkeypatch.setattr(reference, "take", counted)
    options = {"scale": 0.3, "window": window, "past": False, "items": items, "tokens": 32}
    attend = jax.jit(functools.partial(reference.attend_in_turns, **options))
    actual = np.asarray(attend(queries, None, pages, table[sources], starts, counts)[0])
    jax.effects_barrier()
    # Of keys and of values, four pages to an item. The rows need 1, 13 or 3, and 1.
    assert sum(read) == 2 * 4 * (8 if window else 15)
    assert np.isnan(actual[0]).all() and not actual[counts == 0].any()
    for row, i in [(1, 0), (1, 2), (7, 0), (7, 4)]:
        seen = slice(max(starts[row] + i + 1 - (window or 999), 0), starts[row] + i + 1)
        held = keys[sources[row], seen], values[sources[row], seen]
        expected = dense_attention(queries[row, i : i + 1], *held, 999)
        np.testing.assert_allclose(actual[row, i], expected[0], atol=2e-5)


@pytest.mark.parametrize("limit", [None, 70])
def test_latent_attention_dense_and_sparse(request, kernels, limit):
    if "tpu" not in kernels or limit is None:
        request.getfixturevalue("no_fallback")
    rng = np.random.default_rng(0)
    pages, table, keys, latents = filled(kernels, rng, 8, 48)
    index_pages, _, index_keys, _ = filled(kernels, np.random.default_rng(0), 16, 1)
    rope, absorbed, index_queries = (
        np.float32(rng.normal(size=(3, 5, 20, d))) for d in (8, 48, 16)
    )
    head_weights = np.float32(rng.normal(size=(3, 5, 20)))

    @jax.jit
    def attend(pages, index_keys):
        where, options = (table, STARTS, COUNTS), {"scale": 0.1, "kernels": kernels}
        if limit is None:
            return latent_attention(rope, absorbed, pages, *where, **options)
        selection = select_positions(index_queries, head_weights, index_keys, *where, limit)
        return sparse_latent_attention(rope, absorbed, pages, selection, **options)

    actual = np.asarray(attend(pages, index_pages.keys[:, :, 0]))
    for row, i in QUERIES:
        candidates = index_keys[row, : STARTS[row] + i + 1, 0].astype(float)
        merit = np.maximum(candidates @ index_queries[row, i].T, 0) @ head_weights[row, i]
        seen = np.argsort(-merit)[:limit]
        scores = rope[row, i] @ keys[row, seen, 0].T + absorbed[row, i] @ latents[row, seen, 0].T
        expected = softmax(0.1 * scores.astype(float), -1) @ latents[row, seen, 0]
        np.testing.assert_allclose(actual[row, i], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("causal", "window", "anchored"),
    [(False, None, False), (True, 70, False), (False, 3, False), (True, 9, True)],
)
def test_a_block_attends_to_what_precedes_it_and_to_itself(
    kernels, no_fallback, causal, window, anchored
):
    rng = np.random.default_rng(4)
    pages, table, keys, values = filled(kernels, rng, 16, 16, kv_heads=2)
    queries = rng.normal(size=(3, 5, 6, 16)).astype(np.float32)
    own = rng.normal(size=(2, 3, 5, 2, 16)).astype(np.float32)
    options = {"causal": causal, "window": window, "anchored": anchored}
    attend = jax.jit(functools.partial(block_attention, scale=0.3, kernels=kernels, **options))
    actual = attend(queries, *own, pages, table, STARTS, np.full(3, 5, np.int32))

    for row, i in np.ndindex(3, 5):
        start, reach = STARTS[row], window or 999
        seen = np.arange(start + (i + 1 if causal else 5))
        seen = seen[seen >= start - reach if anchored else abs(start + i - seen) < reach]
        both = (
            np.concatenate([a[row, :start], b[row]])[seen]
            for a, b in zip((keys, values), own, strict=True)
        )
        expected = dense_attention(queries[row, i : i + 1], *both, len(seen))
        np.testing.assert_allclose(actual[row, i], expected[0], atol=2e-5)
