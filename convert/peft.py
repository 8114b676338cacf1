"""LoRA adapters, as PEFT saves them."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jspec.convert import safetensors, torch_bin
from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository
from jspec.convert.tensor import Tensor

CONFIG = "adapter_config.json"
_FILES = {
    "adapter_model.safetensors": safetensors.read_tensors,
    "adapter_model.bin": torch_bin.read_tensors,
}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_VARIANTS = re.compile(  # PEFT names each new variant's key in one of the first two ways.
    r"use_(?!rslora$).*|(?!runtime_|eva_).*_config|alora_invocation_tokens|layer_replication|"
    r"lora_bias|modules_to_save|target_parameters|trainable_token_indices"
)
_PLAIN_STARTS = None, True, False, "gaussian", "eva", "orthogonal"  # Others alter the base.
MERGE = "Merge it into its model, as PEFT's merge_and_unload does, and load the result."


class Factors(NamedTuple):
    """A module's weight gains `b @ a`. Both are float32, and `b` has the scale in it."""

    a: np.ndarray
    b: np.ndarray


def read_adapter(repository: Repository) -> dict[str, Factors]:
    """By the name of the module. Adapters are small, so this reads all of one."""
    name, config = repository.name, repository.read_json(CONFIG)
    if config is None:
        raise CheckpointError(f"{name} has no {CONFIG}. Name a folder that PEFT has saved.")
    used = [key for key, value in config.items() if value and _VARIANTS.fullmatch(key)]
    for key, fine in (
        ("peft_type", (None, "LORA")),
        ("bias", (None, "none")),
        ("init_lora_weights", _PLAIN_STARTS),
    ):
        used += [key] * (config.get(key) not in fine)
    if used:
        raise CheckpointError(
            f"{name} has {used[0]}={config[used[0]]!r:.80}, which is not supported. {MERGE}"
        )

    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in _tensors(repository).items():
        if not (match := _FACTOR.fullmatch(key)):
            raise CheckpointError(f"{name} has {key}, which is not a linear layer's LoRA. {MERGE}")
        pairs[match[1]][match[2]] = tensor
    if not pairs:
        raise CheckpointError(f"{name} has no tensors. Save it again.")
    factors = {}
    for module, pair in pairs.items():
        match [pair[part].shape for part in "AB" if part in pair]:
            case [(rank, _), (_, same)] if rank == same > 0:
                a, b = (np.array(pair[part].view(), np.float32) for part in "AB")
                factors[module] = Factors(a, b * _scale(config, module, rank, name))
            case _:
                raise CheckpointError(
                    f"{name} lacks a lora_A and a lora_B of one rank for {module}. Save it again."
                )
    return factors


def adapter_digest(factors: dict[str, Factors]) -> bytes:
    digest = hashlib.sha256()
    for module, (a, b) in sorted(factors.items()):
        digest.update(f"{module} {a.shape} {b.shape}".encode() + a.tobytes() + b.tobytes())
    return digest.digest()


def _tensors(repository: Repository) -> Mapping[str, Tensor]:
    if repository.tensors is not None:
        return repository.tensors
    for present in repository.has, lambda file: file in repository.sizes:
        for file in filter(present, _FILES):
            repository.fetch([file])
            return _FILES[file](repository, file)
    raise CheckpointError(f"{repository.name} has no {' or '.join(_FILES)}. Save it again.")


def _scale(config: dict[str, Any], module: str, rank: int, name: str) -> float:
    """A key of `alpha_pattern` matches the end of a name, from a dot on. The first wins."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, config["lora_alpha"]))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(
            f"{name} has no valid lora_alpha or alpha_pattern ({error}). Correct its {CONFIG}."
        ) from error
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
