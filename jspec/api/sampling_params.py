"""How one request is sampled, and when it stops."""

import copy
import enum
import math
import numbers
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from jspec.api.config.options import (
    FRACTION,
    Keys,
    Rule,
    at_least,
    between,
    check_fields,
    field_names,
    option,
)
from jspec.api.inputs import KEPT_TOKENS
from jspec.api.structured import StructuredOutputsParams
from jspec.sampling.state import MAX_BIASED_TOKENS
from jspec.utils.errors import RequestError

MAX_SAMPLES = 16384
MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS = 2**12, 2**16
_GREEDY_BELOW = 1e-5


class RequestOutputKind(enum.Enum):
    """What each result of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class DefaultLimit(int):
    """A `max_tokens` that the caller did not choose, which `chat` therefore lifts."""


@dataclass(init=False)
class SamplingParams:
    """vLLM's sampling options, with its meanings and defaults. All are keywords."""

    n: int = option(1, "samples to draw for each prompt", between(1, MAX_SAMPLES))
    temperature: float = option(1.0, "0 is greedy", between(0, 1_000_000))
    top_k: int = option(0, "sample from this many best tokens (0 or -1: all)", at_least(-1))
    top_p: float = option(1.0, "sample from the best tokens with this much probability", FRACTION)
    min_p: float = option(0.0, "drop tokens less likely than this share of the best", between(0, 1))
    seed: int | None = option(None, "one seed gives one text, with any drafter and in any batch")
    max_tokens: int | None = option(DefaultLimit(16), "most tokens to generate", at_least(0))
    min_tokens: int = option(0, "do not stop before this many tokens", at_least(0))
    stop: str | Sequence[str] | None = option(
        None, "stop at this text; repeat the flag for several"
    )
    stop_token_ids: Sequence[int] | None = option(None, "stop at these tokens")
    ignore_eos: bool = option(False, "go on past the model's end tokens")
    include_stop_str_in_output: bool = option(False, "keep the stop string or token in the text")
    skip_special_tokens: bool = option(True, "leave special tokens out of the text")
    repetition_penalty: float = option(
        1.0,
        "above 1, discourages tokens in the prompt or the output",
        Rule(lambda value: 1e-6 <= value <= 1e6, "above 0 (from 1e-6 to 1e6)"),
    )
    frequency_penalty: float = option(0.0, "subtracted per use in the output", between(-2, 2))
    presence_penalty: float = option(0.0, "subtracted once a token is output", between(-2, 2))
    logit_bias: Mapping[int, float] | None = option(None, "added to the logits of these token ids")
    allowed_token_ids: Sequence[int] | None = option(None, "choose only among these tokens")
    bad_words: str | Sequence[str] | None = option(
        None, "never write this word or phrase; repeat the flag for several"
    )
    extra_args: Mapping[str, Any] | None = option(None, "arguments for the logits processors")
    logprobs: int | None = option(
        None, "report each output token's logprob and this many best (-1: all)", at_least(-1)
    )
    prompt_logprobs: int | None = option(None, "likewise for the prompt", at_least(-1))
    truncate_prompt_tokens: int | None = option(
        None,
        "keep only this many of the prompt's last tokens (-1: as many as leave room for output)",
        KEPT_TOKENS,
    )
    detokenize: bool = option(True, "give text as well as token ids")
    output_kind: RequestOutputKind | None = option(None, "what each result of a stream holds")
    prediction: str | Sequence[int] | Mapping[str, Any] | None = option(
        None, "what the output will resemble, such as the file to edit; it changes only speed"
    )
    speculate: bool = option(True, "draft for this request; it changes only speed")
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = option(
        None, 'the form that the output must have, such as {"regex": "[0-9]+"}'
    )

    def __init__(self, **options: Any) -> None:
        kept, problems = _KEYS.sort(options)
        for field in fields(self):
            setattr(self, field.name, kept.get(field.name, field.default))
        if problems := problems + (list(check_fields(self)) or list(self._conflicts())):
            raise RequestError(" ".join(problems))

        self.stop = list(_texts(self.stop))
        self.stop_token_ids = [int(token) for token in self.stop_token_ids or ()]
        self.bad_words = list(_texts(self.bad_words))
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = list(map(int, self.allowed_token_ids))
        if self.logit_bias is not None:
            self.logit_bias = {int(token): float(bias) for token, bias in self.logit_bias.items()}
        if isinstance(self.prediction, Mapping):
            self.prediction = _content(self.prediction)
        if (form := self.structured_outputs) is not None:
            given = form if isinstance(form, Mapping) else vars(form)
            self.structured_outputs = StructuredOutputsParams(**given)
        if self.temperature < _GREEDY_BELOW:
            self.temperature = 0.0
        if self.seed == -1:
            self.seed = None

    def clone(self) -> Self:
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    def _conflicts(self) -> Iterator[str]:
        if not all(isinstance(stop, str) and stop for stop in _texts(self.stop)):
            yield f"stop is {self.stop!r:.80}, but must be non-empty strings."
        if self.stop and not self.detokenize:
            yield "Stop strings need the text. Drop detokenize=False, or use stop_token_ids."
        if len(words := _texts(self.bad_words)) > MAX_BAD_WORDS:
            yield f"bad_words has {len(words):,} entries. Give at most {MAX_BAD_WORDS:,}."
        elif not all(map(_is_word, words)):
            yield f"bad_words is {self.bad_words!r:.80}, but must be valid text that is not blank."
        elif sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
            yield f"bad_words is too long. Give at most {MAX_BAD_WORD_CHARACTERS:,} characters."
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            yield "max_tokens is 0, but must be at least 1 unless prompt_logprobs is given."
        for name in "stop_token_ids", "allowed_token_ids":
            kinds = set(map(type, getattr(self, name) or ()))
            if not all(issubclass(kind, numbers.Integral) for kind in kinds):
                yield f"{name} is {reprlib.repr(getattr(self, name))}, but must be integers."
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            yield "allowed_token_ids is empty. Give at least one token, or leave it out."
        limited = self.max_tokens is not None and not isinstance(self.max_tokens, DefaultLimit)
        if limited and self.min_tokens > (self.max_tokens or 0):
            yield f"min_tokens is {self.min_tokens}, above max_tokens. Lower it."
        if self.structured_outputs is not None and (self.min_tokens or self.ignore_eos):
            yield "structured_outputs decides where output ends. Drop min_tokens and ignore_eos."
        biases = self.logit_bias or {}
        if len(biases) > MAX_BIASED_TOKENS:
            yield f"logit_bias has {len(biases)} entries. Give at most {MAX_BIASED_TOKENS}."
        elif not all(
            _is_token_id(token)
            and isinstance(bias, numbers.Real)
            and (bias == -math.inf or -sys.float_info.max <= bias <= 1e30)
            for token, bias in biases.items()
        ):
            yield "logit_bias must map token ids to finite numbers, or to -inf for a ban."
        if not _is_prediction(self.prediction):
            yield (
                f"prediction is {reprlib.repr(self.prediction)}, but must be text, a list of token "
                'ids, or {"type": "content", "content": text}.'
            )


