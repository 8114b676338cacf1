"""The round that MTP heads and EAGLE share: a few layers, run again on their own output.

Position t pairs the target's state there with the token at t + 1, and predicts the one at t + 2.
"""

import abc
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal, limits_within
from jspec.drafters.learned import keep_newest
from jspec.drafters.trees import Expansion, Level, grow_tree, over_beam
from jspec.layers import Block, CacheLayout, LayerOutput
from jspec.models import Model
from jspec.pallas_kernels import Selection
from jspec.sampling.tree import pick


class ChainState(NamedTuple):
    cache: PyTree
    output: Float[Array, "slots 1 embed"]
    """At each sequence's newest position, where it predicts the first draft."""
    selection: Selection | None
    """That position's too, for a sparse layer whose later steps share it."""


class ChainedDrafter(Drafter):
    """Later drafts feed it its own output in place of the target's state.

    What those steps cache is a guess even if the drafts are right, so `observe` runs every
    committed position again, on the target's states.
    """

    branches = True
    hidden_size: int
    max_length: int
    selected: int = 0
    """The size of the selection that `step` hands on, if it does."""

    @abc.abstractmethod
    def init_cache(self, layout: CacheLayout) -> PyTree: ...

    @abc.abstractmethod
    def step(
        self, target: Model, states: Float[Array, "rows width embed"], block: Block, cache: PyTree
    ) -> LayerOutput:
        """The block's tokens are those that follow `states`."""

    @abc.abstractmethod
    def predict(
        self, target: Model, output: Float[Array, "rows embed"]
    ) -> Float[Array, "rows any_vocab"]:
        """Logits by the target's token ids."""

    def read(
        self, taps: tuple[Array, ...], hidden: Float[Array, "rows width embed"]
    ) -> Float[Array, "rows width embed"]:
        """The target's state, as `step` takes it."""
        return hidden

    def init_state(self, layout: CacheLayout) -> ChainState:
        shapes = (layout.num_slots, 1, self.selected), (layout.num_slots, 1)
        return ChainState(
            self.init_cache(layout),
            jnp.zeros((layout.num_slots, 1, self.hidden_size), jnp.float32),
            Selection(*(jnp.zeros(s, jnp.int32) for s in shapes)) if self.selected else None,
        )

    def observe(self, state: ChainState, seen: Observation) -> ChainState:
        states = self.read(seen.taps, seen.hidden)
        block = replace(seen.block, tokens=seen.next_tokens)
        output, cache, selection = self.step(seen.target, states, block, state.cache)
        return ChainState(cache, *keep_newest(state[1:], (output, selection), seen))

    def propose(self, state: ChainState, context: DraftContext) -> tuple[Proposal, ChainState]:
        # Until a sequence has two tokens, the target has run on nothing of it.
        limits = limits_within(context, self.max_length) * (context.lengths > 1)
        output, selection = jax.tree.map(lambda held: held[context.slots], state[1:])
        if context.num_nodes:
            proposal, cache = self._grow(context, limits, output, selection, state.cache)
            return proposal, state._replace(cache=cache)
        drafts = jnp.zeros((len(limits), context.num_drafts), jnp.int32)
        proposal, cache = self.chain(context, limits, drafts, [], output, state.cache, selection)
        return proposal, state._replace(cache=cache)

    def choose(
        self,
        context: DraftContext,
        output: Float[Array, "rows 1 embed"],
        drafts: Int[Array, "rows drafts"],
        step: Int[Array, ""] | int,
    ) -> tuple[Int[Array, "rows drafts"], Float[Array, "rows vocab"] | None]:
        """`drafts`, with number `step` drawn from `output`, and the distribution that it had."""
        token, probs = context.sample(self.predict(context.target, output[:, 0]), drafts, step)
        return drafts.at[:, step].set(token), probs

    def chain(
        self,
        context: DraftContext,
        limits: Int[Array, " rows"],
        drafts: Int[Array, "rows drafts"],
        made: list[Float[Array, "rows vocab"] | None],
        output: Float[Array, "rows 1 embed"],
        cache: PyTree,
        selection: Selection | None = None,
    ) -> tuple[Proposal, PyTree]:
        """Fill `drafts`, from the one that `output` predicts. Any before it were `made` already."""

        def draft(carry: tuple[Array, Array, PyTree], step: Array) -> tuple[PyTree, Array | None]:
            output, drafts, cache = carry
            tokens = lax.dynamic_index_in_dim(drafts, step - 1, axis=1)
            place, counts = context.lengths - 2 + step - len(made), step < limits
            block = context.block(tokens, place, counts.astype(jnp.int32))
            block = replace(block, selection=selection)
            output, cache, _ = self.step(context.target, output, block, cache)
            drafts, probs = self.choose(context, output, drafts, step)
            return (output, drafts, cache), probs

        drafts, first = self.choose(context, output, drafts, len(made))
        (_, drafts, cache), rest = lax.scan(
            draft, (output, drafts, cache), jnp.arange(len(made) + 1, context.num_drafts)
        )
        if first is None or rest is None:
            return Proposal(drafts, limits), cache
        early: list[Any] = [*made, first]
        probs = jnp.concatenate([jnp.stack(early), rest]).swapaxes(0, 1)
        return Proposal(drafts, limits, probs), cache

    def _grow(
        self,
        context: DraftContext,
        limits: Int[Array, " rows"],
        output: Float[Array, "rows 1 embed"],
        selection: Selection | None,
        cache: PyTree,
    ) -> tuple[Proposal, PyTree]:
        """Each level runs all the nodes again, each on its parent's output."""
        predict = functools.partial(over_beam, functools.partial(self.predict, context.target))
        selection = jax.tree.map(lambda held: held.repeat(context.num_nodes, 1), selection)

        def expand(level: Level, cache: PyTree) -> tuple[Expansion, PyTree]:
            block = context.tree_block(level.tree, level.step < limits, anchor=False)
            block = replace(block, selection=selection)
            output, cache, _ = self.step(context.target, level.memory, block, cache)
            output = pick(output, level.beam)
            return Expansion(predict(output), output), cache

        return grow_tree(context, limits, Expansion(predict(output), output), expand, cache)
