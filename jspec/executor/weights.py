"""The weights on the device. Programs take them as arguments, and nothing else refers to them."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.layers import Weight
from jspec.loader.adapters import Adapter, place_adapters
from jspec.loader.update import Change, replaceable
from jspec.models import Model
from jspec.plan import Plan
from jspec.plan.load import Modules, load_weights, read_weight
from jspec.sharding import Sharding
from jspec.utils.interrupts import uninterrupted
from jspec.utils.problems import as_setup_error


class DeviceWeights:
    """A `lent` target is loaded already, and belongs to another engine."""

    def __init__(self, plan: Plan, lent: Model | None = None) -> None:
        self._plan, self._lent = plan, lent
        self._structure: Any = None
        self.arrays: list[Any] = []
        """In the order in which programs take them. One that is not on the device is None."""
        self._offloaded: dict[int, tuple[np.ndarray, jax.sharding.Sharding]] = {}
        self._adapters: list[Adapter | None] = [None] * plan.config.max_loras
        self.version = "default"
        checkpoint = plan.weights.checkpoint
        self.can_reload = checkpoint is None or checkpoint.repository.tensors is None
        """Loading again would give these same values."""

        self._places: dict[int, range] = {}  # Of each of the plan's weights, by its id.
        modules, start = (plan.target, plan.drafting.drafter), 0
        for part in jax.tree.leaves(modules, is_leaf=lambda part: isinstance(part, Weight)):
            self._places[id(part)] = range(start, start := start + len(jax.tree.leaves(part)))

    @property
    def modules(self) -> Modules:
        """A view of the arrays. To change some, change the view and give it to `hold`."""
        return jax.tree.unflatten(self._structure, self.arrays)

    @property
    def is_whole(self) -> bool:
        return bool(self.arrays) and not any(array is None for array in self.arrays)

    def has_lost(self, weights: Iterable[Weight]) -> bool:
        """Whether any of these of the plan's is neither on the device nor offloaded."""
        places = (index for weight in weights for index in self._places[id(weight)])
        lost = (self.arrays[index] is None and index not in self._offloaded for index in places)
        return not self.is_whole and any(lost)

    def value(self, weight: Weight) -> Any:
        """What is held for one of the plan's. While it is offloaded, that is on the host."""
        arrays = [self._offloaded.get(i, (self.arrays[i],))[0] for i in self._places[id(weight)]]
        return jax.tree.unflatten(jax.tree.structure(weight.get_value()), arrays)

    def swap(self, weight: Weight, value: Any) -> None:
        """Programs that are in flight keep the old one."""
        places = self._places[id(weight)]
        self.arrays[places.start : places.stop] = jax.tree.leaves(value)

    def load(self) -> None:
        self.free()
        self.hold(load_weights(self._plan, self._lent))

    def hold(self, modules: Modules) -> None:
        """From the next program on, use these. They have the plan's shapes, so none recompiles."""
        self.arrays, self._structure = flatten(modules, self._plan.place.split)

    def change(self, changes: list[Change]) -> None:
        """One weight at a time, so that there is never a second copy of the model.

        If it fails midway, those still to come are dropped: a mixture must not pass for a model.
        """
        self.restore()
        done = 0
        try:
            for weight, members in changes:
                with as_setup_error():
                    new = read_weight(members, weight, self.value(weight))
                with uninterrupted():
                    self._drop([weight])
                    self.swap(weight, new)
                    done += 1
        except BaseException:
            with uninterrupted():
                self._drop(change.weight for change in changes[done:] if done)
            raise
        jax.block_until_ready(self.arrays)

    def hold_adapters(self, needed: set[Adapter]) -> list[Adapter | None]:
        """All that are then held, in order. One that is needed never moves."""
        if new := needed.difference(self._adapters):
            held = list(self._adapters)
            spare = [index for index, adapter in enumerate(held) if adapter not in needed]
            spare.sort(key=lambda index: held[index] is not None)
            for index, adapter in zip(spare, new, strict=False):
                held[index] = adapter
            self.change(place_adapters(self._plan.target, self._plan.weights, held))
            self._adapters = held
        return self._adapters

    def discard(self) -> None:
        """Drop what a complete update of the target would replace."""
        self._drop(replaceable(self._plan.target, self._plan.weights))

    def offload(self) -> None:
        """Move them to the host's memory, until `restore`."""
        for index in self._own():
            with uninterrupted():
                array, self.arrays[index] = self.arrays[index], None
                self._offloaded[index] = np.array(array), array.sharding
                array.delete()

    def restore(self) -> None:
        for index, (values, sharding) in list(self._offloaded.items()):
            self.arrays[index] = jax.device_put(values, sharding)
            del self._offloaded[index]

    def free(self) -> None:
        """Undo `load`, even while something still refers to what it allocated."""
        for index in self._own():
            self.arrays[index].delete()
        self.arrays, self._offloaded = [], {}
        self._adapters = [None] * len(self._adapters)

    def _own(self) -> list[int]:
        """The arrays on the device that were loaded here, and not given by someone else."""
        target = self._plan.target if self._lent is None else self._lent
        given = jax.tree.leaves((target, self._plan.drafting.drafter))
        return [
            index
            for index, (array, before) in enumerate(zip(self.arrays, given, strict=False))
            if array is not None and isinstance(before, jax.ShapeDtypeStruct)
        ]

    def _drop(self, weights: Iterable[Weight]) -> None:
        for index in (index for weight in weights for index in self._places[id(weight)]):
            self._offloaded.pop(index, None)
            array, self.arrays[index] = self.arrays[index], None
            if array is not None:
                array.delete()


def flatten(modules: PyTree, split: Sharding) -> tuple[list[Any], Any]:
    """Done once: walking hundreds of modules would cost more than launching a burst."""
    weights, structure = jax.tree.flatten(modules)
    if split.mesh.size > 1:
        weights = [_on_mesh(weight, split.sharding()) for weight in weights]
    return weights, structure


def _on_mesh(weight: Any, everywhere: jax.NamedSharding) -> Any:
    """The arrays of a user's drafter know nothing of the mesh. Every device gets a copy."""
    if getattr(getattr(weight, "sharding", None), "mesh", None) == everywhere.mesh:
        return weight
    values = np.asarray(weight)
    return jax.make_array_from_callback(values.shape, everywhere, lambda _: values)
