"""Each node of a tree gets what it would get as the end of a chain along its own path."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jspec.pallas_kernels import (
    Branches,
    latent_attention,
    move_entries,
    paged_attention,
    select_positions,
    sparse_latent_attention,
)
from tests.pallas_kernels.test_attention import dense_attention, filled
from tests.trees import ancestors, path_to, random_parents

NODES = 40  # More than one word of bits.
STARTS, COUNTS = np.int32([0, 130, 68]), np.int32([NODES + 1, NODES + 1, 7])


def forest(rng):
    """And for each real query, the places that it follows, its own included."""
    parents = [random_parents(rng, NODES, 9) for _ in STARTS]
    above = np.pad([ancestors(own) for own in parents], ((0, 0), (1, 0), (0, 0)))
    seen = {
        (row, i): [*range(start + 1), *(start + 1 + n for n in path_to(i - 1, parents[row]))]
        for row, start in enumerate(STARTS)
        for i in range(COUNTS[row])
    }
    return Branches(STARTS + 1, above), seen


@pytest.mark.parametrize("window", [None, 3])
def test_paged_attention(kernels, no_fallback, window):
    rng = np.random.default_rng(0)
    (pages, table, keys, values), (branches, seen) = filled(kernels, rng, 16, 16, 2), forest(rng)
    queries = np.float32(rng.normal(size=(3, NODES + 1, 6, 16)))

    def attend(pages, branches):
        options = {"scale": 0.3, "kernels": kernels, "window": window, "branches": branches}
        return paged_attention(queries, pages, table, STARTS, COUNTS, **options)

    actual = np.asarray(jax.jit(attend)(pages, branches))
    for (row, i), places in seen.items():
        held = (part[row, places[-(window or 999) :]] for part in (keys, values))
        expected = dense_attention(queries[row, i : i + 1], *held, 999)
        np.testing.assert_allclose(actual[row, i], expected[0], atol=2e-5)


@pytest.mark.parametrize(
    ("kernels", "limit"),
    [("interpret", None), ("tpu_interpret", None), ("reference", 5), ("reference", 80)],
)
def test_latent_attention_dense_and_sparse(kernels, limit):
    """With a limit of 80, two rows are selected whole, and one is scored."""
    rng = np.random.default_rng(0)
    (pages, table, keys, latents), (branches, seen) = filled(kernels, rng, 8, 48), forest(rng)
    index_pages, _, index_keys, _ = filled(kernels, np.random.default_rng(0), 16, 1)
    shapes = (20, 8), (20, 48), (20, 16), (20,)
    rope, absorbed, asked, weights = (np.float32(rng.normal(size=(3, 41, *s))) for s in shapes)

    def attend(pages, index_keys, branches):
        where, options = (table, STARTS, COUNTS), {"scale": 0.1, "kernels": kernels}
        if limit is None:
            return latent_attention(rope, absorbed, pages, *where, **options, branches=branches)
        selection = select_positions(asked, weights, index_keys, *where, limit, branches)
        return sparse_latent_attention(rope, absorbed, pages, selection, **options)

    actual = np.asarray(jax.jit(attend)(pages, index_pages.keys[:, :, 0], branches))
    for (row, i), places in seen.items():
        merit = np.maximum(index_keys[row, places, 0] @ asked[row, i].T, 0) @ weights[row, i]
        read = np.array(places)[np.argsort(-merit)[:limit]]
        scores = rope[row, i] @ keys[row, read, 0].T + absorbed[row, i] @ latents[row, read, 0].T
        expected = softmax(0.1 * scores.astype(float), -1) @ latents[row, read, 0]
        np.testing.assert_allclose(actual[row, i], expected, atol=2e-5)


def test_a_path_moves_and_nothing_else_does(kernels):
    rng = np.random.default_rng(0)
    cache = [rng.integers(0, 255, (12, 4, *entry), np.uint8) for entry in [(3, 200), (7,)]]
    table, starts, counts = (
        np.int32(rng.permutation(12).reshape(3, 4)),
        np.int32([3, 0, 1]),
        [4, 2, 0],
    )
    path = np.int32([[0, 2, 3, 9], [0, 5, 6, 7], [0, 4, 4, 4]])
    moved = jax.jit(move_entries, static_argnums=5)(
        cache, table, starts, np.int32(counts), path, kernels
    )
    for before, after in zip(cache, moved, strict=True):
        expected = before[table].reshape(3, 16, -1)
        for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
            expected[row, start : start + count] = expected[row, start + path[row, :count]]
        np.testing.assert_array_equal(np.asarray(after)[table].reshape(3, 16, -1), expected)