def _texts(given: str | Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def _is_word(value: Any) -> bool:
    """It is not blank, and has no half of a surrogate pair."""
    return (
        isinstance(value, str)
        and "" != value.strip() == value.strip().encode(errors="replace").decode()
    )


def _is_token_id(value: Any) -> bool:
    if isinstance(value, str):
        return value.isdecimal() and len(value) < 10
    return isinstance(value, numbers.Integral) and 0 <= int(value) < 2**31


def _is_prediction(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _content(value) is not None
    if isinstance(value, list | tuple | range):
        kinds = set(map(type, value))
        return bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds)
    return isinstance(value, str | None)


def _content(prediction: Mapping[str, Any]) -> str | None:
    """The text of a prediction in OpenAI's form, or None if it is not in that form."""
    match prediction:
        case {"type": "content", "content": str(text), **rest} if not rest:
            return text
        case {"type": "content", "content": [*parts], **rest} if not rest:
            texts: list[Any] = [isinstance(part, Mapping) and part.get("text") for part in parts]
            return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return None


_KEYS = Keys(
    "SamplingParams",
    honoured=field_names(SamplingParams),
    meaningless=frozenset(
        {"flat_logprobs", "skip_clone", "spaces_between_special_tokens", "stream_interval"}
    ),
    unsupported={
        "best_of": (1,),
        "logits_processors": ([],),
        "skip_reading_prefix_cache": (False,),
        "watermarking": (False,),
        **dict.fromkeys(
            """guided_decoding logprob_token_ids prompt_logprob_start prompt_logprob_token_ids
            repetition_detection thinking_token_budget trace_decode_token_ids""".split(),
            (),
        ),
    },
    remedies={
        "guided_decoding": "Use structured_outputs.",
        "logits_processors": "Give them to LLM, and each request's arguments in extra_args.",
        "skip_reading_prefix_cache": "Give the prompt a cache_salt of its own.",
        **dict.fromkeys(
            ["logprob_token_ids", "prompt_logprob_token_ids", "trace_decode_token_ids"],
            "Score given tokens with LLM.choose or prompt_logprobs.",
        ),
    },
)
SAMPLING_KEYS = _KEYS.known
"""All that `SamplingParams` honours, ignores, or refuses by name."""


def one_each(
    params: SamplingParams | Sequence[SamplingParams], prompts: int
) -> Sequence[SamplingParams]:
    each = params if isinstance(params, Sequence) else [params] * prompts
    if len(each) != prompts or not all(isinstance(p, SamplingParams) for p in each):
        raise RequestError(
            f"sampling_params must be one SamplingParams, or a list of {prompts}: "
            "one for each prompt."
        )
    return each
