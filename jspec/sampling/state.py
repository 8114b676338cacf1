"""What the sampler is told about each row. Arrays are traced; the flags select the program."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxtyping import Array, Bool, Float, Int, UInt32

MAX_STOP_TOKENS = 128
MAX_BIASED_TOKENS = 1024


@dataclass(frozen=True)
class SamplingFlags:
    rule: Literal["block", "standard"] = "block"
    greedy_drafts: bool = False
    """The drafter takes its argmax even for rows that sample."""
    sampled: bool = False
    """Some row has a temperature."""
    adjusted: bool = False
    """Some row has a penalty, a bias or `min_tokens`."""
    logprobs: bool = False
    mask_words: int = 0
    """The size of a mask over the vocabulary, if some row follows a grammar."""


class Penalties(NamedTuple):
    """Options that change logits before temperature does. Lists of ids are padded with -1."""

    repetition_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    min_lengths: Int[Array, " rows"]
    """No stop token may be chosen while a sequence is shorter than this."""
    bias_tokens: Int[Array, "rows biased"]
    bias_values: Float[Array, "rows biased"]


class SamplingTensors(NamedTuple):
    temperature: Float[Array, " rows"]
    """Zero for greedy rows."""
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    keys: UInt32[Array, "rows 2"]
    seeded: Bool[Array, " rows"]


class SamplingInputs(NamedTuple):
    stop_tokens: Int[Array, "rows stops"]
    randomness: SamplingTensors | None
    penalties: Penalties | None
    allowed: UInt32[Array, "rows width words"] | None
    """What grammars allow at the first `width` positions: a bit for each token."""
