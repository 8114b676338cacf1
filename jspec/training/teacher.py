"""The target's states over rows of text, computed on the target's own mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Array

from jspec.drafters.none import NoDrafter
from jspec.executor.inputs import join_replicas
from jspec.executor.programs import Programs
from jspec.layers import Block, CacheLayout, Weight
from jspec.learning.objectives import Lesson
from jspec.learning.rows import PIECE, Row, Turn, lay_out
from jspec.models import Model
from jspec.pallas_kernels import Kernels, Packed, from_storage, unpack
from jspec.plan import Plan


class Teacher:
    """States are kept for later epochs while they fit in half of the host's free memory."""

    def __init__(
        self, plan: Plan, target: Model, taps: tuple[int, ...], rows: list[list[Turn]], length: int
    ) -> None:
        self._programs = Programs(target, NoDrafter(), plan.place)
        self._rows, self._length = rows, length
        self._replicas = plan.config.data_parallel_size
        self._program = self._programs.lower(
            _read_states, None, self._joined([]), taps=taps, kernels=plan.place.kernels
        ).compile()
        size = (len(taps) + 1) * length * plan.target.hidden_size * 2
        self._capacity = psutil.virtual_memory().available // 2 // size
        self._kept: dict[int, Lesson] = {}

    def lessons(self, numbers: Sequence[int]) -> list[Lesson]:
        found = {number: self._kept[number] for number in numbers if number in self._kept}
        missing = list({*numbers} - found.keys())
        for first in range(0, len(missing), self._replicas):
            wanted = missing[first : first + self._replicas]
            rows = self._joined(wanted)
            _, states = jax.device_get(self._program(self._programs.weights, None, rows))
            together = Lesson(rows, *states)
            for index, number in enumerate(wanted):
                own: Any = index if self._replicas > 1 else ...
                found[number] = jax.tree.map(lambda part, own=own: part[own], together)
                if len(self._kept) < self._capacity:
                    self._kept[number] = found[number]
        return [found[number] for number in numbers]

    def _joined(self, numbers: list[int]) -> Row:
        """A row for each replica."""
        texts = [self._rows[n] for n in numbers] + [[]] * (self._replicas - len(numbers))
        return join_replicas([lay_out(turns, self._length) for turns in texts])


def _read_states(
    target: Model, _: Any, state: None, row: Row, *, taps: tuple[int, ...], kernels: Kernels
) -> tuple[None, tuple[tuple[Array, ...], Array]]:
    """A pass of prefill with a cache of its own, in which piece i of the row takes page i."""
    count = len(row.tokens) // PIECE
    pieces, first, end = jnp.arange(count), row.first[::PIECE], row.end[::PIECE]
    counts = jnp.clip(end - pieces * PIECE, 0, PIECE)
    block = Block(
        tokens=row.tokens.reshape(count, PIECE),
        starts=jnp.where(counts > 0, pieces * PIECE - first, 0),
        counts=counts,
        page_table=jnp.minimum(first[:, None] // PIECE + pieces[None], count - 1),
        kernels=kernels,
        slots=jnp.where(counts > 0, first // PIECE, count),
        is_prefill=True,
    )
    output = target(block, target.init_cache(CacheLayout(count, PIECE, count)), taps)

    def flat(states: Array) -> Array:
        states = jnp.where(block.real[..., None], states, 0)
        return states.reshape(count * PIECE, -1).astype(jnp.bfloat16)

    return state, jax.tree.map(flat, (output.taps, output.hidden))


def values_of(weight: Weight) -> np.ndarray:
    """One of the target's weights as plain numbers, on the host."""
    held = weight.get_value()
    values = unpack(held) if isinstance(held, Packed) else from_storage(held)
    return np.asarray(values)[: weight.stored_shape[0]]
