"""Saves the weights that are drafting, in the layout that the drafter came in."""

from collections.abc import Iterator

import numpy as np

from jspec.executor.weights import DeviceWeights
from jspec.layers import Weight
from jspec.layers.fusion import declared_names
from jspec.loader.weight_mapping import find_parameter, parameters, without_wrappers
from jspec.plan import Plan


def read_tensors(plan: Plan, weights: DeviceWeights) -> dict[str, np.ndarray]:
    """Copies on the host, by their names in the drafter's checkpoint."""
    module, planned = plan.drafting.module, plan.drafting.weights
    assert module is not None and planned is not None and planned.checkpoint is not None
    stored, tensors = planned.checkpoint.tensors, {}
    names = {without_wrappers(name): name for name in stored}
    for name, weight in parameters(module).items():
        held = np.array(weights.value(weight))
        held = held.view(plan.place.dtype) if held.dtype == np.uint16 else held
        for own, values in zip(declared_names(name, weight), _members(weight, held), strict=True):
            if declared := planned.declared.get(own):
                [tensor] = find_parameter(declared, stored, names).present
                tensors[tensor] = values[: declared.shape[0]]  # A vocabulary may be padded.
    return tensors


def _members(weight: Weight, held: np.ndarray) -> Iterator[np.ndarray]:
    """`split_members`, with nothing to compile."""
    like, start = weight.get_value(), 0
    if not weight.members:
        yield held
    for member in weight.members:
        own = member.within(like, 0)
        values, places = (
            np.empty(own.shape, held.dtype),
            own.sharding.devices_indices_map(own.shape),
        )
        for device, index in like.sharding.devices_indices_map(like.shape).items():
            values[places[device]] = held[index][start : start + member.outputs]
        start += member.outputs
        yield values
