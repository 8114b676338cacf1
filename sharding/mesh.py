"""The device mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

TENSOR = "tensor"


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """A tensor-parallel mesh over `devices`. One device is a mesh of one."""
    return Mesh(np.array(devices), (TENSOR,))
