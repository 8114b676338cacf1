"""Grows the likeliest tree of drafts, a level at a time, in arrays of fixed shapes.

A node's score is the logarithm of its path's chance. No child outscores its parent, so the best
nodes always form a tree. Each level gives children to the best of the newest nodes, its beam, and
then keeps the best nodes of any depth.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import DraftContext, Proposal
from jspec.sampling.tree import Tree, pick


class Expansion(NamedTuple):
    """What a drafter makes of the anchor, or of a beam of nodes."""

    logits: Float[Array, "rows beam any_vocab"]
    """With a beam of one, all the nodes share them."""
    memory: PyTree = None
    """Arrays of `[rows, beam, ...]`, which the children inherit."""
    revised: PyTree = None
    """Arrays of `[rows, nodes, ...]`, to take the place of what the present nodes inherited."""


class Level(NamedTuple):
    """The tree so far, whose deepest nodes have `step` drafts on their paths."""

    step: Int[Array, ""] | int
    tree: Tree
    memory: PyTree
    """What each node inherited."""
    beam: Int[Array, "rows beam"]
    """The nodes to expand."""


def grow_tree(
    context: DraftContext,
    limits: Int[Array, " rows"],
    first: Expansion,
    expand: Callable[[Level, PyTree], tuple[Expansion, PyTree]],
    state: PyTree = None,
    beam: int | None = None,
    unrolled: int = 0,
) -> tuple[Proposal, PyTree]:
    """`first` follows the anchor. `expand` is called for each later level, and passes `state` on.

    With a `beam` and a number of children as large as the tree, no tree has better scores.
    The first `unrolled` of those levels are traced one by one, and have an `int` as their step.
    """
    rows, nodes, depth = len(limits), context.num_nodes, context.num_drafts
    beam = min(beam or context.beam, nodes)

    def extend(held: PyTree, parents: PyTree, step: Array | int, found: Expansion) -> PyTree:
        (paths, scores, memory), (parent_paths, parent_scores) = held, parents
        chances, tokens = context.candidates(
            found.logits, parent_paths[:, : found.logits.shape[1]], step
        )
        chances = jnp.where(step < limits[:, None, None], chances, -jnp.inf)
        own = (parent_scores[..., None] + chances).reshape(rows, -1)
        is_new = jnp.arange(depth)[None, None, None] == step
        longer = jnp.where(is_new, tokens[..., None], parent_paths[:, :, None])
        scores, kept = lax.top_k(jnp.hstack([scores, own]), nodes)  # Ties go to the shallower.
        paths = pick(jnp.hstack([paths, longer.reshape(rows, -1, depth)]), kept)
        source = jnp.where(kept < nodes, kept, nodes + (kept - nodes) // tokens.shape[2])
        memory = memory if found.revised is None else found.revised
        memory = jax.tree.map(lambda *both: pick(jnp.hstack(both), source), memory, found.memory)
        return jnp.where(scores[..., None] > -jnp.inf, paths, -1), scores, memory

    def level(carry: PyTree, step: Array | int) -> tuple[PyTree, None]:
        (paths, scores, memory), state = carry
        best, chosen = lax.top_k(jnp.where(Tree(paths).depths == step, scores, -jnp.inf), beam)
        found, state = expand(Level(step, Tree(paths), memory, chosen), state)
        return (extend(carry[0], (pick(paths, chosen), best), step, found), state), None

    empty = jnp.full((rows, nodes, depth), -1, jnp.int32)
    memory = jax.tree.map(lambda array: array.repeat(nodes, 1), first.memory)
    nothing, anchor = jnp.full((rows, nodes), -jnp.inf), (empty[:, :1], jnp.zeros((rows, 1)))
    held = extend((empty, nothing, memory), anchor, 0, first)
    for step in range(1, depth)[:unrolled]:
        (held, state), _ = level((held, state), step)
    if depth > 1 + unrolled:
        (held, state), _ = lax.scan(level, (held, state), jnp.arange(1 + unrolled, depth))
    return as_proposal(Tree(held[0])), state


def as_proposal(tree: Tree) -> Proposal:
    return Proposal(tree.tokens, tree.sizes, parents=tree.parents)


def as_tree(proposal: Proposal, context: DraftContext) -> Tree:
    """What can be verified of it. A chain is a tree with no branch."""
    tokens, lengths, _, parents = proposal
    index = jnp.arange(tokens.shape[1])[None]
    usable = (tokens >= 0) & (tokens < context.target.vocab_size)
    usable &= True if lengths is None else index < lengths[:, None]
    parents, shape = (
        index - 1 if parents is None else parents,
        (context.num_nodes, context.num_drafts),
    )
    return Tree.from_parents(tokens.astype(jnp.int32), parents, usable, context.limits, shape)


def over_beam(function: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    """For a function of `[rows, ...]`, and arrays of `[rows, beam, ...]`."""
    shape = jax.tree.leaves(arrays)[0].shape[:2]
    results = function(*jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays))
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), results)
