"""The device mesh."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh

DATA, STAGE = "data", "stage"


def make_mesh(
    devices: Sequence[Any] | None, stages: int = 1, ways: int = 1, replicas: int = 1
) -> Mesh | AbstractMesh:
    """Replicas of stages of `ways` neighbouring devices. Without devices, a mesh to plan on.

    A stage has an axis for each prime factor of `ways`, so that an array can be split over any
    divisor of it: 8 key heads on 16 devices take three of the four axes.
    """
    factors: list[int] = []
    for factor in range(2, ways + 1):
        while ways % factor == 0:
            factors.append(factor)
            ways //= factor
    shape, names = (
        (replicas, stages, *factors),
        (DATA, STAGE, *(f"tensor{i}" for i in range(len(factors)))),
    )
    if devices is None:
        return AbstractMesh(shape, names)
    return Mesh(np.array(devices[: math.prod(shape)]).reshape(shape), names)
