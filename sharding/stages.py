"""Cuts a stack of layers into pipeline stages that can all run one program."""

import difflib
from collections.abc import Hashable, Sequence

import numpy as np

Schedule = tuple[tuple[int, ...], ...]
"""For each slot of the program, the layer that each stage runs in it, or `IDLE`."""
IDLE = -1


def schedule_stages(kinds: Sequence[Hashable], stages: int) -> Schedule:
    """Only layers of one kind can share a slot. A stage pays in memory for its idle slots too.

    The kinds "aab", "aba" take the slots a, a, b, a: ((0, -1), (1, 3), (2, 4), (-1, 5)).
    """
    slots: list[tuple[Hashable, dict[int, int]]] = []
    for stage, layers in enumerate(np.array_split(np.arange(len(kinds)), stages)):
        own = [(kinds[layer], {stage: int(layer)}) for layer in layers]
        matcher = difflib.SequenceMatcher(None, [s[0] for s in slots], [s[0] for s in own], False)
        merged = []
        for verdict, i, j, k, m in matcher.get_opcodes():
            if verdict == "equal":
                merged += [(a[0], a[1] | b[1]) for a, b in zip(slots[i:j], own[k:m], strict=True)]
            else:
                merged += slots[i:j] + own[k:m]
        slots = merged
    return tuple(tuple(users.get(stage, IDLE) for stage in range(stages)) for _, users in slots)
