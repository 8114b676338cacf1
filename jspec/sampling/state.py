"""What the sampler is told about each row. Arrays are traced; the flags select the program."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.pallas_kernels.acceptance import Rule
from jspec.sampling.custom import UserFunction
from jspec.sampling.processors import LogitsProcessor

MAX_STOP_TOKENS = 128
MAX_BIASED_TOKENS = 1024
MAX_LOGPROBS = 20
"""Unless an engine sets its own `max_logprobs`."""


@dataclass(frozen=True)
class SamplingFlags:
    """An engine's settings, and then, from `sampled` on, which options a program can honour.

    Whether it does is decided as it runs, so a batch pays only for the options that it uses.
    """

    rule: Rule = "block"
    greedy_drafts: bool = False
    """The drafter takes its argmax even for rows that sample."""
    uncoupled: bool = False
    """A row's noise may differ from its drafter's, so that drafts need their probabilities."""
    max_logprobs: int = MAX_LOGPROBS
    processed_logprobs: bool = False
    """Logprobs are those of what is sampled from, and not of the target's own logits."""
    functions: tuple[UserFunction, ...] = ()
    sampled: bool = False
    """Temperature and truncation."""
    adjusted: bool = False
    """Penalties, biases and `min_tokens`."""
    restricted: bool = False
    """`allowed_token_ids` and `bad_words`."""
    masked: bool = False
    logprobs: bool = False


class SamplingTensors(NamedTuple):
    temperature: Float[Array, " rows"]
    """Zero for greedy rows, whose other options are ignored."""
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    keys: UInt32[Array, "rows 2"]
    coupled: Bool[Array, " rows"]


class SamplingInputs(NamedTuple):
    """An option is None or absent if the program lacks it, and all zeros if the batch does."""

    stop_tokens: Int[Array, "rows stops"]
    randomness: SamplingTensors | None
    processors: tuple[LogitsProcessor, ...]
    logprobs: Bool[Array, ""] | None
