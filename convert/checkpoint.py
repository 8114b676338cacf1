"""Finds a repository's weight files, and lists the tensors in them."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from jspec.convert import orbax, safetensors, torch_bin
from jspec.convert.errors import CheckpointError
from jspec.convert.quantization import read_scheme
from jspec.convert.repository import Repository
from jspec.convert.tables import gather_tables
from jspec.convert.tensor import Stored, Tensor


@dataclass(frozen=True)
class _Format:
    single_file: str
    read_tensors: Callable[[Repository, str], dict[str, Tensor]]


_FORMATS = {
    "safetensors": _Format("model.safetensors", safetensors.read_tensors),
    "pt": _Format("pytorch_model.bin", torch_bin.read_tensors),
}
_MEDUSA_HEADS = "medusa_lm_head.pt"


@dataclass(frozen=True)
class Checkpoint:
    repository: Repository
    files: tuple[str, ...]
    tensors: dict[str, Stored]

    def fetch(self) -> None:
        """Download the weights. No tensor's `view` works before this."""
        self.repository.fetch(self.files)


def open_checkpoint(
    repository: Repository, load_format: str = "auto", wanted: Callable[[str], bool] = bool
) -> Checkpoint:
    """List the tensors of the first format present, or of `load_format` if that names one.

    Only the files that hold a `wanted` tensor are needed.
    """
    if repository.tensors is not None:
        return Checkpoint(
            repository, (), {n: t for n, t in repository.tensors.items() if wanted(n)}
        )
    if (converted := orbax.read_converted(repository)) is not None:
        kept = {name: tensor for name, tensor in converted.items() if wanted(name)}
        return Checkpoint(repository, orbax.converted_files(repository), kept)

    scheme = read_scheme(repository)
    format_, files = _find_files(repository, load_format, wanted)
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda file: format_.read_tensors(repository, file), files)
        tensors = {name: t for part in parts for name, t in part.items() if wanted(name)}
    tables, tensors = gather_tables(tensors)
    return Checkpoint(
        repository, files, {**tables, **(scheme.gather(tensors) if scheme else tensors)}
    )


def tensor_names(repository: Repository, load_format: str = "auto") -> Collection[str]:
    """The names on disk: from the index if there is one, which costs no further request."""
    for format_ in _formats(load_format):
        if files := _index(repository, format_):
            return files.keys()
    return open_checkpoint(repository, load_format).tensors.keys()


def _formats(load_format: str) -> list[_Format]:
    return list(_FORMATS.values()) if load_format == "auto" else [_FORMATS[load_format]]


def _find_files(
    repository: Repository, load_format: str, wanted: Callable[[str], bool]
) -> tuple[_Format, tuple[str, ...]]:
    options = []
    for format_ in _formats(load_format):
        index = _index(repository, format_)
        shards = sorted({file for name, file in index.items() if wanted(name)})
        options.append((format_, tuple(shards) if index else (format_.single_file,)))
    heads = [(_FORMATS["pt"], (_MEDUSA_HEADS,))] * (load_format != "safetensors")
    # What is on disk is tried first, so that a cached model opens without the network.
    for present in (repository.has, lambda file: file in repository.sizes):
        for format_, files in options + heads:
            if all(map(present, files)):
                return format_, files

    for format_, files in options:
        if files != (format_.single_file,):
            missing = [file for file in files if file not in repository.sizes]
            raise CheckpointError(
                f"{repository.name} lacks {', '.join(missing)}, which its index lists. "
                "Finish downloading or copying the checkpoint."
            )
    lone = tuple(file for file in repository.sizes if file.endswith(".safetensors"))
    if len(lone) == 1 and load_format != "pt":  # As a head that was cut from its model often is.
        return _FORMATS["safetensors"], lone
    expected = " or ".join(format_.single_file for format_, _ in options)
    raise CheckpointError(
        f"{repository.name} has no weights: there is no {expected}, and no index of shards. "
        'Download them, or set load_format="dummy" for random weights.'
    )


def _index(repository: Repository, format_: _Format) -> dict[str, str]:
    """The file that holds each tensor. Empty if the checkpoint is not in shards."""
    name = f"{format_.single_file}.index.json"
    index = repository.read_json(name)
    if index is None:
        return {}
    weight_map = index.get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else [None]
    if repository.has(format_.single_file) and format_.single_file not in files:
        return {}  # Left over from before the shards were merged.
    if not all(isinstance(file, str) and os.path.basename(file) == file for file in files):
        raise CheckpointError(
            f"{repository.folder / name} needs a weight_map from tensor names to files in its "
            "own folder. Download it again."
        )
    return dict(index["weight_map"])
