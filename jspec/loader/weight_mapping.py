"""Finds each of a module's parameters among a checkpoint's tensors, from headers alone."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jspec.convert import Checkpoint, Quantized, Stored, Tensor, halves, take_rows, transpose
from jspec.layers import Weight
from jspec.layers.fusion import output_axis
from jspec.models import EXPERT, Source, StoredModule
from jspec.sharding import Axes
from jspec.utils.errors import SetupError

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone)\.)*")
SPARE = re.compile(  # Buffers that are computed here, and scales that only an fp8 cache reads.
    r"\.(rotary_emb\.(\w*inv_freq|_?(cos|sin)_cached)|attn\.(masked_)?bias|(k|v|kv)_scale)$"
)

ParameterTensors = tuple[Stored, ...]
"""A parameter's values: one tensor, or one for each expert."""


def parameters(module: nnx.Module) -> dict[str, Weight]:
    """The module's weights by dotted name."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, Weight)
    }


def without_wrappers(name: str) -> str:
    """A tensor's name without the wrappers, which checkpoints of one model differ in."""
    return _WRAPPERS.sub("", name)


class Declared(NamedTuple):
    """A parameter as its layer made it, before it was packed, fused or given to a stage."""

    shape: tuple[int, ...]
    axes: Axes
    output_axis: int
    holds_ids: bool
    sources: list[Source]


def declare(module: StoredModule) -> dict[str, Declared]:
    def of(name: str, weight: Weight) -> Declared:
        shape, axis = weight.stored_shape, output_axis(weight)
        holds_ids = weight.get_value().dtype == jnp.int32
        return Declared(shape, weight.axes, axis, holds_ids, module.sources(name, shape[axis]))

    return {name: of(name, weight) for name, weight in parameters(module).items()}


class Match(NamedTuple):
    tensors: ParameterTensors
    """Empty unless all are present, and fit."""
    present: list[str]
    missing: list[str]
    misfits: list[str]


def find_parameter(
    declared: Declared, stored: Mapping[str, Stored], names: Mapping[str, str]
) -> Match:
    """`names` has each key of `stored`, under that key without its wrappers."""
    shape, _, axis, holds_ids, sources = declared
    source = next((s for s in sources if without_wrappers(_names(s, 1)[0]) in names), sources[0])
    wanted = _names(source, shape[0])
    present = [names[key] for name in wanted if (key := without_wrappers(name)) in names]
    if len(present) < len(wanted):
        return Match((), present, [n for n in wanted if without_wrappers(n) not in names], [])
    if EXPERT in source.name:
        shape, axis = shape[1:], 0
    tensors = [stored[name] for name in present]
    if source.halved:
        tensors = [
            halves(t) if isinstance(t, Tensor) and t.dtype == "int64" else t for t in tensors
        ]
    faults = [_misfit(t, source, shape, axis) or _miscast(t, holds_ids) for t in tensors]
    misfits = [f"{name} {fault}" for name, fault in zip(present, faults, strict=True) if fault]
    if len(set(map(_form, tensors))) > 1:
        misfits.append(f"{source.name} is not quantised in the same way for every expert")
    arranged = () if misfits else tuple(_arrange(tensor, source, axis) for tensor in tensors)
    return Match(arranged, present, [], misfits)


def match_tensors(
    module: StoredModule, checkpoint: Checkpoint
) -> tuple[dict[str, ParameterTensors], list[str]]:
    """Refuses, by name, tensors that are missing, that do not fit, or that nothing would read.

    Also returns the names of biases that have no place, and so must turn out to be zero.
    """
    names = {without_wrappers(name): name for name in checkpoint.tensors}
    weights = parameters(module)
    if HEAD not in weights and HEAD in names:  # Of a tied pair, either may be the one saved.
        names.setdefault(without_wrappers(module.tensor_name(EMBEDDING)), names[HEAD])

    found, used, missing, misfits = {}, set(), [], []
    for parameter, declared in declare(module).items():
        match = find_parameter(declared, checkpoint.tensors, names)
        found[parameter] = match.tensors
        used.update(match.present)
        missing += match.missing
        misfits += match.misfits
    unused = [
        name
        for name in checkpoint.tensors
        if name not in used and module.needs(name) and not SPARE.search(name)
    ]
    # AutoGPTQ used to give every linear a bias, of zeros if the model has none.
    spare = [name for name in unused if _is_packed_bias(name, checkpoint)]
    unused = sorted(set(unused) - set(spare))

    remedy = "Use a complete checkpoint, with the config.json that it was saved with."
    if problems := [
        f"{checkpoint.repository.name} {fault}: {list_examples(examples)}. {remedy}"
        for fault, examples in (
            ("lacks tensors", missing),
            ("has tensors that do not fit its config", misfits),
            ("has tensors that its config has no place for", unused),
        )
        if examples
    ]:
        raise SetupError(*problems)
    return found, spare


def _is_packed_bias(name: str, checkpoint: Checkpoint) -> bool:
    module, _, leaf = name.rpartition(".")
    return leaf == "bias" and isinstance(checkpoint.tensors.get(f"{module}.weight"), Quantized)


def list_examples(examples: list[str]) -> str:
    examples, shown = list(dict.fromkeys(examples)), 3
    rest = f"; and {len(examples) - shown} more" if len(examples) > shown else ""
    return "; ".join(examples[:shown]) + rest


def _names(source: Source, experts: int) -> list[str]:
    count = experts if EXPERT in source.name else 1
    return [source.name.replace(EXPERT, str(expert)) for expert in range(count)]


def _misfit(stored: Stored, source: Source, shape: tuple[int, ...], axis: int) -> str | None:
    expected = [*shape[:axis], source.total or shape[axis], *shape[axis + 1 :]]
    if source.transposed and isinstance(stored, Tensor):
        expected[-2:] = expected[:-3:-1]
    if list(stored.shape) != expected:
        return f"is {list(stored.shape)}, not {expected}"
    if isinstance(stored, Quantized):
        odd = stored.kind.endswith("4") and (shape[-1] % 2 or stored.group_size % 2)
        return "has an odd number of four-bit inputs in a row or a group" if odd else None
    return None


def _miscast(stored: Stored, holds_ids: bool) -> str | None:
    if isinstance(stored, Quantized):
        return None
    if holds_ids:
        return None if jnp.issubdtype(stored.dtype, jnp.integer) else "does not hold token ids"
    if stored.dtype.itemsize < 2 or not jnp.issubdtype(stored.dtype, jnp.floating):
        return f"is {stored.dtype}, yet config.json has no quantization_config for it"
    return None


def _form(stored: Stored) -> Hashable:
    if isinstance(stored, Tensor):
        return None
    return stored.kind, stored.group_size, *((k, part.dtype) for k, part in stored.parts.items())


def _arrange(stored: Stored, source: Source, axis: int) -> Stored:
    if source.transposed and isinstance(stored, Tensor):
        stored = transpose(stored)
    return stored if source.rows is None else take_rows(stored, source.rows, axis)
