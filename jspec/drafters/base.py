"""The drafter interface. Its methods are traced into the programs, so they are pure JAX."""

import abc
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.layers import Block, CacheLayout
from jspec.models import Model
from jspec.sampling.sampler import Sampler
from jspec.sampling.tree import Tree
from jspec.utils.errors import SetupError

_BEAM = 8


class Proposal(NamedTuple):
    """Guesses at each row's next tokens, as target token ids."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"] | None = None
    """How many of them to verify; all, by default. With `probs`, whether a draft is verified may
    depend on the drafts before it, but not on its own value or a later one's."""
    probs: Float[Array, "rows drafts vocab"] | None = None
    """The distributions that `DraftContext.sample` drew `tokens` from, if it did."""
    parents: Int[Array, "rows drafts"] | None = None
    """For a tree: the earlier draft that each follows, or -1 for the text itself. Put likelier
    drafts first, since a row that is short of room verifies only the first few."""


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """What `propose` can see. Rows with a limit of zero may be padding, and must be left alone."""

    target: Model
    """Lends its `embed(tokens)`, `logits(hidden)`, `vocab_size` and `hidden_size`."""
    num_drafts: int
    """The length of a chain, and the greatest depth of a tree."""
    num_nodes: int = 0
    """If it is not zero, the proposal may be a tree of so many drafts."""
    num_children: int = 1
    """The most that a node of that tree should have."""
    slots: Int[Array, " rows"]
    """Each row's index into per-sequence state. That of a padding row is past the end."""
    lengths: Int[Array, " rows"]
    """Tokens so far, prompt included. The first draft is for this position."""
    limits: Int[Array, " rows"]
    """The most drafts that each row can use in a line. A chain has pages for no more."""
    _room: Int[Array, " rows"] | None = None
    """The most nodes that each row has pages for."""
    _history: Int[Array, "slots max_len"]
    _sampler: Sampler
    _pages: Block
    """An empty block of these rows, for its page tables."""
    _target_cache: PyTree = None
    """To be read only. It holds every position but the last."""

    @property
    def beam(self) -> int:
        """How many nodes of a level are worth some work of their own, to find their children."""
        return min(self.num_children, _BEAM)

    @property
    def max_length(self) -> int:
        return self._history.shape[1]

    def tokens(self, positions: Int[Array, "#rows n"]) -> Int[Array, "rows n"]:
        """The tokens at `positions`, and -1 outside a row's length."""
        known = (positions >= 0) & (positions < self.lengths[:, None])
        return jnp.where(known, read_history(self._history, self.slots, positions), -1)

    def last_tokens(self, count: int) -> Int[Array, "rows count"]:
        return self.tokens(self.lengths[:, None] + jnp.arange(-count, 0)[None])

    def block(
        self,
        tokens: Int[Array, "rows width"],
        starts: Int[Array, " rows"],
        counts: Int[Array, " rows"],
    ) -> Block:
        """Input for layers that keep a cache in the rows' pages."""
        return replace(self._pages, tokens=tokens, starts=starts, counts=counts)

    def tree_block(self, tree: Tree, wanted: Bool[Array, " rows"], *, anchor: bool) -> Block:
        """The anchor and a tree's nodes. Or the nodes alone, each a position earlier."""
        assert self._room is not None
        tokens = jnp.hstack([self.last_tokens(1).clip(0)] * anchor + [tree.tokens])
        counts = jnp.where(wanted, jnp.minimum(tree.sizes, self._room) + anchor, 0)
        branches = tree.branches(self.lengths - 1 + anchor, anchor=anchor)
        return replace(self.block(tokens, self.lengths - 1, counts), branches=branches)

    def sample(
        self,
        logits: Float[Array, "rows any_vocab"],
        drafts: Int[Array, "rows drafts"],
        step: Int[Array, ""] | int,
    ) -> tuple[Int[Array, " rows"], Float[Array, "rows vocab"] | None]:
        """Choose draft number `step` as each row's options ask, given `drafts[:, :step]`.

        Also returns the probabilities for `Proposal`, or None if drafts are never sampled. `logits`
        are indexed by target token id, and may be padded to another size than the target's.
        """
        return self._sampler.draft(self._fitted(logits), drafts, step, step < self.limits)

    def candidates(
        self,
        logits: Float[Array, "rows beam any_vocab"],
        paths: Int[Array, "rows beam depth"],
        step: Int[Array, ""] | int,
    ) -> tuple[Float[Array, "rows beam children"], Int[Array, "rows beam children"]]:
        """`sample` for a tree: the log-chances of the best tokens after each path, and those."""
        count = min(self.num_children, self.num_nodes, self.target.vocab_size)
        return self._sampler.candidates(self._fitted(logits), paths, step, count)

    def _fitted(self, logits: Float[Array, "*batch any_vocab"]) -> Float[Array, "*batch vocab"]:
        vocab = self.target.vocab_size
        padding = [(0, 0)] * (logits.ndim - 1) + [(0, max(vocab - logits.shape[-1], 0))]
        return jnp.pad(logits[..., :vocab].astype(jnp.float32), padding, constant_values=-jnp.inf)


