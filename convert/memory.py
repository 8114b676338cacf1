"""Weights that are in memory: a trainer's arrays, or a model of transformers."""

import functools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import nnx

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository
from jspec.convert.tensor import Tensor, transpose

_FLAX_WEIGHTS = "embedding", "kernel", "scale"


def named_tensors(weights: Any, *, copy: bool = False) -> dict[str, Tensor]:
    """From a mapping, a state or module of Flax or torch, or pairs of a name and an array.

    With `copy`, the caller may change its arrays afterwards. Pairs are always copied, since a
    generator may yield one buffer again and again.
    """
    if isinstance(weights, nnx.Module):
        weights = nnx.state(weights, nnx.Param)
    elif hasattr(weights, "peft_config"):
        raise CheckpointError(
            "The model has PEFT adapters. Give the result of its merge_and_unload(), or save an "
            "adapter and name it in a LoRARequest."
        )
    elif hasattr(weights, "state_dict"):
        weights = weights.state_dict(keep_vars=True)
    if isinstance(weights, Mapping):
        return dict(_leaves(weights.items(), "", copy))
    if not isinstance(weights, Iterable):
        raise CheckpointError(
            f"The weights are {weights!r:.80}. Give a folder, a model, an nnx.State, or a mapping "
            "of names to arrays."
        )
    return dict(_leaves(weights, "", True))


def _leaves(pairs: Iterable[Any], prefix: str, copy: bool) -> Iterator[tuple[str, Tensor]]:
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise CheckpointError(f"{pair!r:.80} is not a name and an array. Give such pairs.")
        name, value = f"{prefix}{pair[0]}", pair[1]
        if isinstance(value, Mapping):
            yield from _leaves(value.items(), f"{name}.", copy)
            continue
        tensor = _tensor(
            name, value.get_value() if isinstance(value, nnx.Variable) else value, copy
        )
        if not prefix:  # A whole name is a checkpoint's, which can have a `scale` of its own.
            yield name, tensor
            continue
        module, _, leaf = name.rpartition(".")
        if leaf == "kernel" and len(tensor.shape) == 2:
            tensor = transpose(tensor)
        yield f"{module}.weight" if leaf in _FLAX_WEIGHTS else name, tensor


def _tensor(name: str, array: Any, copy: bool) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise CheckpointError(f"{name} has been deleted or donated. Give the newest arrays.")
        return Tensor(array.shape, array.dtype, lambda: workable(array), on_device=True)
    if isinstance(array, np.ndarray):
        values = array.copy() if copy else array
        return Tensor(values.shape, values.dtype, lambda: values)
    if not hasattr(array, "detach") or array.is_meta:
        raise CheckpointError(
            f"{name} is {array!r:.80}, which has no values. Give an array of JAX, NumPy or torch."
        )
    array = array.detach().to("cpu", copy=True) if copy else array
    kind = str(array.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, kind, kind))
    return Tensor(tuple(array.shape), dtype, functools.partial(_from_torch, array, dtype))


def workable(array: Any) -> Any:
    """One that can be rearranged freely: not offloaded to the host, and with no explicit axes."""
    wanted = held = array.sharding
    if held.memory_kind != "device":
        wanted = wanted.with_memory_kind("device")
    if isinstance(held, jax.NamedSharding) and held.mesh.explicit_axes:
        wanted = wanted.update(
            mesh=jax.sharding.Mesh(array.sharding.mesh.devices, held.mesh.axis_names)
        )
    return array if wanted is held else jax.device_put(array, wanted)


def _from_torch(array: Any, dtype: np.dtype) -> np.ndarray:
    import torch

    values = array.detach().cpu()
    if values.dtype == torch.bfloat16:  # NumPy's own types do not include it.
        return values.view(torch.int16).numpy().view(dtype)
    return values.numpy().astype(dtype, copy=False)


class HeldModel(str):
    """The name of a model or an adapter that is in memory, with the way to its weights."""

    repository: Repository
    _folder: tempfile.TemporaryDirectory[str]

    @classmethod
    def named(
        cls, name: str, files: Mapping[str, dict[str, Any]], tensors: Mapping[str, Tensor]
    ) -> "HeldModel":
        """Only the `files` are written, as JSON, to a folder that lasts as this does."""
        held = cls(f"{name} in memory")
        held._folder = tempfile.TemporaryDirectory(prefix="jspec-model-")
        held.repository = Repository(str(held), Path(held._folder.name), tensors=tensors)
        for file, content in files.items():
            (held.repository.folder / file).write_text(json.dumps(content))
        return held

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None) -> "HeldModel":
        """A model of transformers."""
        configs = {
            "config": model.config,
            "generation_config": getattr(model, "generation_config", None),
        }
        files = {
            f"{name}.json": json.loads(c.to_json_string())
            for name, c in configs.items()
            if c is not None
        }
        files["config.json"]["dtype"] = str(model.dtype).removeprefix("torch.")
        held = cls.named(type(model).__name__, files, named_tensors(model))
        if tokenizer is not None:
            tokenizer.save_pretrained(held.repository.folder)
        return held
