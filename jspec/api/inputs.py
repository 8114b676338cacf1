"""The forms of a prompt, and the keywords of a call that say how it is read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Self, TypedDict

from jspec.api.absent import REMEDIES
from jspec.api.config.options import Keys, Rule, at_least, check_fields, field_names, option
from jspec.utils.errors import RequestError

PromptType = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt` or a `TokensPrompt`."""

KEPT_TOKENS = Rule(lambda value: value == -1 or value > 0, "at least 1, or -1")


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that PEFT has saved. It is read once, and again whenever `load_inplace` is set."""

    lora_name: str
    lora_int_id: int = option(1, "with the path, what tells it from others", at_least(1))
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        problems = [*check_fields(self), *["lora_path is empty. Name one."] * (not self.lora_path)]
        if problems:
            raise RequestError(" ".join(problems))


@dataclass(frozen=True)
class Tokenization:
    """A call's `tokenization_kwargs`."""

    add_special_tokens: bool | None = option(None, "default: for prompts, and not for chats")
    truncate_prompt_tokens: int | None = option(None, "as in SamplingParams", KEPT_TOKENS)
    truncation: bool | Literal["longest_first", "do_not_truncate"] = option(False, "to max_length")
    max_length: int | None = option(None, "a longer prompt is cut, or else refused", at_least(1))
    truncation_side: Literal["left", "right"] = option("left", "the end that is dropped")

    @classmethod
    def of_call(cls, keywords: Mapping[str, Any]) -> Self:
        """From the keywords of a call that its method does not name. Raises `RequestError`."""
        kept, problems = _CALL_KEYS.sort(keywords)
        if not isinstance(given := kept.get("tokenization_kwargs") or {}, Mapping):
            raise RequestError(f"tokenization_kwargs is {given!r:.80}, but must be a dict.")
        kept, more = _KEYS.sort({key: value for key, value in given.items() if value is not None})
        if problems := [*problems, *more, *check_fields(options := cls(**kept))]:
            raise RequestError(" ".join(problems))
        return options

    @property
    def kept(self) -> int | None:
        """As `truncate_prompt_tokens` gives it."""
        if self.truncation in (True, "longest_first"):
            return self.max_length or -1
        return self.truncate_prompt_tokens


_KEYS = Keys(
    "tokenization_kwargs",
    honoured=field_names(Tokenization),
    unsupported={
        "do_lower_case": (False,),
        "pad_prompt_tokens": (),
        "padding": (False, "do_not_pad"),
    },
)
_CALL_KEYS = Keys(
    "This call",
    honoured=frozenset({"lora_request", "tokenization_kwargs"}),
    unsupported={
        "guided_options_request": (),
        "mm_processor_kwargs": ({},),
        "priority": (0,),
        "prompt_token_ids": (),
    },
    remedies={
        "guided_options_request": "Set structured_outputs in SamplingParams.",
        "mm_processor_kwargs": REMEDIES["enable_prompt_embeds"],
        "priority": "Requests start in the order of their prompts, so put the urgent ones first.",
        "prompt_token_ids": "Give the lists of token ids as the prompts.",
    },
)
