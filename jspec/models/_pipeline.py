"""Runs layers that are spread over pipeline stages, inside the compiled program.

Every stage runs the same slots, each with its own weights and cache, and skips those that it does
not use. At each tick a stage runs one part of the block and hands it to the next stage:

    tick       0  1  2  3
    stage 0    a  b  c
    stage 1       a  b  c
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.layers import Block
from jspec.layers.lora import with_adapters
from jspec.layers.skipping import only_if
from jspec.pallas_kernels import Selection
from jspec.sharding import IDLE, STAGE, Schedule, Sharding


class Stream(NamedTuple):
    """All that crosses from one stage to the next."""

    x: Float[Array, "rows width embed"]
    taps: tuple[Float[Array, "rows width embed"], ...]
    selection: Selection | None


@dataclass(frozen=True)
class Pipeline:
    split: Sharding
    schedule: Schedule
    selected: tuple[int, ...]
    """For each slot, the size of the selection that it takes from the layer before, or zero."""

    def __call__(
        self,
        slots: Sequence[Any],
        taps: tuple[int, ...],
        block: Block,
        cache: list[PyTree],
        x: Float[Array, "rows width embed"],
    ) -> tuple[Stream, list[PyTree]]:
        """The last stage's result, on every stage.

        In prefill the rows go in several parts, in order. That keeps the stages busy at once, but
        each part reads the weights again, so it would not pay in decoding.
        """
        stages, stage, rows = len(self.schedule[0]), lax.axis_index(STAGE), len(x)
        most = 4 * stages if block.is_prefill else 1
        parts = max(n for n in range(1, most + 1) if rows % n == 0)
        xs, blocks = jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:]), (x, block))
        ring = [(source, (source + 1) % stages) for source in range(stages)]

        def enter(x: Array) -> Stream:
            shapes = (*x.shape[:2], max(self.selected)), x.shape[:2]
            selection = Selection(*(jnp.zeros(shape, jnp.int32) for shape in shapes))
            return Stream(x, (x,) * len(taps), selection if any(self.selected) else None)

        def tick(carry: tuple[Stream, list[PyTree]], time: Array) -> tuple[PyTree, Stream]:
            (stream, cache), part = carry, time - stage
            x, block = jax.tree.map(lambda a: a[jnp.clip(part, 0, parts - 1)], (xs, blocks))
            stream = jax.tree.map(functools.partial(jnp.where, stage == 0), enter(x), stream)
            busy, new_cache = (
                (part >= 0) & (part < parts) & self.split.anywhere(block.counts.any()),
                [],
            )
            for slot, layers, selected, held in zip(
                slots, self.schedule, self.selected, cache, strict=True
            ):
                where = np.array(layers, np.int32), busy
                stream, held = run_slot(slot, block, *where, (stream, held), taps, bool(selected))
                new_cache.append(held)
            return (lax.ppermute(stream, STAGE, ring), new_cache), stream._replace(selection=None)

        (_, cache), streams = lax.scan(tick, (enter(xs[0]), cache), jnp.arange(parts + stages - 1))
        finished = jax.tree.map(
            lambda a: jnp.where(stage == stages - 1, a[stages - 1 :].reshape(x.shape), 0), streams
        )
        return lax.psum(finished, STAGE), cache


@functools.partial(jax.jit, static_argnames=("taps", "takes"))
def run_slot(
    slot: Any,
    block: Block,
    layers: Int[Array, " stages"],
    busy: Bool[Array, ""],
    held: tuple[Stream, PyTree],
    taps: tuple[int, ...],
    takes: bool,
) -> tuple[Stream, PyTree]:
    """`layers` says which of the model's the slot holds on each stage."""
    layer, slot = layers[lax.axis_index(STAGE)], with_adapters(slot, block)

    def run(held: tuple[Stream, PyTree]) -> tuple[Stream, PyTree]:
        (x, tapped, handed), cache = held
        x, cache, selection = slot(x, replace(block, selection=handed if takes else None), cache)
        seen = (jnp.where(tap == layer + 1, x, old) for tap, old in zip(taps, tapped, strict=True))
        return Stream(x, tuple(seen), handed and (selection or handed)), cache

    return only_if(busy & (layer != IDLE), run, held)
