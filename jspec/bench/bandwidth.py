"""The device's ceilings: how fast it reads and copies its memory, and how fast it multiplies."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jspec.pallas_kernels import compiler_options, has_bfloat16, matmul
from jspec.plan.load import aligned_copy


def measure_read_bandwidth() -> float:
    """Bytes per second: the best of a sum and a matrix-vector product, far outside any cache."""
    matrix, vector = _large_matrix(), jnp.ones((1, 4096))
    summing = _seconds(lambda matrix: matrix.sum(1), matrix, repeats=30)
    return matrix.nbytes / min(summing, _seconds(matmul, vector, matrix, repeats=30))


def measure_copy_bandwidth() -> float:
    """Bytes per second, of those read and those written together."""
    matrix = _large_matrix()
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def run() -> None:
        nonlocal matrix
        for _ in range(_calls()):
            matrix = negate(matrix)
        matrix.block_until_ready()

    return 2 * matrix.nbytes * _calls() / min(timeit.repeat(run, number=1, repeat=5))


def measure_matmul_rate() -> float:
    """Operations per second, in 16 bits. The numbers are random, since zeros draw less power."""
    device = jax.local_devices()[0]
    size = 1024 if device.platform == "cpu" else 8192
    dtype = jnp.bfloat16 if has_bfloat16(device) else jnp.float16
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    return 2 * size**3 / _seconds(lambda a, b: a @ b.T, left, right, repeats=5)


def _large_matrix() -> Float[Array, "rows 4096"]:
    if jax.default_backend() != "cpu":
        return jnp.ones((2**18, 4096))
    ones = np.broadcast_to(np.float32(1), (2**16, 4096))
    return jax.device_put(aligned_copy(ones))  # Held as weights are.


def _calls() -> int:
    """Queued before each wait. A GPU would otherwise stand idle for the launch and the wait."""
    return 1 if jax.default_backend() == "cpu" else 16


def _seconds(function: Callable[..., Array], *arrays: Array, repeats: int) -> float:
    """For one call, at best."""
    program = jax.jit(function, compiler_options=compiler_options(jax.default_backend()))

    def run() -> None:
        jax.block_until_ready([program(*arrays) for _ in range(_calls())])

    return min(timeit.repeat(run, number=1, repeat=repeats)) / _calls()
