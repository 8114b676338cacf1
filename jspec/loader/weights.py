"""A module's weights in the plan: where each comes from, and the form in which it will be held."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from jax.sharding import PartitionSpec

from jspec.convert import (
    Checkpoint,
    Quantized,
    Repository,
    Scheme,
    Stored,
    Tensor,
    describe_table,
    is_table,
    open_checkpoint,
    quantize,
    read_scheme,
    regroup,
)
from jspec.layers import Indivisible, Placement, Weight
from jspec.layers.fusion import fuse, output_axis
from jspec.loader.cache_scales import add_cache_scales
from jspec.loader.host_tables import HostTable
from jspec.loader.tied_head import stores_another_head
from jspec.loader.weight_mapping import (
    HEAD,
    Declared,
    ParameterTensors,
    declare,
    list_examples,
    match_tensors,
    parameters,
    without_wrappers,
)
from jspec.models import EXPERT, Model, StoredModule
from jspec.pallas_kernels import Packed, storage_dtype
from jspec.utils.errors import SetupError

_ON_LOAD: dict[str | None, Literal["fp8", "int8"]] = {"fp8": "fp8", "int8": "int8"}
_SAME_FORMAT = {  # vLLM also names a format by the kernels that it runs on.
    "awq": ("awq_marlin", "moe_wna16"),
    "gptq": ("gptq_marlin", "moe_wna16"),
    "modelopt": ("modelopt_fp4", "modelopt_mixed"),
}


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint | None
    """None stands for random weights."""
    by_parameter: Mapping[str, tuple[ParameterTensors, ...]]
    """By declared name: one entry, or one for each pipeline stage, empty where that is idle."""
    count: int
    """Of the module's parameters, padding aside."""
    spare_biases: list[str]
    quantization: str | None
    assumed_tied: Model | None = None
    """A model whose tied head could not be checked against files that were not downloaded yet."""
    declared: Mapping[str, Declared] = field(default_factory=dict)
    """What new weights have to fit."""
    rounded_to: Literal["fp8", "int8"] | None = None
    """If they are quantised while loading."""
    staged: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    """For a parameter of a pipeline's slot: the declared one that each stage holds there."""
    adapted: tuple[str, ...] = ()
    """The projections that have room for LoRA adapters."""
    host_tables: tuple[HostTable, ...] = ()
    """The n-gram tables that are not loaded onto the devices."""

    def fetch(self) -> None:
        """Download them, and make the checks that headers cannot."""
        if self.checkpoint is None:
            return
        self.checkpoint.fetch()
        for table in self.host_tables:
            table.open()
        name = self.checkpoint.repository.name
        plain = {
            without_wrappers(n): t
            for n, t in self.checkpoint.tensors.items()
            if isinstance(t, Tensor)
        }
        if used := [
            bias for bias in self.spare_biases if plain[without_wrappers(bias)].view().any()
        ]:
            raise SetupError(
                f"{name} has biases that its config has no place for: {list_examples(used)}. Use "
                "the config.json that it was saved with."
            )
        if self.assumed_tied and stores_another_head(self.assumed_tied, self.checkpoint):
            raise SetupError(
                f"{name} ties its head to its embedding, yet turns out to store a different "
                f"{HEAD}. Start again: now that it is downloaded, that head will be used."
            )


