"""Every way to tile attention, and rows as wide as prefill's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jspec.pallas_kernels import (
    KVPages,
    block_attention,
    paged_attention,
    select_positions,
    sparse_latent_attention,
)
from jspec.pallas_kernels.attention import gpu
from jspec.pallas_kernels.attention.problem import Attention, attend_with
from jspec.pallas_kernels.tuning import XLA, Choices, choosing, name_of

KERNELS = ["interpret", "tpu_interpret", pytest.param("pallas", marks=pytest.mark.gpu)]


def example(kernels, rows, width, latent=False):
    """Of three query heads and one key head."""
    dim = 128 if "tpu" in kernels else 24
    shape = {"heads": 3, "kv_heads": 1, "key_dim": dim, "value_dim": dim, "page_size": 64}
    batch = {"rows": rows, "width": width, "context": 256}
    problem = Attention(kernels, *["float32"] * 2, **shape, **batch, latent=latent, mosaic=False)
    return problem, jax.tree.map(np.array, jax.jit(problem.example)(jax.random.key(0)))


def dense(queries, latent_queries, pages, table, seen, scale):
    """For one row, in float64. `seen[query, position]` says which are attended to."""
    keys, values = (part[table].reshape(-1, part.shape[-1]).astype(float) for part in pages)
    scores = queries @ keys.T + (0 if latent_queries is None else latent_queries @ values.T)
    return softmax(np.where(seen[:, None], scale * scores, -np.inf), -1) @ values


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
def test_scores_are_soft_capped(kernels):
    problem, (queries, _, pages, table, starts, counts) = example(kernels, 1, 1)
    options = {"scale": 0.2, "kernels": kernels, "cap": 0.7}
    attend = jax.jit(functools.partial(attend_with, problem.candidates()[0], **options))
    actual, _ = attend(queries, None, pages, table, starts, counts)
    keys, values = (p[table[0]].reshape(-1, p.shape[-1])[: starts[0] + 1] for p in pages)
    expected = softmax(0.7 * np.tanh(queries[0, 0] @ keys.T * 0.2 / 0.7), -1) @ values
    np.testing.assert_allclose(actual[0, 0], expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("width", "latent", "window"),
    [(128, False, 150), pytest.param(2, True, None, marks=pytest.mark.extended)],
)
def test_every_candidate_matches_dense_attention(kernels, width, latent, window):
    problem, (*queries, pages, table, starts, _) = example(kernels, 3, width, latent)
    counts = np.int32([width, 0, width // 2 + 1])
    assert len(problem.candidates()) > 3
    for candidate in problem.candidates():
        attend = functools.partial(
            attend_with, candidate, scale=0.2, kernels=kernels, window=window
        )
        actual = np.asarray(jax.jit(attend)(*queries, pages, table, starts, counts)[0])
        assert np.isfinite(actual).all()  # Padding too, which the rest of a layer goes on to read.
        for row in 0, 2:
            behind = np.subtract.outer(
                starts[row] + np.arange(width), np.arange(table[0].size * 64)
            )
            own = (None if part is None else part[row] for part in queries)
            seen = (behind >= 0) & (behind < (window or 999))
            expected, real = dense(*own, pages, table[row], seen, 0.2), slice(counts[row])
            np.testing.assert_allclose(actual[row, real], expected[real], atol=2e-5)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("kernels", KERNELS)
def test_a_block_of_128_attends_to_its_past_and_itself(kernels):
    _, (queries, _, pages, table, starts, counts) = example(kernels, 1, 128)
    cached = (part[table[0]].reshape(1, -1, *part.shape[2:]) for part in pages)
    own = [part[:, starts[0] :][:, :128] for part in cached]
    attend = functools.partial(block_attention, scale=0.2, kernels=kernels, causal=False)
    actual = jax.jit(attend)(queries, *own, pages, table, starts, counts)
    seen = np.arange(table.size * 64)[None] < starts[0] + 128
    expected = dense(queries[0], None, pages, table[0], seen, 0.2)
    np.testing.assert_allclose(actual[0], expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("kernels", ["reference", *KERNELS[::2]])
def test_each_of_128_queries_reads_its_own_selection(kernels):
    _, (*queries, pages, table, starts, counts) = example(kernels, 1, 128, latent=True)

    @jax.jit
    def attend(pages):
        weights, where = jnp.ones((1, 128, 3)), (table, starts, counts)
        selection = select_positions(queries[0], weights, pages.keys[:, :, 0], *where, 16)
        return sparse_latent_attention(*queries, pages, selection, scale=0.2, kernels=kernels)

    keys = pages.keys[table[0]].reshape(-1, 24).astype(float)
    merit = np.maximum(queries[0][0] @ keys.T, 0).sum(1)
    merit[np.arange(len(keys))[None] > starts[0] + np.arange(128)[:, None]] = -1
    seen = merit >= np.sort(merit)[:, -16, None]
    expected = dense(*(part[0] for part in queries), pages, table[0], seen, 0.2)
    np.testing.assert_allclose(attend(pages)[0], expected, atol=2e-5)


def test_the_winner_is_what_runs():
    pages = KVPages(*[jax.ShapeDtypeStruct((64, 16, 8, 128), jnp.bfloat16)] * 2)
    queries = jax.ShapeDtypeStruct((1, 128, 32, 128), jnp.bfloat16)
    where = np.zeros((1, 64), np.int32), np.int32([0]), np.int32([128])
    attend = jax.jit(functools.partial(paged_attention, scale=1, kernels="pallas"))

    def traced(choices):
        with choosing(choices):
            return str(attend.trace(queries, pages, *where).jaxpr)

    untuned = Choices()
    assert "grid=(8, 4, 4)" in traced(untuned)  # 32 positions to a tile.
    [problem] = untuned.asked
    whole = gpu.Tiling(128, 64, warps=8, programs=8, splits=1)
    unsplit = traced(Choices({problem.name: name_of(whole)}))
    assert "grid=(8, 4, 1)" in unsplit and unsplit.count("pallas_call") == 1
    assert "pallas_call" not in traced(Choices({problem.name: name_of(XLA)}))
    result = jax.eval_shape(
        lambda key: problem.run(whole, *problem.example(key)), jax.random.key(0)
    )
    assert result == queries
