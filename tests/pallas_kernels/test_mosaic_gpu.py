import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jspec.pallas_kernels import Branches, KVPages, attention
from jspec.pallas_kernels.attention.mosaic_gpu import CANDIDATES

INTERPRETED = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs jax 0.12.1")


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param("mosaic_gpu_interpret", marks=INTERPRETED),
        pytest.param("mosaic_gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    (
        "tiling",
        "width",
        "group",
        "kv_heads",
        "dim",
        "page_size",
        "window",
        "past",
        "dtype",
        "tolerance",
    ),
    [
        (CANDIDATES[0], 1, 4, 2, 128, 16, None, False, jnp.bfloat16, 3e-2),
        # Two tiles, and copies of 8 tokens.
        (CANDIDATES[1], 23, 3, 1, 64, 24, 70, False, jnp.float16, 4e-3),
        (CANDIDATES[2], 5, 1, 1, 256, 128, 200, True, jnp.float16, 4e-3),
    ],
)
def test_matches_dense_attention(
    monkeypatch,
    kernels,
    tiling,
    width,
    group,
    kv_heads,
    dim,
    page_size,
    window,
    past,
    dtype,
    tolerance,
):
    if kernels == "mosaic_gpu" and jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delattr(attention.gpu, "attend")
    monkeypatch.setattr(attention.mosaic_gpu, "CANDIDATES", [tiling])
    rng, length = np.random.default_rng(0), 384
    starts, counts = np.int32([0, 321, 7]), np.int32([width, max(width - 1, 1), 0])
    queries = (0.5 * rng.normal(size=(3, width, kv_heads * group, dim))).astype(dtype)
    keys, values = rng.normal(size=(2, 3, length, kv_heads, dim)).astype(dtype)

    # Keys that are not the row's are NaN. So are the values of pages that it has no need to read.
    positions, oldest = np.arange(length)[None], starts - (window or length) + 1
    ends = np.where(counts > 0, starts + (0 if past else counts), 0)
    live = (positions >= oldest[:, None]) & (positions < ends[:, None])
    keys[~live], values[~live.reshape(3, -1, page_size).any(2).repeat(page_size, 1)] = [np.nan] * 2
    table = rng.permutation(3 * length // page_size).astype(np.int32)
    pages = KVPages(
        *(x.reshape(-1, page_size, kv_heads, dim)[np.argsort(table)] for x in (keys, values))
    )

    options = {"scale": 0.3, "window": window, "kernels": kernels, "past": past}
    attend = jax.jit(functools.partial(attention.attend, **options))
    results = attend(queries, None, pages, table.reshape(3, -1), starts, counts)
    mixed, lse = (np.asarray(result, float) for result in results)
    for row, i in zip(*np.nonzero(np.arange(width) < counts[:, None]), strict=True):
        seen = slice(max(oldest[row] + i, 0), starts[row] + (0 if past else i + 1))
        held = [x[row, seen].astype(float).repeat(group, 1) for x in (keys, values)]
        if not len(held[0]):
            assert not mixed[row, i].any() and (lse[row, i] < -1e29).all()
            continue
        scores = 0.3 * np.einsum("hd,khd->kh", queries[row, i].astype(float), held[0])
        expected = np.einsum("kh,khd->hd", softmax(scores, 0), held[1])
        np.testing.assert_allclose(mixed[row, i], expected, atol=tolerance)
        np.testing.assert_allclose(lse[row, i], logsumexp(scores, 0), atol=1e-4)


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param("mosaic_gpu_interpret", marks=INTERPRETED),
        pytest.param("mosaic_gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_node_sees_only_the_window_of_its_own_path(monkeypatch, kernels):
    """Node n's parent is n // 3 - 1."""
    if kernels == "mosaic_gpu" and jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delattr(attention.gpu, "attend")
    rng, paths, start = np.random.default_rng(0), [[]], 70
    for node in range(40):
        paths.append([*paths[node // 3], node])
    above = np.array([[[node in path for node in range(40)] for path in paths]])
    queries = (0.5 * rng.normal(size=(1, 41, 2, 64))).astype(np.float16)
    keys, values = rng.normal(size=(2, 128, 64)).astype(np.float16)
    pages = KVPages(keys.reshape(8, 16, 1, 64), values.reshape(8, 16, 1, 64))
    where = np.arange(8, dtype=np.int32)[None], np.int32([start]), np.int32([41])
    attend = functools.partial(attention.paged_attention, scale=0.3, kernels=kernels, window=9)
    mixed = jax.jit(attend)(queries, pages, *where, branches=Branches(where[1] + 1, above))
    for column, path in enumerate(paths):
        seen = [*range(start + 1), *(start + 1 + node for node in path)][-9:]
        weights = softmax(0.3 * queries[0, column].astype(float) @ keys[seen].T, -1)
        np.testing.assert_allclose(mixed[0, column], weights @ values[seen], atol=4e-3)
