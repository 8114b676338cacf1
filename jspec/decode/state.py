"""What the device programs take and give. Arrays are traced; `StepFlags` selects the program."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.decode.tape import Tape
from jspec.drafters import Drafter, Observation, Proposal
from jspec.drafters.combined import CombinedState
from jspec.layers import Block
from jspec.pallas_kernels import Kernels
from jspec.sampling.sampler import Sampler
from jspec.sampling.state import SamplingFlags, SamplingInputs


@dataclass(frozen=True)
class StepFlags:
    """What is compiled into a program, apart from its sizes."""

    kernels: Kernels
    num_drafts: int = 0
    """The length of a chain, or the greatest depth of a tree."""
    num_nodes: int = 0
    """The size of a tree. Zero for a chain."""
    num_children: int = 1
    sampling: SamplingFlags = SamplingFlags()
    predictions: bool = False
    """Rows that have a prediction draft from it."""
    given_drafts: bool = False
    """The drafts were made by a program of their own, so that grammars could see them."""
    deferred_prefill: bool = False
    """The drafter needs only tokens, so it observes nothing at rest, and catches up later."""
    forced_length: float = 0
    """For timing random weights: tokens per round, whatever the drafts are."""

    @property
    def num_verified(self) -> int:
        return self.num_nodes or self.num_drafts


class State(NamedTuple):
    """What stays on the device between programs. It is donated, and so updated in place."""

    history: Int[Array, "slots max_len"]
    """Each running sequence's tokens: prompt, then output."""
    progress: Int[Array, "slots 2"]
    """Its length and its limit after its last burst, or zeros before the first."""
    cache: PyTree
    drafter: CombinedState
    """The sequences' predictions, around the state of the drafter itself."""
    tape: Tape | None = None
    """If the drafter is learning."""

    def observed(self, drafter: Drafter, seen: Observation) -> Self:
        tape = self.tape and self.tape.record(seen)
        return self._replace(drafter=drafter.observe(self.drafter, seen), tape=tape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PrefillBatch:
    """Runs of known tokens, one to a row. A prompt may fill several rows, in order."""

    slots: Int[Array, " chunks"]
    starts: Int[Array, " chunks"]
    counts: Int[Array, " chunks"]
    page_table: Int[Array, "chunks max_pages"]
    window_table: Int[Array, "chunks max_pages"] | None
    scored: Bool[Array, " chunks"]
    """The rows that need their tokens' log-probabilities."""
    width: int = field(metadata={"static": True})
    num_tokens: int = field(metadata={"static": True})
    """The size of the whole pass, which the rows that decode share."""
    adapters: Int[Array, " chunks"] | None = None
    temperatures: Float[Array, " chunks"] | None = None
    """At which the rows are scored, in an engine whose logprobs are processed."""


class DecodeBatch(NamedTuple):
    """The sequences in a burst. A row is finished, or is padding, once `lengths == max_lengths`."""

    slots: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    max_lengths: Int[Array, " rows"]
    max_drafts: Int[Array, " rows"]
    places: Int[Array, " rows"]
    """How many tokens its pages hold. A tree may need more than the sequence ever will."""
    page_table: Int[Array, "rows max_pages"]
    window_table: Int[Array, "rows max_pages"] | None
    sampling: SamplingInputs
    one_token: Bool[Array, " rows"]
    """Its grammar's mask is known for one position, so it takes that token and then pauses."""
    paused: Bool[Array, " rows"]
    drafts: Proposal | None = None
    """Given in place of the drafter's, once grammars have seen them."""
    adapters: Int[Array, " rows"] | None = None

    @property
    def active(self) -> Bool[Array, " rows"]:
        return (self.lengths < self.max_lengths) & ~self.paused

    def sampler(self, state: PyTree, flags: StepFlags) -> Sampler:
        settings = flags.sampling, flags.kernels
        return Sampler(self.sampling, state, self.lengths, *settings, self.active)

    def empty_block(self, kernels: Kernels) -> Block:
        """These rows, with their pages and no tokens."""
        none = jnp.zeros_like(self.lengths)
        places = self.page_table, kernels, self.slots, self.window_table
        return Block(none[:, None], none, none, *places, adapters=self.adapters)
