"""torch's pickled `.bin` files, read with the unpickler that runs none of their code."""

import functools
import pickle
import zipfile
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16".)
import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository
from jspec.convert.tensor import Tensor


def read_tensors(repository: Repository, file: str) -> dict[str, Tensor]:
    """List a file's tensors. A pickle has no header, so a remote file is downloaded first."""
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(
            f"{repository.name} has only torch .bin weights, and reading those needs torch. "
            "Install jspec's torch extra (`pip install torch`), or use a safetensors copy."
        ) from error

    repository.fetch([file])
    path = repository.folder / file
    try:
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        entries = dict(stored).items()
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors and would run code when loaded. "
            "Download it again, or use a safetensors copy of the model."
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(
            f"Cannot read {path}: it is truncated or damaged. Delete it and download it again."
        ) from error

    def view(tensor: Any, dtype: np.dtype) -> np.ndarray:
        return (
            tensor.detach()
            .contiguous()
            .reshape(-1)
            .view(torch.uint8)
            .numpy()
            .view(dtype)
            .reshape(tensor.shape)
        )

    tensors = {}
    for name, tensor in entries:
        if isinstance(tensor, torch.Tensor):
            dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
            tensors[name] = Tensor(
                tuple(tensor.shape), dtype, functools.partial(view, tensor, dtype)
            )
    return tensors
