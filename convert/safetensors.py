"""safetensors files: an 8-byte length, a JSON header of that length, then the arrays.

The safetensors package cannot give bfloat16 or float8 arrays as NumPy views, so this maps them.
"""

import functools
import json
import math
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import ml_dtypes
import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository, explain_hub_errors
from jspec.convert.store import StoredRepository
from jspec.convert.tensor import Tensor

_MAX_HEADER = 100_000_000  # The format's own limit.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_tensors(repository: Repository, file: str) -> dict[str, Tensor]:
    """List a file's tensors from its header, which for a remote file is read by range."""
    path = repository.folder / file
    if repository.has(file):
        start, header = _local_header(path)
        size = path.stat().st_size
    else:
        start, header, size = 8, _remote_header(repository, file), repository.sizes[file]
    tensors = {}
    for name, entry in header.items():
        try:
            shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
            begin, end = entry["data_offsets"]
            if end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(name)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(path, f"its entry for {name} is not understood: {entry}") from error
        if start + end > size:
            raise _damaged(path, f"it is truncated, and ends at byte {size:,} before {name} does")
        tensors[name] = Tensor(shape, dtype, functools.partial(_map, path, begin, shape, dtype))
    return tensors


def _local_header(path: Path) -> tuple[int, dict[str, Any]]:
    start = _data_start(path)
    if start > min(path.stat().st_size, _MAX_HEADER):
        raise _damaged(path, "it is truncated, or is not a safetensors file")
    with path.open("rb") as file:
        return start, _parse_header(file.read(start)[8:], path)


def _parse_header(data: bytes, path: Path | str) -> dict[str, Any]:
    try:
        header = dict(json.loads(data))
    except (TypeError, ValueError) as error:
        raise _damaged(path, "its header is damaged") from error
    header.pop("__metadata__", None)
    return header


def _remote_header(repository: Repository, file: str) -> dict[str, Any]:
    if isinstance(repository, StoredRepository):
        size = min(int.from_bytes(repository.read_range(file, 0, 8), "little"), _MAX_HEADER)
        return _parse_header(repository.read_range(file, 8, 8 + size), f"{repository.name}/{file}")
    with explain_hub_errors(repository.name):
        parsed = hub.parse_safetensors_file_metadata(
            repository.name, file, revision=repository.commit
        )
    return {name: vars(info) for name, info in parsed.tensors.items()}


def _data_start(path: Path) -> int:
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")


def _map(path: Path, begin: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r", offset=_data_start(path) + begin, shape=shape)


def _damaged(path: Path | str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot read {path}: {cause}. Delete it and download it again "
        "(in a git clone, run `git lfs pull`)."
    )
