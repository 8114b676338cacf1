"""Integers packed into words, lowest bits first. Files are little-endian, as hosts are."""

from collections.abc import Iterator

import numpy as np

_BAND = 128  # Rows transposed at a time. A whole matrix at once misses the cache on every element.


def bands(rows: int) -> Iterator[slice]:
    return (slice(start, start + _BAND) for start in range(0, rows, _BAND))


def transpose(matrix: np.ndarray) -> np.ndarray:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for band in bands(len(matrix)):
        result[:, band] = matrix[band].T
    return result


def as_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """Rows of unsigned fields, centred on 8 or 128, as the codes of `Quantized`."""
    fields = words.view(np.uint8)
    # Flipping a byte's top bit subtracts 128 in two's complement. Nibbles keep their offset.
    return fields if bits == 4 else (fields ^ 0x80).view(np.int8)


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Rows of unsigned fields, centred on 8 or 128, as one signed int8 each."""
    codes = as_codes(np.ascontiguousarray(words), bits)
    if bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).view(np.int8) - 8


def take_nibbles(codes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Rows of four-bit codes, two to a byte, with those at `order` in each."""
    columns = order // 2 + order % 2 * codes.shape[1]  # Among the low nibbles, then the high ones.
    result = np.empty(codes.shape, np.uint8)
    for band in bands(len(codes)):
        # Transposed, each code's column is one run of memory.
        nibbles = np.ascontiguousarray(codes[band].T)
        taken = np.concatenate([nibbles & 15, nibbles >> 4])[columns]
        result[band] = (taken[::2] | taken[1::2] << 4).T
    return result
