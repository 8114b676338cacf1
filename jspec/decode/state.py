"""What the device programs take and give. Arrays are traced; `Settings` selects the program."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jspec.layers import Block
from pallas_kernels import Kernels

MAX_STOP_TOKENS = 128
MAX_BIASED_TOKENS = 1024
MAX_PREDICTED_TOKENS = 32768


@dataclass(frozen=True)
class Settings:
    """Everything static. Each distinct value, with each number of rows, is one compiled program."""

    kernels: Kernels
    num_drafts: int = 0
    rule: Literal["block", "standard"] = "block"
    greedy_drafts: bool = False
    """The drafter takes its argmax even for rows that sample."""
    sampled: bool = False
    """Some row has a temperature."""
    adjusted: bool = False
    """Some row has a penalty, a bias or `min_tokens`."""
    logprobs: bool = False
    prediction_width: int = 0
    """The length that predictions are padded to, if some row has one."""
    mask_words: int = 0
    """The size of a mask over the vocabulary, if some row follows a grammar."""
    lagging: bool = False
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


class Adjustments(NamedTuple):
    """Options that change logits before temperature does. Lists of ids are padded with -1."""

    repetition_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    min_lengths: Int[Array, " rows"]
    """No stop token may be chosen while a sequence is shorter than this."""
    bias_tokens: Int[Array, "rows biased"]
    bias_values: Float[Array, "rows biased"]


class Randomness(NamedTuple):
    temperature: Float[Array, " rows"]
    """Zero for greedy rows."""
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    keys: UInt32[Array, "rows 2"]
    seeded: Bool[Array, " rows"]


class Predictions(NamedTuple):
    """What each row's output is expected to resemble. A row with none has a length of zero."""

    tokens: Int[Array, "rows width"]
    lengths: Int[Array, " rows"]
    cursors: Int[Array, " rows"]
    """How far into its prediction each output has come."""
    prompt_lengths: Int[Array, " rows"]


class Drafts(NamedTuple):
    """A proposal, on its way through the host."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"]
    replaced: Bool[Array, " rows"]
    """They came from the row's prediction."""


class Guidance(NamedTuple):
    """Grammars run on the host. It has to see a round's drafts to say what may follow each."""

    allowed: UInt32[Array, "rows width words"]
    """A bit for each token, at the first `width` positions."""
    drafts: Drafts | None = None


class Rows(NamedTuple):
    """The sequences in a burst. A row is finished, or is padding, once `lengths == max_lengths`."""

    slots: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    max_lengths: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    window_table: Int[Array, "rows max_pages"] | None
    stop_tokens: Int[Array, "rows stops"]
    randomness: Randomness | None
    adjustments: Adjustments | None
    predictions: Predictions | None = None
    speculating: Bool[Array, " rows"] | bool = True
    guidance: Guidance | None = None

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


def read_history(
    history: Int[Array, "slots max_len"],
    slots: Int[Array, " rows"],
    positions: Int[Array, "rows n"],
) -> Int[Array, "rows n"]:
    """The tokens at `positions`, which are clipped to the history's range."""
    return history[slots[:, None], jnp.clip(positions, 0, history.shape[1] - 1)]
