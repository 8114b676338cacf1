"""A stored array, known by shape and dtype before any of it is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    view: Callable[[], np.ndarray]
    """Maps the array into memory. Only the slices that are then touched are read from disk."""
