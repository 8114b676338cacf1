"""The drafter interface. Its methods are traced into the programs, so they are pure JAX."""

import abc
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.layers import Block, CacheLayout
from jspec.models import Model
from jspec.sampling.sampler import Sampler
from jspec.utils.errors import SetupError


class Proposal(NamedTuple):
    """Guesses at each row's next tokens, as target token ids."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"] | None = None
    """How many of them to verify; all, by default. With `probs`, whether a draft is verified may
    depend on the drafts before it, but not on its own value or a later one's."""
    probs: Float[Array, "rows drafts vocab"] | None = None
    """The distributions that `DraftContext.sample` drew `tokens` from, if it did."""


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """What `propose` can see. Rows with a limit of zero may be padding, and must be left alone."""

    target: Model
    """Lends its `embed(tokens)`, `logits(hidden)`, `vocab_size` and `hidden_size`."""
    num_drafts: int
    slots: Int[Array, " rows"]
    """Each row's index into per-sequence state. That of a padding row is past the end."""
    lengths: Int[Array, " rows"]
    """Tokens so far, prompt included. The first draft is for this position."""
    limits: Int[Array, " rows"]
    """The most drafts that each row can use. Pages are reserved for no more."""
    _history: Int[Array, "slots max_len"]
    _sampler: Sampler
    _pages: Block
    """An empty block of these rows, for its page tables."""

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
        vocab = self.target.vocab_size
        logits = logits[:, :vocab].astype(jnp.float32)
        logits = jnp.pad(logits, ((0, 0), (0, vocab - logits.shape[1])), constant_values=-jnp.inf)
        return self._sampler.draft(logits, drafts, step, step < self.limits)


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


class Drafter(nnx.Module, abc.ABC):
    """Guesses tokens for the target to verify. A poor guess costs time, and never changes output.

    Array attributes are passed to the programs as weights. Others are compiled in as constants.
    """

    taps: tuple[int, ...] = ()
    """Target layers whose input `observe` receives. The number of layers names the last output."""
    shares_prefixes: bool = False
    """Your drafter allows prefix caching: it needs nothing of a skipped prefix but its pages."""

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
    proposal, shape = Proposal(*answer), (len(context.lengths), context.num_drafts)
    shapes = shape, shape[:1], (*shape, context.target.vocab_size)
    for name, array, expected in zip(Proposal._fields, proposal, shapes, strict=True):
        if array is not None and array.shape != expected:
            raise SetupError(
                f"{type(drafter).__name__}.propose gave {name} of shape {array.shape}. "
                f"Return shape {expected}."
            )
    return proposal if context._sampler.flags.uncoupled else proposal._replace(probs=None), state
