import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import compiler_options, matmul


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, "bits"])
@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (2, 5), (5, 131), (11, 64), (33, 131)])
def test_matches_float64(dtype, rows, outputs):
    rng, number = np.random.default_rng(0), jnp.bfloat16 if dtype == "bits" else dtype
    x, weight = (rng.normal(size=(size, 70)).astype(number) for size in (rows, outputs))
    multiply = jax.jit(matmul, compiler_options=compiler_options(jax.default_backend()))
    actual = multiply(x, weight.view(np.uint16) if dtype == "bits" else weight)
    np.testing.assert_allclose(actual, x.astype(float) @ weight.astype(float).T, atol=2e-5)


def test_the_compiler_options_keep_nan_and_accuracy():
    x = np.float32([np.nan, np.inf, *np.linspace(-80, 20, 1000)])
    options = compiler_options(jax.default_backend())
    finite, exp = jax.jit(lambda x: (jnp.isfinite(x), jnp.exp(x)), compiler_options=options)(x)
    np.testing.assert_array_equal(finite, np.isfinite(x))
    np.testing.assert_allclose(exp, np.exp(x.astype(float)), rtol=1e-5)
