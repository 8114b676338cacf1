"""Inputs that a batch does not use. They are zeros that stay on the device, and are never sent."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree


@dataclass(frozen=True)
class Blank:
    """Stands for an array of zeros. A program can be lowered with it, and `Blanks` fills it in."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.zeros(self.shape, dtype or self.dtype)


def blank_like(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: Blank(array.shape, array.dtype), arrays)


def stack(*arrays: Any) -> Any:
    """`np.stack`, which keeps blanks blank if all are."""
    if all(isinstance(array, Blank) for array in arrays):
        return replace(arrays[0], shape=(len(arrays), *arrays[0].shape))
    return np.stack(arrays)


class Blanks(dict[Blank, Array]):
    """The arrays that blanks stand for, each made when it is first needed."""

    def __init__(self, sharding: jax.sharding.Sharding) -> None:
        self._sharding = sharding

    def __missing__(self, blank: Blank) -> Array:
        zeros = np.asarray(blank)
        self[blank] = jax.make_array_from_callback(blank.shape, self._sharding, zeros.__getitem__)
        return self[blank]

    def fill(self, inputs: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self[leaf] if isinstance(leaf, Blank) else leaf, inputs)
