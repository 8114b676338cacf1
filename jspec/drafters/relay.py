"""Several MTP modules in a relay: each makes one draft, from the outputs of the one before it.

At position t, module m pairs its predecessor's output there with the token at t + 1 + m. It can
therefore go only as far as m positions behind the first. With the text a b c d, and drafts x and y:

    position    0   1   2
    module 0    b   c   d    predicts x
    module 1    c   d   x    predicts y
    module 2    d   x   y

Drafts beyond the number of modules come from the last one, run again on its own output.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import (
    DraftContext,
    Drafter,
    Observation,
    Proposal,
    limits_within,
    read_history,
)
from jspec.drafters.chained import ChainedDrafter
from jspec.drafters.trees import Expansion, Level, grow_tree, over_beam
from jspec.layers import Block, CacheLayout
from jspec.sampling.tree import pick


class RelayState(NamedTuple):
    caches: list[PyTree]
    recent: list[Float[Array, "slots modules embed"]]
    """Each module's last few outputs. That of position t is at t modulo their number."""


class Relay(Drafter):
    branches = True

    def __init__(self, modules: Sequence[ChainedDrafter]) -> None:
        self.modules = nnx.List(modules)
        self.taps, self.lookahead = modules[0].taps, len(modules)

    def init_state(self, layout: CacheLayout) -> RelayState:
        shape = layout.num_slots, len(self.modules), self.modules[0].hidden_size
        caches = [module.init_cache(layout) for module in self.modules]
        return RelayState(caches, [jnp.zeros(shape, jnp.float32) for _ in caches])

    def observe(self, state: RelayState, seen: Observation) -> RelayState:
        """Prefill reads the prompt ahead. What it caches past the end, the next round replaces."""
        states = self.modules[0].read(seen.taps, seen.hidden)
        block, new = replace(seen.block, tokens=seen.next_tokens), RelayState([], [])
        for module, cache, recent in zip(self.modules, *state, strict=True):
            output, cache, _ = module.step(seen.target, states, block, cache)
            new.caches.append(cache)
            new.recent.append(_remember(recent, output, block))
            if seen._history is None:
                block, states = _one_back(block, output, recent)
            else:
                ahead = block.positions + 1 + len(new.caches)
                block = replace(block, tokens=read_history(seen._history, seen.slots, ahead))
                states = output
        return new

    def propose(self, state: RelayState, context: DraftContext) -> tuple[Proposal, RelayState]:
        # A shorter text has no position for the last module.
        is_ready = context.lengths > len(self.modules)
        limits = limits_within(context, self.modules[0].max_length) * is_ready
        roots = [
            _recall(recent, context.slots, context.lengths - 2 - index)
            for index, recent in enumerate(state.recent[: context.num_drafts])
        ]
        draft = self._grow if context.num_nodes else self._chain
        proposal, caches = draft(context, limits, roots, list(state.caches))
        return proposal, state._replace(caches=caches)

    def _chain(
        self,
        context: DraftContext,
        limits: Int[Array, " rows"],
        roots: list[Float[Array, "rows 1 embed"]],
        caches: list[PyTree],
    ) -> tuple[Proposal, list[PyTree]]:
        """Module m runs on the first m drafts. `roots` are the outputs just before those."""
        drafts = jnp.zeros((len(limits), context.num_drafts), jnp.int32)
        outputs, made = roots[0], list[Array | None]()
        for index in range(1, len(roots)):
            drafts, probs = self.modules[index - 1].choose(
                context, outputs[:, -1:], drafts, index - 1
            )
            starts, counts = context.lengths - 1 - index, jnp.where(index < limits, index, 0)
            block = context.block(drafts[:, :index], starts.clip(0), counts)
            outputs, caches[index], _ = self.modules[index].step(
                context.target, outputs, block, caches[index]
            )
            outputs, made = jnp.hstack([roots[index], outputs]), [*made, probs]
        last = len(made)
        proposal, caches[last] = self.modules[last].chain(
            context, limits, drafts, made, outputs[:, -1:], caches[last]
        )
        return proposal, caches

    def _grow(
        self,
        context: DraftContext,
        limits: Int[Array, " rows"],
        roots: list[Float[Array, "rows 1 embed"]],
        caches: list[PyTree],
    ) -> tuple[Proposal, list[PyTree]]:
        """Each level's module runs on all the nodes, and leaves the next one its inputs."""
        last = len(roots) - 1

        def predict(index: int, outputs: Array) -> Array:
            return over_beam(
                functools.partial(self.modules[index].predict, context.target), outputs
            )

        def expand(level: Level, caches: list[PyTree]) -> tuple[Expansion, list[PyTree]]:
            index, caches = level.step if isinstance(level.step, int) else last, list(caches)
            behind = replace(context, lengths=(context.lengths - index).clip(1))
            block = behind.tree_block(level.tree, level.step < limits, anchor=False)
            outputs, caches[index], _ = self.modules[index].step(
                context.target, level.memory, block, caches[index]
            )
            of_parents = pick(jnp.hstack([roots[index], outputs]), level.tree.parents + 1)
            own = pick(outputs, level.beam)
            return Expansion(predict(index, own), own, of_parents if index < last else None), caches

        first = Expansion(predict(0, roots[0]), roots[0])
        return grow_tree(context, limits, first, expand, caches, unrolled=max(last - 1, 0))


def _remember(
    recent: Float[Array, "slots modules embed"],
    output: Float[Array, "rows width embed"],
    block: Block,
) -> Float[Array, "slots modules embed"]:
    assert block.slots is not None
    num_slots, size, _ = recent.shape
    is_recent = block.real & (block.positions >= block.extent[1][:, None] - size)
    slots = jnp.where(is_recent, block.slots[:, None], num_slots)
    return recent.at[slots, block.positions % size].set(output, mode="drop")


def _recall(
    recent: Float[Array, "slots modules embed"],
    slots: Int[Array, " rows"],
    positions: Int[Array, " rows"],
) -> Float[Array, "rows 1 embed"]:
    return recent[slots, positions % recent.shape[1]][:, None]


def _one_back(
    block: Block,
    output: Float[Array, "rows width embed"],
    recent: Float[Array, "slots modules embed"],
) -> tuple[Block, Float[Array, "rows width embed"]]:
    """The next module's block and states: the same tokens, a position earlier if they can be."""
    assert block.slots is not None
    moves = block.starts > 0
    earlier = jnp.hstack([_recall(recent, block.slots, block.starts - 1), output[:, :-1]])
    block = replace(
        block,
        tokens=jnp.where(moves[:, None], block.tokens, jnp.roll(block.tokens, -1, 1)),
        starts=block.starts - moves,
        counts=(block.counts - ~moves).clip(0),
    )
    return block, jnp.where(moves[:, None, None], earlier, output)
