"""Each sequence's sampling options, as the arrays that the sampler takes."""

from dataclasses import replace
from typing import Any

import numpy as np

from jspec.executor.padding import Padding
from jspec.sampling.state import (
    MAX_BIASED_TOKENS,
    MAX_STOP_TOKENS,
    Penalties,
    SamplingFlags,
    SamplingInputs,
    SamplingTensors,
)
from jspec.scheduler.sequence import Sequence


def sampling_flags(sequences: list[Sequence], base: SamplingFlags) -> SamplingFlags:
    """Switch on the costly features that some sequence uses."""
    options = [sequence.params for sequence in sequences]
    return replace(
        base,
        sampled=any(p.temperature for p in options),
        adjusted=any(
            p.repetition_penalty != 1
            or p.frequency_penalty
            or p.presence_penalty
            or p.logit_bias
            or p.min_tokens
            for p in options
        ),
        logprobs=any(p.logprobs is not None for p in options),
        mask_words=max((s.grammar.words for s in sequences if s.grammar), default=0),
    )


def sampling_inputs(
    pad: Padding,
    sequences: list[Sequence],
    flags: SamplingFlags,
    allowed: Any,
    *,
    num_drafts: int,
    words: int,
    coupled: bool,
) -> SamplingInputs:
    """`allowed` is the first round's masks, `[rows, num_drafts + 1, words]`, or None without any.

    `coupled` makes every row share its noise with the drafter. That is for drafts that pass
    through the host, where they lose their probabilities.
    """
    if allowed is None and flags.mask_words:
        allowed = np.full((pad.rows, num_drafts + 1, words), 2**32 - 1, np.uint32)
    return SamplingInputs(
        stop_tokens=pad.table((s.stop_tokens for s in sequences), MAX_STOP_TOKENS, -1),
        randomness=_randomness(pad, sequences, coupled) if flags.sampled else None,
        penalties=_penalties(pad, sequences) if flags.adjusted else None,
        allowed=allowed,
    )


def _randomness(pad: Padding, sequences: list[Sequence], coupled: bool) -> SamplingTensors:
    options = [s.params for s in sequences]
    return SamplingTensors(
        temperature=pad.column((p.temperature for p in options), 0.0),
        top_k=pad.column((min(p.top_k, 2**30) if p.temperature else 0 for p in options), 0),
        top_p=pad.column((p.top_p if p.temperature else 1 for p in options), 1.0),
        min_p=pad.column((p.min_p for p in options), 0.0),
        keys=pad.table((s.key for s in sequences), 2, np.uint32(0)),
        seeded=pad.column((s.coupled or coupled for s in sequences), False),
    )


def _penalties(pad: Padding, sequences: list[Sequence]) -> Penalties:
    options = [s.params for s in sequences]
    biases = [p.logit_bias or {} for p in options]
    return Penalties(
        repetition_penalty=pad.column((p.repetition_penalty for p in options), 1.0),
        frequency_penalty=pad.column((p.frequency_penalty for p in options), 0.0),
        presence_penalty=pad.column((p.presence_penalty for p in options), 0.0),
        prompt_lengths=pad.column((s.prompt_length for s in sequences), 0),
        min_lengths=pad.column(
            (min(s.prompt_length + s.params.min_tokens, s.max_length) for s in sequences), 0
        ),
        bias_tokens=pad.table(biases, MAX_BIASED_TOKENS, -1),
        bias_values=pad.table((bias.values() for bias in biases), MAX_BIASED_TOKENS, 0.0),
    )
