"""Looked-up drafts in place of a drafter's own, row by row.

Which rows are replaced depends on the committed text alone, never on a sampled draft. To the
acceptance rule, a looked-up draft is then a sample from a distribution with one outcome.

A tree has room for both, so there nothing is replaced.
"""

import abc
import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal, ask
from jspec.drafters.trees import as_proposal, as_tree
from jspec.layers import CacheLayout
from jspec.layers.skipping import only_if
from jspec.sampling.tree import Tree


class Lookup(Drafter):
    """A drafter that copies its drafts from some text, and so knows when it has found a match."""

    @abc.abstractmethod
    def offer(
        self, state: PyTree, context: DraftContext
    ) -> tuple[Proposal, Bool[Array, " rows"] | bool, PyTree]:
        """Drafts with their lengths, the rows in which they beat a model's, and the new state."""

    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        found, _, state = self.offer(state, context)
        return found, state


class CombinedState(NamedTuple):
    lookup: PyTree
    inner: PyTree
    replaced: Bool[Array, " slots"]
    """Whether each sequence's last proposal was the lookup's."""


class Combined(Drafter):
    """Drafts by `lookup` for the rows in which it has a match, and by `inner` for the others."""

    def __init__(self, lookup: Lookup, inner: Drafter) -> None:
        self.lookup, self.inner, self.taps = lookup, inner, inner.taps
        self.branches, self.lookahead = inner.branches, inner.lookahead

    def init_state(self, layout: CacheLayout) -> CombinedState:
        states = self.lookup.init_state(layout), self.inner.init_state(layout)
        return CombinedState(*states, jnp.zeros(layout.num_slots, bool))

    def observe(self, state: CombinedState, seen: Observation) -> CombinedState:
        state = state._replace(lookup=self.lookup.observe(state.lookup, seen))
        if seen.from_tree or not seen.proposed:
            inner = self.inner.observe(state.inner, replace(seen, proposed=False))
            return state._replace(inner=inner)
        replaced = state.replaced[seen.slots]
        inner = _observe_beside(self.inner, state.inner, seen, replaced, len(state.replaced))
        return state._replace(inner=inner)

    def propose(
        self, state: CombinedState, context: DraftContext
    ) -> tuple[Proposal, CombinedState]:
        found, sure, lookup = self.lookup.offer(state.lookup, context)
        if context.num_nodes:
            own, inner = ask(self.inner, state.inner, context)
            return _merged([found, own], context), state._replace(lookup=lookup, inner=inner)
        proposal, inner, rows = _propose_beside(self.inner, state.inner, context, found, sure)
        replaced = state.replaced.at[context.slots].set(rows, mode="drop")
        return proposal, CombinedState(lookup, inner, replaced)


class Bypass(Drafter):
    """Takes the state of a `Combined`, and runs only its inner drafter."""

    def __init__(self, inner: Drafter) -> None:
        self.inner, self.taps = inner, inner.taps

    def observe(self, state: CombinedState, seen: Observation) -> CombinedState:
        return state._replace(inner=self.inner.observe(state.inner, seen))

    def propose(
        self, state: CombinedState, context: DraftContext
    ) -> tuple[Proposal, CombinedState]:
        proposal, inner = ask(self.inner, state.inner, context)
        return proposal, state._replace(inner=inner)


def _merged(proposals: list[Proposal], context: DraftContext) -> Proposal:
    """One tree, to which they take turns to add their best nodes."""
    trees = [as_tree(proposal, context) for proposal in proposals]
    ranks = [jnp.where(t.depths > 0, -jnp.arange(context.num_nodes)[None], -jnp.inf) for t in trees]
    paths = jnp.hstack([tree.paths for tree in trees])
    return as_proposal(Tree.best(paths, jnp.hstack(ranks), context.num_nodes))


def _propose_beside(
    drafter: Drafter,
    state: PyTree,
    context: DraftContext,
    found: Proposal,
    sure: Bool[Array, " rows"] | bool,
) -> tuple[Proposal, PyTree, Bool[Array, " rows"]]:
    """Use what was `found` where that is `sure`, or the drafter has nothing. Also says where.

    The drafter does not run in a round that needs it for no row.
    """
    assert found.lengths is not None
    usable = (found.lengths > 0) & (context.limits > 0)
    limits = jnp.where(usable & sure, 0, context.limits)
    work = functools.partial(ask, drafter, context=replace(context, limits=limits))
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, state)[0])
    needed = context.target.split.anywhere(limits.any())
    own, state = only_if(needed, lambda held: work(held[1]), (nothing, state))
    lengths = limits if own.lengths is None else jnp.minimum(own.lengths, limits)
    replaced = usable & ((lengths <= 0) | (own.tokens[:, 0] < 0))
    tokens, probs = jnp.where(replaced[:, None], found.tokens, own.tokens), own.probs
    if probs is not None:
        certain = jax.nn.one_hot(found.tokens, probs.shape[-1], dtype=probs.dtype)
        probs = jnp.where(replaced[:, None, None], certain, probs)
    return Proposal(tokens, jnp.where(replaced, found.lengths, lengths), probs), state, replaced


def _observe_beside(
    drafter: Drafter,
    state: PyTree,
    seen: Observation,
    replaced: Bool[Array, " rows"],
    num_slots: int,
) -> PyTree:
    """Show the drafter its own rows as `proposed`, then the others as not. The rest is padding."""

    def show(state: PyTree, rows: Bool[Array, " rows"], *, proposed: bool) -> PyTree:
        block = seen.block.without(~rows, num_slots)
        assert block.slots is not None
        part = replace(seen, slots=block.slots, block=block, proposed=proposed)
        needed = seen.target.split.anywhere(block.counts.any())
        return only_if(needed, lambda state: drafter.observe(state, part), state)

    return show(show(state, ~replaced, proposed=True), replaced, proposed=False)
