import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jspec.pallas_kernels import Packed, compiler_options, group_by_expert, grouped_matmul, matmul
from jspec.pallas_kernels.matmul import cpu, reference

pytestmark = pytest.mark.as_shipped("optimised")  # Or a CPU would use XLA's product throughout.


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


def packed(kind, shape, group_size, rng):
    """Random codes and scales, and their values by ml_dtypes' reading of the formats."""
    groups = (*shape[:-1], -(-shape[-1] // group_size))
    codes = rng.integers(0, 16 if "4" in kind else 256, shape, np.uint8)
    parts, scales = {}, rng.uniform(0.5, 1, groups).astype(np.float32)
    if kind == "int4":
        parts["zeros"] = rng.integers(-8, 8, groups, np.int8)
        values = codes - 8.0 - parts["zeros"].repeat(group_size, -1)[..., : shape[-1]]
        stored = scales = scales.astype(np.float16)
    elif kind == "int8":
        values = codes = codes.view(np.int8)
        scales = (scales / 16).astype(jnp.bfloat16)
        stored = scales.view(np.uint16)
    elif kind == "fp8":
        codes[codes & 127 == 127] = 1
        values = codes.view(ml_dtypes.float8_e4m3fn)
        stored = scales = scales / 64
    else:
        values = codes.view(ml_dtypes.float4_e2m1fn)
        scales = scales.astype(
            ml_dtypes.float8_e4m3fn if kind == "nvfp4" else ml_dtypes.float8_e8m0fnu
        )
        stored = scales.view(np.uint8)
    values = values.astype(float) * scales.astype(float).repeat(group_size, -1)[..., : shape[-1]]
    if kind == "nvfp4":
        parts["gains"] = rng.random((*shape[:-1], 1), np.float32)
        values *= parts["gains"]
    if "4" in kind:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return Packed(codes=codes, scales=stored, **parts, kind=kind, group_size=group_size), values


def compiled(function):
    return jax.jit(function, compiler_options=compiler_options(jax.default_backend()))


@pytest.mark.parametrize(
    ("kind", "inputs", "group_size"),
    [
        ("int8", 70, 70),
        ("fp8", 200, 128),
        ("int4", 288, 96),
        ("nvfp4", 160, 16),
        ("mxfp4", 256, 32),
    ],
)
def test_packed_weights_match_float64(request, kernels, kind, inputs, group_size):
    if "tpu" not in kernels or inputs % 256 == 0:
        request.getfixturevalue("no_fallback")
    rng = np.random.default_rng(0)
    weight, values = packed(kind, (37, inputs), group_size, rng)
    batches = [rng.normal(size=(rows, inputs)).astype(np.float32) for rows in (2, 19)]
    products = compiled(lambda w, xs: [matmul(x, w, kernels) for x in xs])(weight, batches)
    for x, product in zip(batches, products, strict=True):
        np.testing.assert_allclose(product, x @ values.T, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "rows", "shape", "group_size"),
    [("int8", 3, (515, 128), 128), ("int8", 3, (3, 1152), 1152), ("fp8", 259, (9, 1280), 128)],
)
def test_a_matrix_of_several_blocks(kernels, no_fallback, kind, rows, shape, group_size):
    rng = np.random.default_rng(0)
    weight, values = packed(kind, shape, group_size, rng)
    x = (0.3 * rng.normal(size=(rows, shape[1]))).astype(np.float32)
    product = compiled(lambda x, weight: matmul(x, weight, kernels))(x, weight)
    np.testing.assert_allclose(product, x @ values.T, atol=2e-4)


@pytest.mark.parametrize(
    ("tokens", "experts", "kind", "fan_out"),
    [(1, 5, None, 3), (5, 40, "int4", 1), (70, 6, None, 1), (40, 3, "nvfp4", 3)],
)
def test_grouped_products_read_only_the_chosen_experts(
    kernels, no_fallback, tokens, experts, kind, fan_out
):
    rng, inputs = np.random.default_rng(0), 256 if "tpu" in kernels else 48
    weights, values = packed(kind or "int8", (experts, 37, inputs), 16, rng)
    chosen = np.array([rng.permutation(experts + 1)[:3] for _ in range(tokens)], np.int32)
    if kind is None:
        weights = np.float32(values)
        weights[np.setdiff1d(range(experts), chosen)] = np.nan
    x = rng.normal(size=(tokens, 3 // fan_out, inputs)).astype(np.float32)

    def multiply(x, weights, chosen):
        groups = group_by_expert(chosen, experts, kernels)
        return grouped_matmul(x, weights, groups, 3, kernels), groups

    products, groups = compiled(multiply)(x, weights, chosen)
    real = chosen < experts
    expected = (values[chosen % experts] @ x[..., None])[..., 0]
    np.testing.assert_allclose(np.asarray(products)[real], expected[real], atol=1e-4)
    assert groups.used == np.ceil(np.bincount(chosen[real]) / groups.members.shape[1]).sum()


@pytest.mark.parametrize("outputs", [5, 4500])
@pytest.mark.parametrize(
    ("held", "only_avx2"), [(np.uint16, False), (np.uint16, True), (jnp.bfloat16, True)]
)
def test_many_rows_never_widen_a_matrix_whole(monkeypatch, outputs, held, only_avx2):
    monkeypatch.setattr(cpu, "_ONLY_AVX2", only_avx2)
    monkeypatch.setattr(cpu, "_MOST_BAND", 2**18)
    rng = np.random.default_rng(outputs)
    x, table = (rng.normal(size=(n, 256)).astype(jnp.bfloat16) for n in (17, outputs))
    options = compiler_options(jax.default_backend())
    program = jax.jit(lambda *both: cpu.multiply(*both), compiler_options=options)
    compiled = program.lower(x, table.view(held)).compile()
    expected = x.astype(np.float64) @ table.astype(np.float64).T
    np.testing.assert_allclose(compiled(x, table.view(held)), expected, atol=1e-3)
    if outputs > 2048 and jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes


@pytest.mark.parametrize("multiply", [cpu.multiply, reference._dot])
def test_the_reference_never_unpacks_a_matrix_whole(monkeypatch, multiply):
    monkeypatch.setattr(reference, "_BAND_SIZE", 2**18)
    monkeypatch.setattr(cpu, "_MOST_BAND", 2**18)
    rng = np.random.default_rng(0)
    weight, values = packed("int4", (4099, 256), 32, rng)
    x = rng.normal(size=(17, 256)).astype(np.float32)
    program = jax.jit(multiply).lower(x, weight).compile()
    np.testing.assert_allclose(program(x, weight), x @ values.T, atol=5e-4)
    assert program.memory_analysis().temp_size_in_bytes < 4 * values.size


@pytest.mark.parametrize(("kind", "inputs"), [("int4", 96), ("nvfp4", 96), ("fp8", 70)])
def test_the_accelerators_reference_sums_a_single_row(kind, inputs):
    rng = np.random.default_rng(0)
    weight, values = packed(kind, (5, inputs), 16, rng)
    x = rng.normal(size=(1, inputs)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(reference._dot)(x, weight), x @ values.T, atol=2e-4)
