"""Quantises float weights as they are loaded: to the nearest code, with one scale to a row."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, cast

import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization.layout import BF16, F32, FLOATS, I8, U8
from jspec.convert.tensor import Quantized, Tensor, stack_rows

_CHUNK = 1 << 18  # Elements at a time, so that the several passes over them stay in the cache.
_THREADS = 4  # More only queue for the interpreter's lock.


def quantize(tensor: Tensor, kind: Literal["int8", "fp8"]) -> Quantized:
    """Nothing is read until a part is viewed. Each row's largest magnitude becomes 127 or 448."""
    if len(tensor.shape) not in (2, 3) or tensor.dtype not in (*FLOATS, np.dtype("float64")):
        raise CheckpointError(
            f"Cannot quantise a {tensor.dtype} tensor of shape {list(tensor.shape)} to {kind}. "
            "Use a checkpoint whose weights are matrices of floats, or leave `quantization` unset."
        )
    limit, dtype, round_ = (127, I8, _round_to_int) if kind == "int8" else (448, U8, _round_to_e4m3)

    def codes(rows: np.ndarray) -> np.ndarray:
        values = _widen(rows)
        values /= _scales(rows, limit)
        return round_(values)

    parts = {
        "codes": _map_rows(tensor, codes, tensor.shape[-1], dtype),
        "scales": _map_rows(tensor, functools.partial(_scales, limit=limit), 1, F32),
    }
    return Quantized(kind, tensor.shape, tensor.shape[-1], parts)


def _map_rows(
    tensor: Tensor, function: Callable[[np.ndarray], np.ndarray], width: int, dtype: np.dtype
) -> Tensor:
    if tensor.shards:
        return cast(
            Tensor, stack_rows([_map_rows(s, function, width, dtype) for s in tensor.shards])
        )
    *stack, outputs, inputs = tensor.shape
    shape, step = (*stack, outputs, width), max(1, _CHUNK // inputs)

    def view() -> np.ndarray:
        source, result = np.asarray(tensor.view()), np.empty(shape, dtype)
        chunks = [
            (*matrix, slice(start, start + step))
            for matrix in np.ndindex(*stack)
            for start in range(0, outputs, step)
        ]
        threads = min(_THREADS, os.cpu_count() or 1)

        def work(thread: int) -> None:
            for chunk in chunks[thread::threads]:
                result[chunk] = function(source[chunk])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        return result

    return Tensor(shape, dtype, view)


def _widen(values: np.ndarray) -> np.ndarray:
    """A float32 copy. A bfloat16 is the top half of one, and shifting is faster than casting."""
    if values.dtype != BF16:
        return values.astype(F32)
    bits = values.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(F32)


def _scales(rows: np.ndarray, limit: int) -> np.ndarray:
    # Without their sign, floats sort as their bits do, and integers compare faster.
    bits = rows.view(f"i{rows.itemsize}")
    peaks = (bits & np.iinfo(bits.dtype).max).max(axis=-1, keepdims=True)
    scales = _widen(peaks.view(rows.dtype)) / limit
    if not np.isfinite(scales).all():
        raise CheckpointError(
            "A weight holds an infinity or a NaN, so it cannot be quantised. "
            "Download the checkpoint again."
        )
    # A row of zeros, or one so small that its scale would be subnormal, becomes zeros.
    return np.where(scales < np.finfo(F32).tiny, 1, scales)


def _round_to_int(values: np.ndarray) -> np.ndarray:
    return np.rint(values, out=values)


def _round_to_e4m3(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest e4m3, ties to even, for `values` within ±448. Overwrites them.

    Between 2**e and 2**(e + 1), e4m3 steps by 2**(e - 3), and so does float32 just above
    2**(e + 20). Adding that power therefore rounds, and leaves the count of steps in the low bits.
    For 5.2: e = 2, steps are 0.5, the count is 10, and the code is 10 + 8 * (e + 6) = 74.
    """
    signs = np.signbit(values).view(U8) * np.uint8(128)
    np.abs(values, out=values)
    # Below 2**-6 come the subnormals, whose steps shrink no further.
    powers = np.maximum(values.view(np.int32), (127 - 6) << 23)
    powers &= 0xFF << 23
    powers += 20 << 23
    values += powers.view(F32)
    powers >>= 20  # Now 8 * (127 + e + 20).
    powers += values.view(np.int32)
    codes = powers.astype(U8)
    codes -= np.uint8(8 * (127 + 20 - 6) % 256)
    codes |= signs
    return codes
