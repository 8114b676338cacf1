"""What the device programs take and give. Arrays are traced; `StepFlags` selects the program."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Bool, Int, PyTree

from jspec.drafters.prediction import Predictions
from jspec.layers import Block
from jspec.pallas_kernels import Kernels
from jspec.sampling.state import SamplingFlags, SamplingInputs


@dataclass(frozen=True)
class StepFlags:
    """Everything static. Each distinct value, with each number of rows, is one compiled program."""

    kernels: Kernels
    num_drafts: int = 0
    sampling: SamplingFlags = SamplingFlags()
    prediction_width: int = 0
    """The length that predictions are padded to, if some row has one."""
    deferred_prefill: bool = False
    """The drafter needs only tokens, so it observes nothing at rest, and catches up later."""
    forced_length: float = 0
    """For timing random weights: tokens per round, whatever the drafts are."""


class State(NamedTuple):
    """What stays on the device between programs. It is donated, and so updated in place."""

    history: Int[Array, "slots max_len"]
    """Each running sequence's tokens: prompt, then output."""
    progress: Int[Array, "slots 3"]
    """Its length, limit and prediction's cursor after its last burst, or zeros before the first."""
    cache: PyTree
    drafter: PyTree


class Drafts(NamedTuple):
    """A proposal, on its way through the host."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"]
    replaced: Bool[Array, " rows"]
    """They came from the row's prediction."""


class DecodeBatch(NamedTuple):
    """The sequences in a burst. A row is finished, or is padding, once `lengths == max_lengths`."""

    slots: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    max_lengths: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    window_table: Int[Array, "rows max_pages"] | None
    sampling: SamplingInputs
    predictions: Predictions | None = None
    speculating: Bool[Array, " rows"] | bool = True
    drafts: Drafts | None = None
    """Given in place of the drafter's, once grammars have seen them."""

    @property
    def active(self) -> Bool[Array, " rows"]:
        return self.lengths < self.max_lengths

    def block(
        self,
        tokens: Int[Array, "rows width"],
        starts: Int[Array, " rows"],
        counts: Int[Array, " rows"],
        kernels: Kernels,
    ) -> Block:
        return Block(
            tokens, starts, counts, self.page_table, kernels, self.slots, self.window_table
        )
