import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from pallas_kernels import KVPages, paged_attention, storage_dtype, write_pages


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
def test_matches_dense_attention(kernels, width, heads, kv_heads, dim, page_size, dtype, tolerance):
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
        storage = storage_dtype(dtype, jax.default_backend())
        pages = KVPages(*jnp.zeros((2, table.size, page_size, kv_heads, dim), storage))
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


def test_an_overflowed_value_reaches_only_the_queries_that_see_it(kernels):
    ones, table = jnp.ones((1, 4, 1, 16)), jnp.zeros((1, 1), jnp.int32)
    where = table, jnp.array([0]), jnp.array([4])
    pages = write_pages(
        KVPages(*jnp.zeros((2, 1, 4, 1, 16))), ones, ones.at[0, 2].set(jnp.inf), *where
    )
    attend = jax.jit(functools.partial(paged_attention, scale=1.0, kernels=kernels))
    finite = np.isfinite(attend(ones, pages, *where)).all((0, 2, 3))
    assert finite.tolist() == [True, True, False, False]


def test_padding_is_never_written():
    pages = KVPages(*jnp.zeros((2, 4, 2, 1, 1)))
    new = jnp.ones((2, 3, 1, 1))
    table, starts, counts = jnp.array([[3, 1], [0, 2]]), jnp.array([1, 0]), jnp.array([2, 0])
    written = write_pages(pages, new, new, table, starts, counts)
    assert np.argwhere(written.keys[..., 0, 0]).tolist() == [[1, 0], [3, 1]]
