"""Writes a drafter's folder: one that has been trained, or one that has learnt while it served."""

import contextlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jspec.convert.checkpoint import Checkpoint
from jspec.convert.drafters.speculators import LEARNT_TOKENS
from jspec.convert.errors import CheckpointError
from jspec.convert.tensor import Tensor

_CONFIG, _TENSORS, _PARTIAL = "config.json", "model.safetensors", ".partial-"


def write_drafter(
    folder: Path, config: Mapping[str, Any], tensors: dict[str, np.ndarray], partial: Path
) -> None:
    """The files' names begin with `partial` until both are whole. config.json comes last."""
    # `save_file` would leave it readable by its owner alone.
    partial.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    (second := Path(f"{partial}.json")).write_text(json.dumps(config, indent=2) + "\n")
    partial.replace(folder / _TENSORS)
    second.replace(folder / _CONFIG)


def check_folder(name: str, original: Checkpoint | None) -> Path:
    """Where `write_learnt` may write. It replaces nothing but its own earlier files."""
    if original is None:
        raise CheckpointError("A drafter with dummy weights cannot be saved. Load real ones.")
    if not name or "://" in name:
        raise CheckpointError(f"A drafter is saved in a local folder, not {name!r:.80}. Name one.")
    folder = Path(name).expanduser().resolve()
    try:
        files = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
        if not files or LEARNT_TOKENS in json.loads((folder / _CONFIG).read_bytes()):
            return folder
    except (OSError, ValueError, TypeError) as error:
        if isinstance(error, FileNotFoundError) and not folder.exists():
            return folder
    raise CheckpointError(
        f"{folder} is neither an empty folder nor one that a learning drafter was saved in. Name "
        "a new one."
    )


def tokens_learnt_in(folder: Path) -> int:
    """By the drafter that is saved there, if there is one."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return int(json.loads((folder / _CONFIG).read_bytes())[LEARNT_TOKENS])
    return 0


def write_learnt(
    name: str, original: Checkpoint | None, new: Mapping[str, np.ndarray], tokens: int
) -> Path:
    """The `original` with `new` values for some tensors, having learnt from `tokens` in all."""
    folder = check_folder(name, original)
    assert original is not None
    config = dict(original.repository.read_json(_CONFIG) or {})
    config[LEARNT_TOKENS] = tokens
    tensors = {
        key: np.ascontiguousarray(new[key] if key in new else stored.view(), stored.dtype)
        for key, stored in original.tensors.items()
        if isinstance(stored, Tensor)
    }
    partial = folder / f"{_PARTIAL}{secrets.token_hex(4)}"  # A job's shards may share the folder.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_drafter(folder, config, tensors, partial)
    except OSError as error:
        for left in folder.glob(f"{partial.name}*"):
            left.unlink()
        raise CheckpointError(
            f"Cannot save the drafter in {folder} ({error}). Make room, or name another folder."
        ) from error
    return folder
