"""What beam search takes and gives."""

from dataclasses import dataclass, field
from typing import Any

from jspec.api.config.options import Keys, at_least, between, check_fields, field_names, option
from jspec.api.outputs import FinishReason, Logprob
from jspec.utils.errors import RequestError


@dataclass(init=False)
class BeamSearchParams:
    beam_width: int = option(None, "sequences to keep at each step", at_least(1))
    max_tokens: int = option(None, "most tokens to generate", at_least(1))
    ignore_eos: bool = option(False, "go on past the model's end tokens")
    length_penalty: float = option(
        1.0, "a score is the logprob over the output's length to this power", between(-32, 32)
    )
    skip_special_tokens: bool = option(True, "leave special tokens out of the text")

    def __init__(self, beam_width: int, max_tokens: int, **options: Any) -> None:
        kept, problems = _KEYS.sort({"beam_width": beam_width, "max_tokens": max_tokens, **options})
        vars(self).update(kept)
        if problems := problems + list(check_fields(self)):
            raise RequestError(" ".join(problems))


_KEYS = Keys(
    "BeamSearchParams",
    honoured=field_names(BeamSearchParams),
    meaningless=frozenset({"include_stop_str_in_output", "temperature"}),
    unsupported={"allowed_token_ids": (), "structured_outputs": (), "watermarking": (False,)},
    remedies=dict.fromkeys(
        ["allowed_token_ids", "structured_outputs"], "Use generate, or LLM.choose for given texts."
    ),
)


@dataclass(frozen=True)
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt, and `logprobs` after it."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first. There are none if there is an `error`."""
    error: str | None = None
