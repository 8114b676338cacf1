"""Each sequence's sampling options, as the arrays that the sampler takes."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jspec.executor.blanks import Blank, blank_like
from jspec.executor.padding import Padding
from jspec.sampling.bans import MAX_PHRASE_TOKENS, Bans
from jspec.sampling.custom import Custom, UserFunction
from jspec.sampling.masks import GrammarMasks
from jspec.sampling.penalties import Penalties
from jspec.sampling.processors import LogitsProcessor
from jspec.sampling.state import (
    MAX_BIASED_TOKENS,
    MAX_STOP_TOKENS,
    SamplingFlags,
    SamplingInputs,
    SamplingTensors,
)
from jspec.scheduler.sequence import Sequence
from jspec.text.restrictions import Restrictions

COMPILE_EVERY_OPTION = True
"""If not, a program has only the options of its batch. Tests, which compile many, turn it off."""

_GIVEN: Any = np.True_
_NOT_GIVEN: Any = blank_like(_GIVEN)


def sampling_flags(sequences: list[Sequence], base: SamplingFlags) -> SamplingFlags:
    """Every batch gets the same, so that no request's options compile anything."""
    if COMPILE_EVERY_OPTION:
        return replace(
            base, sampled=True, adjusted=True, restricted=True, masked=True, logprobs=True
        )
    return _in_use(sequences, base)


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

    `coupled` makes every row share its noise with the drafter. That is for trees, and for drafts
    that pass through the host, where they lose their probabilities.
    """
    used, rows = _in_use(sequences, flags), Padding(pad.rows)
    processors: list[LogitsProcessor] = []
    if allowed is not None:
        processors.append(GrammarMasks(_GIVEN, allowed))
    elif flags.masked and words:
        blank: Any = Blank((pad.rows, num_drafts + 1, words), np.dtype(np.uint32))
        processors.append(GrammarMasks(_NOT_GIVEN, blank))
    if flags.restricted:
        processors.append(
            _bans(rows, sequences, words) if used.restricted else _blank(_bans, rows, words)
        )
    if flags.adjusted:
        processors.append(
            _penalties(rows, sequences) if used.adjusted else _blank(_penalties, rows)
        )
    if flags.functions:
        processors.append(_custom(rows, sequences, flags.functions))
    randomness = (
        _randomness(rows, sequences, coupled) if used.sampled else _blank(_randomness, rows)
    )
    return SamplingInputs(
        stop_tokens=pad.table((s.stop_tokens for s in sequences), MAX_STOP_TOKENS, -1),
        randomness=randomness if flags.sampled else None,
        processors=tuple(processors),
        logprobs=(_GIVEN if used.logprobs else _NOT_GIVEN) if flags.logprobs else None,
    )


def wants_logprobs(sequences: Iterable[Sequence]) -> bool:
    """If not, a burst's are zeros, and need not be read back."""
    return any(sequence.params.logprobs is not None for sequence in sequences)


def _in_use(sequences: list[Sequence], base: SamplingFlags) -> SamplingFlags:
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
        restricted=any(sequence.restrictions for sequence in sequences),
        masked=any(sequence.grammar for sequence in sequences),
        logprobs=wants_logprobs(sequences),
    )


@functools.cache
def _blank(pack: Callable[..., PyTree], pad: Padding, *sizes: int) -> PyTree:
    return blank_like(pack(pad, [], *sizes))


def _randomness(pad: Padding, sequences: list[Sequence], coupled: bool = False) -> SamplingTensors:
    options = [s.params for s in sequences]
    return SamplingTensors(
        temperature=pad.column((p.temperature for p in options), 0.0),
        top_k=pad.column((min(p.top_k, 2**30) for p in options), 0),
        top_p=pad.column((p.top_p for p in options), 1.0),
        min_p=pad.column((p.min_p for p in options), 0.0),
        keys=pad.table((s.key for s in sequences), 2, np.uint32(0)),
        coupled=pad.column((s.is_coupled or coupled for s in sequences), False),
    )


def _penalties(pad: Padding, sequences: list[Sequence]) -> Penalties:
    options = [s.params for s in sequences]
    biases = [p.logit_bias or {} for p in options]
    return Penalties(
        given=_GIVEN,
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


def _bans(pad: Padding, sequences: list[Sequence], words: int) -> Bans:
    each = [sequence.restrictions or Restrictions() for sequence in sequences]
    return Bans(
        given=_GIVEN,
        banned=pad.table((own.banned for own in each), words, np.uint32(0)),
        phrases=pad.table((own.phrases for own in each), MAX_PHRASE_TOKENS, -1),
        distances=pad.table((own.distances for own in each), MAX_PHRASE_TOKENS, 0),
        prompt_lengths=pad.column((s.prompt_length for s in sequences), 0),
    )


def _custom(pad: Padding, sequences: list[Sequence], functions: tuple[UserFunction, ...]) -> Custom:
    def column(index: int, name: str, default: np.ndarray) -> Any:
        values = [s.arguments[index][name] if s.arguments else default for s in sequences]
        return np.stack(values + [default] * (pad.rows - len(values)))

    arguments = tuple(
        {name: column(index, name, default) for name, default in function.defaults.items()}
        for index, function in enumerate(functions)
    )
    return Custom(functions, arguments, pad.column((s.prompt_length for s in sequences), 0))
