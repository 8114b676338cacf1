"""How fast this device reads its memory: the ceiling for decoding one request."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np

from jspec.pallas_kernels import compiler_options, matmul
from jspec.plan.load import aligned_copy


def measure_read_bandwidth() -> float:
    """Bytes per second: the best of a sum and a matrix-vector product, far outside any cache."""
    platform = jax.default_backend()
    ones = np.broadcast_to(np.float32(1), (2**16 if platform == "cpu" else 2**18, 4096))
    matrix = jax.device_put(aligned_copy(ones))  # Held as weights are.
    vector = jnp.ones((1, 4096))
    options = compiler_options(platform)
    readers = (
        jax.jit(lambda matrix, _: matrix.sum(1), compiler_options=options),
        jax.jit(lambda matrix, v: matmul(v, matrix), compiler_options=options),
    )
    seconds = min(
        timeit.timeit(lambda read=read: read(matrix, vector).block_until_ready(), number=1)  # type: ignore[misc]
        for read in readers
        for _ in range(30)
    )
    return matrix.nbytes / seconds
