"""Checks new weights against those that an engine was planned with, before anything changes."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jspec.convert import Quantized, Stored, Tensor, gather_tables, quantize, regroup
from jspec.layers import Weight
from jspec.layers.fusion import declared_names
from jspec.loader.weight_mapping import (
    EMBEDDING,
    HEAD,
    SPARE,
    ParameterTensors,
    find_parameter,
    list_examples,
    parameters,
    without_wrappers,
)
from jspec.loader.weights import Weights
from jspec.models import Model, StoredModule
from jspec.pallas_kernels import Packed, storage_dtype
from jspec.utils.errors import SetupError

Stages = tuple[ParameterTensors, ...]

planned_parameters = functools.lru_cache(2)(parameters)
"""Of a target or a drafter that has been planned. Walking it again would outlast a small update."""


class Change(NamedTuple):
    weight: Weight
    """The plan's."""
    members: list[Stages | None]
    """For each declared parameter that it holds: the new values, or None to keep the old."""


def plan_update(
    module: StoredModule,
    weights: Weights,
    tensors: Mapping[str, Stored],
    platform: str,
    *,
    complete: bool,
) -> list[Change]:
    """Unless it has to be `complete`, the parameters that `tensors` leaves out stay as they are."""
    if weights.host_tables and any(".ngram_embedding." in name for name in tensors):
        raise SetupError(
            "An n-gram table on the host cannot be changed, so nothing has. Leave it out of the "
            "new weights, or start without engram_config."
        )
    tables, others = gather_tables(tensors)
    tensors = tables | others
    names = {without_wrappers(name): name for name in tensors}
    misfits, missing, used, found = [], [], set[str](), {}
    if isinstance(module, Model) and module.lm_head is None and HEAD in names:
        used.add(head := names[HEAD])
        table = names.setdefault(without_wrappers(module.tensor_name(EMBEDDING)), head)
        if table != head and _differ(tensors[head], tensors[table]):
            misfits.append(f"{head} differs from {table}, and this model ties them")
    matches = {n: find_parameter(each, tensors, names) for n, each in weights.declared.items()}
    for name, match in matches.items():
        used.update(match.present)
        misfits += match.misfits
        missing += match.missing * (complete or bool(match.present))
        if match.tensors:
            found[name] = match.tensors

    changes = []
    for name, weight in planned_parameters(module).items():
        members: list[Stages | None] = []
        for held in _holdings(name, weight, weights):
            given = [own for own in held if own in found]
            if given:  # A pipeline's slot is replaced as a whole.
                missing += [n for own in held if own for n in matches[own].missing]
            for own in given:
                try:
                    found[own] = tuple(_as_held(t, weight, weights, platform) for t in found[own])
                except SetupError as error:
                    misfits.append(f"{matches[own].present[0]} {error}")
            members.append(tuple(found.get(own or "", ()) for own in held) if given else None)
        if any(members):
            changes.append(Change(weight, members))

    unknown = [
        name for name in tensors if name not in used and not _is_spare(name, module, weights)
    ]
    faults = {"lack tensors": missing, "do not fit": misfits, "have unknown names": unknown}
    remedy = "Nothing has changed. Give tensors as this model's checkpoint names and shapes them."
    if problems := [f"The new weights {k}: {list_examples(v)}." for k, v in faults.items() if v]:
        raise SetupError(" ".join([*problems, remedy]))
    if not changes:
        raise SetupError(f"The new weights are empty. {remedy}")
    return changes


def replaceable(module: StoredModule, weights: Weights) -> Iterator[Weight]:
    """Those that a complete update replaces."""
    for name, weight in planned_parameters(module).items():
        if any(own in weights.declared for own in _holdings(name, weight, weights)[0]):
            yield weight


def _holdings(name: str, weight: Weight, weights: Weights) -> list[tuple[str | None, ...]]:
    """The declared parameters that a weight holds, by member and then by stage."""
    return [weights.staged.get(member, (member,)) for member in declared_names(name, weight)]


def _is_spare(name: str, module: StoredModule, weights: Weights) -> bool:
    """Loading passes over it too. Outside the layers, a name could also be a slip."""
    if not module.owns(name) or SPARE.search(name) or name in weights.spare_biases:
        return True
    loaded = weights.checkpoint.tensors if weights.checkpoint else ()
    return not module.needs(name) and (name in loaded or bool(re.search(r"\.\d+\.", name)))


def _differ(a: Stored, b: Stored) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape != b.shape:
        return True
    x, y = a.view(), b.view()
    if x.dtype == y.dtype and not (a.on_device or b.on_device):  # Bits compare much faster.
        x, y = (values.view(f"u{values.itemsize}") for values in (x, y))
    return x is not y and bool((x != y).any())


def _as_held(stored: Stored, weight: Weight, weights: Weights, platform: str) -> Stored:
    if not isinstance(like := weight.get_value(), Packed):
        return stored
    if isinstance(stored, Tensor) and weights.rounded_to:
        stored = quantize(stored, weights.rounded_to)
    if isinstance(stored, Quantized) and stored.group_size % like.group_size == 0:
        if stored.group_size != like.group_size:
            stored = regroup(stored, like.group_size)
        given = {
            n: (p.shape[-1], storage_dtype(p.dtype, platform)) for n, p in stored.parts.items()
        }
        held = {n: (p.shape[-1], p.dtype) for n, p in vars(like).items() if hasattr(p, "shape")}
        if (stored.kind, given) == (like.kind, held):
            return stored
    raise SetupError(f"is not quantised as the engine's is ({weights.quantization})")
