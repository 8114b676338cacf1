"""How fast each attention kernel reads the cache: `python -m jspec.bench.attention`.

The heads are Qwen3-8B's, in bfloat16 where the device has it, and the pages are shuffled.
"""

import argparse
import sys
import timeit
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jspec.bench.bandwidth import measure_read_bandwidth
from jspec.pallas_kernels import (
    Kernels,
    KVPages,
    compiler_options,
    has_bfloat16,
    has_mosaic_gpu,
    has_pallas,
    paged_attention,
    storage_dtype,
    to_storage,
)

_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_TOLERANCE = 3e-2  # Against the reference, in 16 bits.


def available_kernels(device: Any) -> dict[str, Kernels]:
    """By the value of the engine's `kernels` option that selects them. The reference is first."""
    kernels: dict[str, Kernels] = {"reference": "reference"}
    if device.platform == "tpu":
        kernels["pallas"] = "tpu"
    if has_pallas(device):
        kernels["pallas"] = "pallas"
    if has_mosaic_gpu(device):
        kernels["mosaic_gpu"] = "mosaic_gpu"
    return kernels


def measure_attention(rows: int, tokens: int, width: int) -> dict[str, float]:
    """Bytes of cache read per second, for `width` queries at the end of each row's `tokens`."""
    device = jax.local_devices()[0]
    dtype = jnp.bfloat16 if has_bfloat16(device) else jnp.float16
    storage, num_pages = storage_dtype(dtype, device.platform), rows * -(-tokens // _PAGE_SIZE)
    keys = jax.random.split(jax.random.key(0), 3)
    shape = num_pages, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM
    pages = KVPages(*(to_storage(jax.random.normal(k, shape, dtype), storage) for k in keys[:2]))
    queries = jax.random.normal(keys[2], (rows, width, _HEADS, _HEAD_DIM), dtype)
    table = np.random.default_rng(0).permutation(num_pages).reshape(rows, -1).astype(np.int32)
    where = jnp.asarray(table), jnp.full(rows, tokens - width), jnp.full(rows, width)
    calls = 2 if device.platform == "cpu" else 32  # In one launch, whose own cost then vanishes.

    def repeat(queries: Array, pages: KVPages, where: Any, kernels: Kernels) -> Array:
        def attend(_: Array, last: Array) -> Array:
            chained = queries + last / 8  # Each call waits for the one before.
            return paged_attention(chained, pages, *where, scale=0.3, kernels=kernels)

        return lax.fori_loop(0, calls, attend, jnp.zeros_like(queries))

    program = jax.jit(repeat, static_argnums=3, compiler_options=compiler_options(device.platform))
    rates, expected = {}, None
    for name, kernels in available_kernels(device).items():

        def run(kernels: Kernels = kernels) -> Array:
            return program(queries, pages, where, kernels).block_until_ready()

        actual = np.asarray(run(), np.float32)
        expected = actual if expected is None else expected
        if not np.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise RuntimeError(f"The {name} kernel disagrees with the reference.")
        seconds = min(timeit.repeat(run, number=1, repeat=5)) / calls
        rates[name] = 2 * rows * tokens * _KV_HEADS * _HEAD_DIM * storage.itemsize / seconds
    return rates


def main(arguments: Sequence[str] = ()) -> None:
    device = jax.local_devices()[0]
    rows, tokens = (4, 512) if device.platform == "cpu" else (32, 4096)
    parser = argparse.ArgumentParser("python -m jspec.bench.attention", description=__doc__)
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--tokens", type=int, default=tokens, help="in each row")
    parser.add_argument("--width", type=int, default=1, help="queries in each row")
    size = parser.parse_args(arguments)
    if size.rows < 1 or not 1 <= size.width <= size.tokens:
        parser.error("--rows and --width must be at least 1, and --tokens at least --width.")

    rates = measure_attention(size.rows, size.tokens, size.width)
    bandwidth = measure_read_bandwidth()
    print(
        f"Paged attention on {device.device_kind}, which reads {bandwidth / 1e9:,.0f} GB/s: "
        f"{size.rows} rows of {size.tokens:,} tokens, {size.width} at a time."
    )
    for name, rate in rates.items():
        print(f"  {name:<11}{rate / 1e9:>8,.1f} GB/s {rate / bandwidth:>5.0%} of bandwidth")
    print(f'The fastest is kernels="{max(rates, key=rates.__getitem__)}".')


if __name__ == "__main__":
    main(sys.argv[1:])