def plan_weights(
    module: StoredModule,
    repository: Repository,
    load_format: str,
    quantization: str | None,
    place: Placement,
) -> Weights:
    """Match `module` to a checkpoint, give quantised weights their shapes, and fuse weights."""
    scheme, assumed_tied = read_scheme(repository), None
    if load_format == "dummy":
        checkpoint, spare = None, list[str]()
        found = {name: _imagine(module, name, w, scheme) for name, w in parameters(module).items()}
    else:
        checkpoint = open_checkpoint(repository, load_format, module.owns)
        if isinstance(module, Model) and module.lm_head is None:
            if not all(map(repository.has, checkpoint.files)):
                assumed_tied = module
            elif stores_another_head(module, checkpoint):
                module.untie()
        found, spare = match_tensors(module, checkpoint)
    weights, declared, kind = parameters(module), declare(module), None
    if checkpoint is not None and place.cache_dtype is not None:
        found |= add_cache_scales(module, checkpoint)

    quantization = quantization and quantization.lower()
    packable = [name for name, weight in weights.items() if weight.packable]
    packed = any(isinstance(found[name][0], Quantized) for name in packable if not is_table(name))
    description = str(scheme) if packed else None
    if quantization in _ON_LOAD and not packed:
        kind, description = _ON_LOAD[quantization], f"{quantization}, quantised while loading"
        for name in set(packable) - {HEAD}:
            found[name] = tuple(
                quantize(t, kind) if isinstance(t, Tensor) else t for t in found[name]
            )
    elif quantization and quantization not in _names(scheme):
        raise SetupError(
            f"quantization={quantization!r} does not fit {repository.name}, which is "
            f"{scheme or 'not quantised'}. Leave it out: the checkpoint's format is detected. "
            "Only 'fp8' and 'int8' can be applied, to full-precision weights."
        )

    for name in packable:
        if packed_pieces := [piece for piece in found[name] if isinstance(piece, Quantized)]:
            found[name] = _hold_packed(weights[name], packed_pieces, place)
    count = sum(math.prod(weight.stored_shape) for weight in weights.values())
    fuse(module)
    by_parameter = {name: (pieces,) for name, pieces in found.items()}
    return Weights(
        checkpoint, by_parameter, count, spare, description, assumed_tied, declared, kind
    )


def _names(scheme: Scheme | None) -> tuple[str, ...]:
    return (scheme.method, *_SAME_FORMAT.get(scheme.method, ())) if scheme else ()


def _imagine(
    module: StoredModule, name: str, weight: Weight, scheme: Scheme | None
) -> ParameterTensors:
    """What a checkpoint with this config would hold, for shapes alone."""
    shape = weight.stored_shape
    stored: Stored | None = None
    if scheme is not None and weight.packable:
        [source, *_] = module.sources(name, shape[output_axis(weight)])
        each = shape[1:] if EXPERT in source.name else shape
        describe = describe_table if is_table(name) else Scheme.describe
        stored = describe(scheme, source.name.replace(EXPERT, "0"), each)
    return (stored or Tensor(shape, np.dtype(np.float32), NotImplemented),)


def _hold_packed(weight: Weight, pieces: list[Quantized], place: Placement) -> ParameterTensors:
    """Give `weight` its packed shape. Groups that the mesh would cut become smaller ones."""
    like, first = weight.get_value(), pieces[0]
    own = like.sharding.shard_shape(like.shape)[-1]
    if own < like.shape[-1] and own % first.group_size:
        if own % 2 and first.kind.endswith("4"):
            sizes = (
                str(n) for n in range(1, like.shape[-1] // own) if like.shape[-1] % (2 * n) == 0
            )
            raise Indivisible(
                f"{own} four-bit inputs on each device do not fill whole bytes. They would at a "
                f"tensor parallel size of: {', '.join(sizes)}."
            )
        pieces = [regroup(piece, math.gcd(own, first.group_size)) for piece in pieces]

    by_row = like.sharding.update(spec=PartitionSpec(*like.sharding.spec[:-1], None))
    parts: dict[str, Any] = {
        name: like.update(
            shape=(*like.shape[:-1], part.shape[-1]),
            dtype=storage_dtype(part.dtype, place.platform),
            sharding=by_row if name == "gains" else like.sharding,
        )
        for name, part in pieces[0].parts.items()
        if name != "order"
    }
    if "order" in first.parts:  # One row serves all the outputs.
        *experts, _, inputs = like.sharding.spec
        parts["order"] = like.update(
            shape=(*like.shape[:-2], 1, like.shape[-1]),
            dtype=np.dtype(np.int32),
            sharding=like.sharding.update(spec=PartitionSpec(*experts, None, inputs)),
        )
    weight.set_value(Packed(**parts, kind=first.kind, group_size=pieces[0].group_size))
    return tuple(pieces)
