"""Finds a repository's weight files, and lists the tensors in them."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePath

from convert import safetensors, torch_bin
from convert.errors import CheckpointError
from convert.repository import Repository
from convert.tensor import Tensor


@dataclass(frozen=True)
class _Format:
    single_file: str
    read_tensors: Callable[[Repository, str], dict[str, Tensor]]


_FORMATS = {
    "safetensors": _Format("model.safetensors", safetensors.read_tensors),
    "pt": _Format("pytorch_model.bin", torch_bin.read_tensors),
}


@dataclass(frozen=True)
class Checkpoint:
    repository: Repository
    files: tuple[str, ...]
    tensors: dict[str, Tensor]

    def fetch(self) -> None:
        """Download the weights. No tensor's `view` works before this."""
        self.repository.fetch(self.files)


def open_checkpoint(repository: Repository, load_format: str = "auto") -> Checkpoint:
    """List the tensors of the first format present, or of `load_format` if that names one."""
    formats = list(_FORMATS.values()) if load_format == "auto" else [_FORMATS[load_format]]
    # What is on disk is tried first, so that a cached model opens without the network.
    for present in (repository.has, lambda file: file in repository.sizes):
        for format_ in formats:
            files = _shards(repository, format_) or (format_.single_file,)
            if all(map(present, files)):
                return _read(repository, format_, files)

    for format_ in formats:
        if missing := [f for f in _shards(repository, format_) if f not in repository.sizes]:
            raise CheckpointError(
                f"{repository.name} lacks {', '.join(missing)}, which its index lists. "
                "Finish downloading or copying the checkpoint."
            )
    expected = " or ".join(format_.single_file for format_ in formats)
    raise CheckpointError(
        f"{repository.name} has no weights: there is no {expected}, and no index of shards. "
        'Download them, or set load_format="dummy" for random weights.'
    )


def _shards(repository: Repository, format_: _Format) -> tuple[str, ...]:
    name = f"{format_.single_file}.index.json"
    index = repository.read_json(name)
    if index is None or repository.has(format_.single_file):
        return ()
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(file, str) and PurePath(file).name == file for file in weight_map.values()
    ):
        raise CheckpointError(
            f"{repository.folder / name} needs a weight_map from tensor names to files in its "
            "own folder. Download it again."
        )
    return tuple(sorted(set(weight_map.values())))


def _read(repository: Repository, format_: _Format, files: Collection[str]) -> Checkpoint:
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda file: format_.read_tensors(repository, file), files)
        tensors = {name: tensor for part in parts for name, tensor in part.items()}
    return Checkpoint(repository, tuple(files), tensors)
