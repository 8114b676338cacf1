"""The residual addition and its norm, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.pallas_kernels import Norm, add_and_norm
from jspec.pallas_kernels.backend import uses_triton


def normalised(x, norm):
    weight = np.asarray(norm.weight, np.float64) + norm.offset
    if norm.bias is None:
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.eps) * weight
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + norm.eps)
    return x * weight + np.asarray(norm.bias, np.float64)


@pytest.mark.parametrize(
    ("size", "dtype", "centred", "adds"),
    [(64, "bfloat16", False, True), (72, "float32", True, True), (5, "float32", False, False)],
)
def test_the_sum_and_its_norm(kernels, size, dtype, centred, adds):
    rng = np.random.default_rng(size)
    x, update = rng.normal(1, 1, (2, 2, 3, size)).astype(np.float32)
    weight, bias = jnp.asarray(rng.normal(size=(2, size)), dtype)
    norm = Norm(weight=weight, bias=bias if centred else None, eps=0.1, offset=1)
    traced = jax.jit(functools.partial(add_and_norm, kernels=kernels)).trace(
        *(inputs := (x, update if adds else None, norm))
    )
    assert ("pallas_call" in str(traced.jaxpr)) == uses_triton(kernels)

    total, normed = traced.lower().compile()(*inputs)
    np.testing.assert_array_equal(total, x + update * adds)
    expected = normalised(np.float64(total), norm)
    np.testing.assert_allclose(normed, expected, rtol=float(jnp.finfo(dtype).eps), atol=2e-6)
