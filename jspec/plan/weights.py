"""A module's weights in the plan: where each comes from, and the form in which it will be held."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from convert import (
    Checkpoint,
    Quantized,
    Repository,
    Scheme,
    Stored,
    Tensor,
    open_checkpoint,
    quantize,
    read_scheme,
)
from jspec.errors import SetupError
from jspec.layers import Placement, Weight
from jspec.models import EXPERT, StoredModule
from jspec.plan.matching import (
    EMBEDDING,
    HEAD,
    Pieces,
    bare,
    match_tensors,
    output_axis,
    parameters,
    some,
)
from pallas_kernels import Packed

_ON_LOAD: dict[str | None, Literal["fp8", "int8"]] = {"fp8": "fp8", "int8": "int8"}
_SAME_FORMAT = {  # vLLM also names a format by the kernels that it runs on.
    "awq": ("awq_marlin", "moe_wna16"),
    "gptq": ("gptq_marlin", "moe_wna16"),
    "modelopt": ("modelopt_fp4",),
}


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint | None
    """None stands for random weights."""
    by_parameter: dict[str, Pieces]
    spare_biases: list[str]
    quantization: str | None

    def fetch(self) -> None:
        """Download them, and make the checks that headers cannot."""
        if self.checkpoint is None:
            return
        self.checkpoint.fetch()
        name = self.checkpoint.repository.name
        plain = {bare(n): t for n, t in self.checkpoint.tensors.items() if isinstance(t, Tensor)}
        if used := [bias for bias in self.spare_biases if plain[bare(bias)].view().any()]:
            raise SetupError(
                f"{name} has biases that its config has no place for: {some(used)}. Use the "
                "config.json that it was saved with."
            )
        head, [table] = plain.get(HEAD), self.by_parameter.get(EMBEDDING, [None])
        if HEAD in self.by_parameter or head is None or not isinstance(table, Tensor):
            return
        if not np.array_equal(head.view()[::16], table.view()[::16]):
            raise SetupError(
                f"{name} ties its head to its embedding, yet stores a different {HEAD}. Set "
                "tie_word_embeddings to false in its config.json."
            )


def plan_weights(
    module: StoredModule,
    repository: Repository,
    load_format: str,
    quantization: str | None,
    place: Placement,
) -> Weights:
    """Match `module` to a checkpoint, and give its quantised weights their packed shapes."""
    scheme, weights = read_scheme(repository), parameters(module)
    if load_format == "dummy":
        checkpoint, spare = None, list[str]()
        found = {name: _imagine(module, name, w, scheme) for name, w in weights.items()}
    else:
        checkpoint = open_checkpoint(repository, load_format, module.owns)
        found, spare = match_tensors(module, checkpoint)

    packable = [name for name, weight in weights.items() if weight.packable]
    packed = any(isinstance(found[name][0], Quantized) for name in packable)
    description = str(scheme) if packed else None
    if quantization in _ON_LOAD and not packed:
        kind, description = _ON_LOAD[quantization], f"{quantization}, quantised while loading"
        for name in set(packable) - {HEAD}:
            found[name] = tuple(quantize(t, kind) for t in found[name] if isinstance(t, Tensor))
    elif quantization and quantization not in _names(scheme):
        raise SetupError(
            f"quantization={quantization!r} does not fit {repository.name}, which is "
            f"{scheme or 'not quantised'}. Leave it out: the checkpoint's format is detected. "
            "Only 'fp8' and 'int8' can be applied, to full-precision weights."
        )

    for name in packable:
        if isinstance(first := found[name][0], Quantized):
            weights[name].set_value(_packed_like(weights[name], first, place))
    return Weights(checkpoint, found, spare, description)


def _names(scheme: Scheme | None) -> tuple[str, ...]:
    return (scheme.method, *_SAME_FORMAT.get(scheme.method, ())) if scheme else ()


def _imagine(module: StoredModule, name: str, weight: Weight, scheme: Scheme | None) -> Pieces:
    """What a checkpoint with this config would hold, for shapes alone."""
    shape = weight.get_value().shape
    stored: Stored | None = None
    if scheme is not None and weight.packable:
        [source, *_] = module.sources(name, shape[output_axis(weight)])
        each = shape[1:] if EXPERT in source.name else shape
        stored = scheme.describe(source.name.replace(EXPERT, "0"), each)
    return (stored or Tensor(shape, np.dtype(np.float32), NotImplemented),)


def _packed_like(weight: Weight, stored: Quantized, place: Placement) -> Packed:
    leading = weight.get_value().shape[:-1]
    parts: dict[str, Any] = {
        name: replace(place, dtype=part.dtype).array(
            (*leading, part.shape[-1]), weight.axes, indexed=True
        )
        for name, part in stored.parts.items()
    }
    return Packed(**parts, kind=stored.kind, group_size=stored.group_size)
