"""Converted checkpoints: the source's small files, a manifest, and an Orbax checkpoint.

    jspec.json   the format's version, every tensor's shape and dtype, every data file's size
    weights/     Orbax's tree, under the source's own names: {name: array or {part: array}}

Orbax and TensorStore are imported late, so that other formats do not pay for them.
"""

import functools
import itertools
import json
import math
import os
import shutil
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16".)
import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository
from jspec.convert.tensor import Kind, Quantized, Tensor

MANIFEST = "jspec.json"
FORMAT_VERSION = 2
"""Version 2 added the part `order`. A checkpoint without one is written as version 1."""
UNFINISHED = json.dumps({"format_version": 1, "unfinished": True}).encode()
"""The manifest until everything else is written."""

_WEIGHTS = "weights"
_SMALL_FILES = "*.json *.txt *.model *.tiktoken *.jinja additional_chat_templates/*.jinja".split()
_KINDS = typing.get_args(Kind)
_REMEDY = "Copy or download the folder again, or run `jspec convert` again."

_CHUNK_BYTES = 2**21
_MIN_COMMIT_BYTES = 2**23
# A commit rewrites its store's whole index, so with one store the time would be quadratic.
# Orbax merges the stores at the end, as it does those of several hosts.
_ARRAYS_PER_STORE = 512