@dataclass(frozen=True)
class Observation:
    """Committed tokens that the target has just run on: the first `block.counts` of each row.

    In prefill, a long prompt fills several rows, in order, all with its slot. A sequence that is
    new to its slot, or was preempted, starts again from position 0, or with `shares_prefixes` from
    the end of a cached prefix.
    """

    target: Model
    slots: Int[Array, " rows"]
    block: Block
    next_tokens: Int[Array, "rows width"]
    """The token that follows each of `block.tokens`."""
    hidden: Float[Array, "rows width embed"]
    """The target's last hidden state, after its final norm."""
    taps: tuple[Float[Array, "rows width embed"], ...]
    proposed: bool
    """The block is the anchor and the accepted drafts of this drafter's last proposal. False in
    prefill, in rounds without drafts, and for rows drafted by lookup or a prediction."""
    previous_tokens: Int[Array, " rows"] | None = None
    """After a round, the token before each row's block, or -1. None in prefill."""
    from_tree: bool = False
    """The round verified a tree, so the block need not be the first drafts that were proposed."""
    _history: Int[Array, "slots max_len"] | None = None
    """In prefill, each sequence's tokens, those that follow the block included."""


class Drafter(nnx.Module, abc.ABC):
    """Guesses tokens for the target to verify. A poor guess costs time, and never changes output.

    Array attributes are passed to the programs as weights. Others are compiled in as constants.
    """

    taps: tuple[int, ...] = ()
    """Target layers whose input `observe` receives. The number of layers names the last output."""
    shares_prefixes: bool = False
    """Your drafter allows prefix caching: it needs nothing of a skipped prefix but its pages."""
    branches: bool = False
    """It proposes a tree when `context.num_nodes` is not zero."""
    lookahead: int = 1
    """What it caches for a position depends on so many of the tokens that follow."""

    def init_state(self, layout: CacheLayout) -> PyTree:
        """Arrays to keep between rounds, indexed by page or by slot. The plan counts them."""
        return None

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        """Take in committed tokens: after each pass of prefill, and after each round."""
        return state

    @abc.abstractmethod
    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        """Guess `context.num_drafts` tokens for each row, and return them with the new state."""


def read_history(
    history: Int[Array, "slots max_len"],
    slots: Int[Array, " rows"],
    positions: Int[Array, "rows n"],
) -> Int[Array, "rows n"]:
    """The tokens at `positions`, which are clipped to the history's range."""
    return history[slots[:, None], jnp.clip(positions, 0, history.shape[1] - 1)]


def limits_within(context: DraftContext, max_length: int) -> Int[Array, " rows"]:
    """For a drafter with so many positions. Its last draft takes none, since it is never run."""
    return jnp.clip(max_length + 1 - context.lengths, 0, context.limits)


def ask(drafter: Drafter, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
    """`propose`, with the shapes of its answer checked, and no probabilities unless some rule
    will read them."""
    answer, state = drafter.propose(state, context)
    proposal = Proposal(*answer)
    if proposal.parents is not None and not context.num_nodes:
        raise SetupError(
            f"{type(drafter).__name__}.propose gave parents in a round that takes a chain. Return "
            "a tree only if context.num_nodes is not zero."
        )
    drafts = context.num_drafts if proposal.parents is None else context.num_nodes
    shape = len(context.lengths), drafts
    shapes = shape, shape[:1], (*shape, context.target.vocab_size), shape
    for name, array, expected in zip(Proposal._fields, proposal, shapes, strict=True):
        if array is not None and array.shape != expected:
            raise SetupError(
                f"{type(drafter).__name__}.propose gave {name} of shape {array.shape}. "
                f"Return shape {expected}."
            )
    is_read = context._sampler.flags.uncoupled and not context.num_nodes
    return proposal if is_read else proposal._replace(probs=None), state
