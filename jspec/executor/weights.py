"""The weights on the device. Programs take them as arguments, and nothing else refers to them."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jspec.models import Model
from jspec.plan import Plan
from jspec.plan.load import Modules, load_weights
from jspec.sharding import Sharding


class DeviceWeights:
    """A `lent` target is loaded already, and belongs to another engine."""

    def __init__(self, plan: Plan, lent: Model | None = None) -> None:
        self._plan, self._lent = plan, lent
        self._structure: Any = None
        self.arrays: list[Array] = []
        """In the order in which programs take them. Empty until they are loaded."""

    @property
    def modules(self) -> Modules:
        """A view of the arrays. To change some, change the view and give it to `hold`."""
        return jax.tree.unflatten(self._structure, self.arrays)

    def load(self) -> None:
        self.hold(load_weights(self._plan, self._lent))

    def hold(self, modules: Modules) -> None:
        """From the next program on, use these. They have the plan's shapes, so none recompiles."""
        self.arrays, self._structure = flatten(modules, self._plan.place.split)

    def free(self) -> None:
        """Undo `load`, even while something still refers to what it allocated."""
        arrays, self.arrays = self.arrays, []
        target = self._plan.target if self._lent is None else self._lent
        given = jax.tree.leaves((target, self._plan.drafting.drafter))
        for array, before in zip(arrays, given, strict=False):
            if isinstance(before, jax.ShapeDtypeStruct):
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