def read_converted(repository: Repository) -> dict[str, Tensor | Quantized] | None:
    """List the tensors from the manifest alone, or return None if there is no manifest."""
    manifest = _read_manifest(repository)
    if manifest is None:
        return None
    for file, size in manifest["files"].items():
        path = repository.folder / file
        if not path.is_file():
            if repository.commit is None:  # One on the Hub is fetched later.
                raise CheckpointError(f"{path} is missing. {_REMEDY}")
        elif (found := path.stat().st_size) != size:
            raise CheckpointError(
                f"{path} is truncated or damaged: it has {found:,} bytes, not {size:,}. {_REMEDY}"
            )
    reader = _Reader(repository.folder.absolute() / _WEIGHTS)
    try:
        return {name: reader.entry(name, entry) for name, entry in manifest["tensors"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(repository, f"a tensor's entry is not understood ({error!r})") from error


def converted_files(repository: Repository) -> tuple[str, ...]:
    """The data files, relative to the folder. `open_repository` does not download them."""
    manifest = _read_manifest(repository)
    return () if manifest is None else tuple(manifest["files"])


def _read_manifest(repository: Repository) -> dict[str, Any] | None:
    manifest = repository.read_json(MANIFEST)
    if manifest is None:
        return None
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise _damaged(repository, "it has no valid format_version")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{repository.name} is in format version {version}, and this jspec reads up to "
            f"{FORMAT_VERSION}. Upgrade jspec, or convert the original checkpoint again."
        )
    if manifest.get("unfinished"):
        raise CheckpointError(
            f"{repository.name} is an unfinished conversion. If `jspec convert` is no longer "
            "running, run the same command again."
        )
    files = manifest.get("files")
    if not files or not isinstance(files, dict):
        raise _damaged(repository, "it lists no data files")
    for file, size in files.items():
        parts = PurePosixPath(file).parts
        if parts[:1] != (_WEIGHTS,) or ".." in parts or type(size) is not int:
            raise _damaged(repository, f"{file} must be in {_WEIGHTS}/ and have a size")
    return manifest


def _damaged(repository: Repository, cause: str) -> CheckpointError:
    return CheckpointError(f"{repository.folder / MANIFEST} is damaged: {cause}. {_REMEDY}")


class _Reader:
    """Reads through TensorStore, as Orbax does. Orbax would parse the whole tree for each array."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def entry(self, name: str, entry: dict[str, Any]) -> Tensor | Quantized:
        if "parts" not in entry:
            return self._tensor(name, entry)
        parts = {part: self._tensor(f"{name}.{part}", e) for part, e in entry["parts"].items()}
        if entry["kind"] not in _KINDS or not {"codes", "scales"} <= parts.keys():
            raise ValueError(name)
        return Quantized(entry["kind"], _shape(entry), int(entry["group_size"]), parts)

    def _tensor(self, key: str, entry: dict[str, Any]) -> Tensor:
        shape, dtype = _shape(entry), np.dtype(str(entry["dtype"]))
        read = functools.partial(self._read, key, shape, dtype)
        return Tensor(shape, dtype, read, read)

    @functools.cached_property
    def _store(self) -> Any:
        import tensorstore as ts

        # This pool holds only the index, which would otherwise be decoded again for every chunk.
        spec = {
            "driver": "ocdbt",
            "base": {"driver": "file", "path": f"{self._folder}/"},
            "cache_pool": {"total_bytes_limit": 2**32},
        }
        return ts.KvStore.open(spec).result()

    def _read(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, index: Any = ...
    ) -> np.ndarray:
        import tensorstore as ts

        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        try:
            array = ts.open(spec, kvstore=self._store / f"{key}/", shape=shape, dtype=dtype)
            return np.asarray(array.result()[index].read().result())
        except ValueError as error:
            raise CheckpointError(
                f"Cannot read {key} from {self._folder}: its data is missing or damaged "
                f"({_reason(error)}). {_REMEDY}"
            ) from error


def _shape(entry: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(entry["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(shape)
    return shape


def _reason(error: ValueError) -> str:
    """TensorStore's message, less its specs and source locations."""
    return str(error).partition(" [")[0]


def small_files(repository: Repository) -> list[Path]:
    """The configs, tokenizer and chat templates that go into a converted folder."""
    configs = (
        repository.read_json(f"{name}.json") or {} for name in ("tokenizer_config", "config")
    )
    of_tokenizer, of_model = (config.get("auto_map") or () for config in configs)
    code = ["*.py"] if of_tokenizer or "AutoTokenizer" in of_model else []
    return [
        path
        for pattern in (*_SMALL_FILES, *code)
        for path in sorted(repository.folder.glob(pattern))
        if path.is_file() and path.name != MANIFEST and not path.name.endswith(".index.json")
    ]


def stored_bytes(tensors: Mapping[str, Tensor | Quantized]) -> int:
    """The size of the arrays, which is what `write_converted` reports progress towards."""
    return sum(_nbytes(tensor) for _, tensor in _arrays(tensors))


def write_converted(
    repository: Repository,
    tensors: Mapping[str, Tensor | Quantized],
    folder: Path,
    advance: Callable[[int], object],
) -> None:
    """Fill an empty folder, one tensor at a time. `advance` is told of the bytes written.

    The first thing written is a manifest that says "unfinished", and the last is the real one.
    """
    keys = sorted(key for key, _ in _arrays(tensors))
    if clash := next((a for a, b in itertools.pairwise(keys) if a == b), None):
        raise CheckpointError(
            f"{repository.name} has a tensor {clash}, and a quantised weight with a part of that "
            "name. Orbax cannot tell them apart: rename the tensor, or use the model unconverted."
        )
    is_sorted = any(isinstance(t, Quantized) and "order" in t.parts for t in tensors.values())
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION if is_sorted else 1}
    (folder / MANIFEST).write_bytes(UNFINISHED)
    for path in small_files(repository):
        copy = folder / path.relative_to(repository.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)

    _save(tensors, folder.absolute() / _WEIGHTS, advance)

    files = sorted(path for path in (folder / _WEIGHTS).rglob("*") if path.is_file())
    manifest["tensors"] = {name: _describe(tensor) for name, tensor in tensors.items()}
    manifest["files"] = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    finished = folder / f"{MANIFEST}.new"
    finished.write_text(json.dumps(manifest))
    for path in folder.rglob("*"):  # After a power cut too, a manifest must mean whole files.
        _flush(path)
    finished.replace(folder / MANIFEST)
    _flush(folder)


