"""Head norms, rotation and the cache write, against NumPy with complex numbers."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.pallas_kernels import Heads, KVPages, Norm, Rotation, cache_heads, from_storage
from jspec.pallas_kernels.backend import uses_triton
from jspec.pallas_kernels.storage import narrow_to_e4m3, storage_dtype, to_storage
from tests.pallas_kernels.test_norm import normalised

PAGE, WIDTH, KV_HEADS, OLD = 4, 5, 2, 0.5
TABLE = np.array([[6, 1, 4], [0, 0, 0], [5, 3, 0]], np.int32)
STARTS, COUNTS = np.array([[6, 0, 1], [5, 0, 4]], np.int32)
POSITIONS = STARTS[:, None] + np.arange(WIDTH)
E4M3 = jnp.float8_e4m3fn
CASES = {  # Query heads, their size, the dtype, the cache's, and what else is done to them.
    "plain": (2, 8, "float32", "float32", {}),
    "partial": (6, 12, "float32", "float32", {"norm": "layer", "pairs": 3, "gated": True}),
    "interleaved": (4, 10, "float32", "float32", {"pairs": 4, "interleaved": True, "norm": "rms"}),
    "bfloat16": (8, 16, "bfloat16", "bfloat16", {"norm": "rms", "pairs": 8}),
    "fp8": (4, 16, "float32", E4M3, {"pairs": 8, "scales": ((0.03, 0.5), (4.0, 0.1))}),
    "no queries": (0, 8, "float16", "float16", {"norm": "rms", "pairs": 4}),
}


def make_heads(dim, dtype, norm=None, pairs=0, interleaved=False, gated=False, scales=None):
    weights = jnp.asarray(np.random.default_rng(1).normal(size=(2, 2, dim)), dtype)
    norms = [
        norm and Norm(weight=w, bias=b if norm == "layer" else None, eps=0.1) for w, b in weights
    ]
    key_scale, value_scale = np.float32(scales) if scales else (None, None)
    return Heads(
        kv_heads=KV_HEADS,
        dim=dim,
        dtype=jnp.dtype(dtype),
        gated=gated,
        rope=Rotation(tuple(0.7**i for i in range(pairs)), 1.2, interleaved) if pairs else None,
        query_norm=norms[0],
        key_norm=norms[1],
        key_scale=key_scale,
        value_scale=value_scale,
    )


def placed(x, norm, rope):
    x = normalised(x, norm) if norm else x
    if rope is None:
        return x
    n = len(rope.frequencies)
    a, b = (np.s_[: 2 * n : 2], np.s_[1 : 2 * n : 2]) if rope.interleaved else np.s_[:n, n : 2 * n]
    angles = POSITIONS[..., None, None] * np.array(rope.frequencies)
    turned = (x[..., a] + 1j * x[..., b]) * rope.gain * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., 2 * n :]], -1)


def run(heads, vectors, cache_dtype, kernels, in_kernel=True):
    shape, storage = (
        (7, PAGE, KV_HEADS, heads.dim),
        storage_dtype(cache_dtype, jax.default_backend()),
    )
    pages = KVPages(*(to_storage(jnp.full(shape, OLD), storage) for _ in "kv"))
    inputs = heads, np.float32(vectors.reshape(3, WIDTH, -1)), pages, TABLE, STARTS, COUNTS
    traced = jax.jit(functools.partial(cache_heads, kernels=kernels)).trace(*inputs)
    assert ("pallas_call" in str(traced.jaxpr)) == (uses_triton(kernels) and in_kernel)
    queries, pages = traced.lower().compile()(*inputs)
    return [np.asarray(part, np.float64) for part in (queries, *map(from_storage, pages))]


def paged(entries):
    pages = np.full((7, PAGE, *entries.shape[2:]), OLD)
    for row, count in enumerate(COUNTS):
        for column, position in enumerate(POSITIONS[row, :count]):
            pages[TABLE[row, position // PAGE], position % PAGE] = entries[row, column]
    return pages


@pytest.fixture(params=["reference", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def kernels(request):
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_queries_come_back_and_only_real_tokens_are_stored(kernels, case):
    count, dim, dtype, cache_dtype, options = CASES[case]
    heads = make_heads(dim, dtype, **options)
    key_scale, value_scale = np.array(options.get("scales", np.ones((2, KV_HEADS))))[..., None]
    first = count * (1 + heads.gated)
    x = np.random.default_rng(0).normal(size=(3, WIDTH, first + 2 * KV_HEADS, dim))
    x = x.astype(heads.dtype).astype(np.float64)
    queries = placed(x[:, :, : first : 1 + heads.gated], heads.query_norm, heads.rope)
    queries = queries * key_scale.repeat(count // KV_HEADS, 0)
    keys = paged(placed(x[:, :, first:-KV_HEADS], heads.key_norm, heads.rope) / key_scale)
    values = paged(x[:, :, -KV_HEADS:] / value_scale)
    if cache_dtype == E4M3:
        keys, values = (part.astype(E4M3).astype(np.float64) for part in (keys, values))

    actual = run(heads, x, cache_dtype, kernels)
    for ours, expected in zip(actual, (queries, keys, values), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-5)


@pytest.mark.parametrize("cache_dtype", ["float16", E4M3])
def test_a_value_that_overflows_poisons_its_key_instead(kernels, cache_dtype):
    x = np.ones((3, WIDTH, 6, 8))
    x[2, 1, 5, 3] = 1e6
    _, keys, values = run(make_heads(8, "float16"), x, cache_dtype, kernels)
    assert np.argwhere(np.isnan(keys)).tolist() == [[5, 2, 1, 3]]
    assert np.argwhere(~(values >= OLD)).tolist() == [[5, 2, 1, 3]]
    assert values[5, 2, 1, 3] == 0


def test_a_rotation_of_another_kind_is_left_to_itself(kernels):
    class Doubling(Rotation):
        def __call__(self, x, positions):
            return 2 * x

    heads = replace(make_heads(8, "float32"), rope=Doubling((1.0,)))
    queries, *_ = run(heads, np.ones((3, WIDTH, 6, 8)), "float32", kernels, in_kernel=False)
    assert (queries == 2).all()


def test_every_sixteen_bit_number_narrows_to_the_nearest_e4m3():
    bits = np.arange(2**16).astype(np.uint16)
    values = np.concatenate([bits.view(t).astype(np.float32) for t in (np.float16, jnp.bfloat16)])
    values = np.append(values[~np.isnan(values)], np.float32("nan"))
    expected = np.clip(values, -448, 448).astype(E4M3).view(np.uint8)
    np.testing.assert_array_equal(jax.jit(narrow_to_e4m3)(values), expected)