def _arrays(tensors: Mapping[str, Tensor | Quantized]) -> Iterator[tuple[str, Tensor]]:
    """Each array under Orbax's key for it: its path in the tree, joined with dots."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Quantized):
            yield from ((f"{name}.{part}", array) for part, array in tensor.parts.items())
        else:
            yield name, tensor


def _describe(tensor: Tensor | Quantized) -> dict[str, Any]:
    if isinstance(tensor, Tensor):
        return {"shape": tensor.shape, "dtype": tensor.dtype.name}
    return {
        "shape": tensor.shape,
        "kind": tensor.kind,
        "group_size": tensor.group_size,
        "parts": {part: _describe(array) for part, array in tensor.parts.items()},
    }


def _nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _save(
    tensors: Mapping[str, Tensor | Quantized], folder: Path, advance: Callable[[int], object]
) -> None:
    import jax
    import orbax.checkpoint as ocp

    class Streaming(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
        """Saves a `Tensor` as a NumPy array. Orbax's own handler holds all the arrays at once."""

        async def serialize(self, values: list[Tensor], infos: list[Any], args: Any = None) -> Any:
            # Each commit makes a file, so larger models get larger commits.
            commit_bytes = max(_MIN_COMMIT_BYTES, max(map(_nbytes, values)) // 8)
            for store, start in enumerate(range(0, len(values), _ARRAYS_PER_STORE)):
                group = slice(start, start + _ARRAYS_PER_STORE)
                _write(values[group], infos[group], store, commit_bytes, advance)
            return []

    tree = {name: t.parts if isinstance(t, Quantized) else t for name, t in tensors.items()}
    registry = ocp.type_handlers.create_type_handler_registry(
        (Tensor, Streaming()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=registry)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, tree)
    except ValueError as error:
        if "os_error_code" not in str(error):  # How TensorStore reports a full disk, for one.
            raise
        code = int(str(error).partition("os_error_code='")[2].partition("'")[0])
        raise OSError(code, os.strerror(code)) from error
    # Orbax asks only whether this exists. It puts the local path there, which need not be shared.
    (folder / "commit_success.txt").write_text("Committed.\n")


def _write(
    tensors: Sequence[Tensor],
    infos: Sequence[Any],
    store: int,
    commit_bytes: int,
    advance: Callable[[int], object],
) -> None:
    """Write arrays into one store. Memory holds one of them, and the chunks not yet committed."""
    import orbax.checkpoint as ocp
    import tensorstore as ts

    transaction, pending = ts.Transaction(atomic=True), 0
    for tensor, info in zip(tensors, infos, strict=True):
        chunk = _chunk_shape(tensor)
        spec = ocp.type_handlers.get_json_tspec_write(
            info, True, tensor.shape, chunk, tensor.dtype, process_index=store
        )
        # Weights barely compress, and loading would be slower. A checksum costs next to nothing.
        spec["metadata"]["codecs"] = ["bytes", "crc32c"]
        opening = ts.open(
            spec, create=True, dtype=tensor.dtype, context=info.ts_context, transaction=transaction
        )
        stored, values = opening.result(), tensor.view()
        for index in _tiles(tensor.shape, chunk):
            stored[index].write(values[index]).result()
            pending += values[index].nbytes
            if pending >= commit_bytes:
                _commit(transaction)
                advance(pending)
                transaction, pending = ts.Transaction(atomic=True), 0
                stored = stored.with_transaction(transaction)
        del values  # A mapped file's pages count as resident until the map goes.
    _commit(transaction)
    advance(pending)


def _commit(transaction: Any) -> None:
    commit = transaction.commit_async()
    try:
        commit.result()
    finally:
        commit.exception()  # After Ctrl-C, wait, or it would write into a folder being removed.


def _chunk_shape(tensor: Tensor) -> tuple[int, ...]:
    """Tiles that suit a split by expert, by row or by column.

    Leading axes are halved first, then the longer of the last two: in 16 bits,
    `[8, 4096, 2048]` has chunks of `[1, 1024, 1024]`.
    """
    chunk = [max(size, 1) for size in tensor.shape]
    while math.prod(chunk) * tensor.dtype.itemsize > _CHUNK_BYTES:
        axes = [axis for axis, size in enumerate(chunk[:-2]) if size > 1] or range(len(chunk))
        axis = max(axes, key=chunk.__getitem__)
        chunk[axis] = -(-chunk[axis] // 2)
    return tuple(chunk)


def _tiles(shape: tuple[int, ...], chunk: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, chunk, strict=True)
        )
    )
