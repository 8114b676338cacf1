"""Prompts and conversations, as users give them, to token ids."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from jspec.api.absent import REMEDIES
from jspec.api.inputs import PromptType, Tokenization
from jspec.api.sampling_params import SamplingParams
from jspec.loader.adapters import Adapter
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text.chat import Conversation as Conversation
from jspec.text.chat import is_conversation, render_chat
from jspec.text.reasoning import THINK, Marks, Thinking, awaited_messages
from jspec.text.schemas import Check
from jspec.utils.errors import RequestError

PromptInput = PromptType

_CHARACTERS_PER_TOKEN = 16  # Several times the average of any real text.
_TRIAL_CHARACTERS_PER_TOKEN = 6
_NOT_TEXT = "multi_modal_data", "prompt_embeds", "encoder_prompt"
_SLACK = 64  # Tokens. A text's last word may have more when it is cut.


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    is_chat: bool = False
    thinking: Thinking = None
    call_tag: str = ""
    """What opens tool calls, if the model may make some in place of an answer in a format."""
    check: Check | None = None
    cache_salt: str = ""
    """Only prompts with one salt share their prefixes."""
    marks: Marks = THINK
    scored_from: int | None = None
    """For jspec's own scoring: it gets logprobs in any `logprobs_mode`, from this token on. In a
    processed mode, they are at the request's temperature."""
    adapter: Adapter | None = None


def as_list(inputs: Any) -> list[Any]:
    """One prompt or conversation, or several."""
    single = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
    if single or is_conversation(inputs):
        return [inputs]
    inputs = list(inputs)
    return [inputs] if inputs and all(isinstance(token, int) for token in inputs) else inputs


def read_prediction(
    prediction: Any, tokenizer: Tokenizer | None, limit: int
) -> tuple[list[int], bool]:
    """The first `limit` tokens of a checked prediction, and whether that leaves some out."""
    if not prediction:
        return [], False
    if not isinstance(prediction, str):
        return list(map(int, prediction[:limit])), len(prediction) > limit
    if tokenizer is None:
        raise RequestError("A prediction in text needs a tokenizer. Load one, or give token ids.")
    text = prediction[: limit * _CHARACTERS_PER_TOKEN]  # Tokenising the rest could take minutes.
    try:
        text.encode()
    except UnicodeError as error:
        raise RequestError(f"prediction is not valid Unicode ({error}). Use UTF-8.") from error
    tokens = list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return tokens[:limit], len(tokens) > limit or len(text) < len(prediction)


def kept_tokens(asked: int | None, params: SamplingParams, max_model_len: int) -> int | None:
    """What a `truncate_prompt_tokens` comes to. -1 leaves room for the output."""
    return max(max_model_len - (params.max_tokens or 1), 1) if asked == -1 else asked


@dataclass(frozen=True)
class PromptReader:
    _tokenizer: Tokenizer | None
    _max_tokens: int
    _content_format: str = "auto"
    _options: Tokenization = field(default_factory=Tokenization)
    _kept: int | None = None

    @classmethod
    def of(cls, plan: Plan) -> Self:
        content_format = plan.config.chat_template_content_format
        return cls(plan.text.tokenizer, plan.memory.max_model_len, content_format)

    def for_request(self, params: SamplingParams, options: Tokenization | None = None) -> Self:
        """One that truncates as either asks. Other readers refuse a text that is far too long."""
        options = options or self._options
        asked = params.truncate_prompt_tokens, options.kept
        counts = [kept_tokens(each, params, self._max_tokens) for each in asked]
        return replace(self, _options=options, _kept=min(filter(None, counts), default=None))

    def either(self, prompt: Any, **template_options: Any) -> Prompt:
        """A conversation to answer, or anything else to complete."""
        if is_conversation(prompt):
            return self.chat(prompt, **{"add_generation_prompt": True, **template_options})
        return self.completion(prompt)

    def completion(self, prompt: Any, *, add_special_tokens: bool = True) -> Prompt:
        for key in _NOT_TEXT if isinstance(prompt, Mapping) else ():
            if (value := prompt.get(key)) is not None and not (
                isinstance(value, dict) and not value
            ):
                raise RequestError(f"{key} is not supported. {REMEDIES['enable_prompt_embeds']}")
        match prompt:
            case {"cache_salt": salt, **rest}:
                if not isinstance(salt, str | None):
                    raise RequestError(f"cache_salt is {salt!r:.80}, but must be text.")
                read = self.completion(rest, add_special_tokens=add_special_tokens)
                return read._replace(cache_salt=salt or "")
            case {"prompt_token_ids": tokens}:
                try:
                    text, tokens = prompt.get("prompt"), list(map(operator.index, tokens))
                except TypeError as error:
                    raise RequestError("prompt_token_ids must be a list of integers.") from error
                return Prompt(text if isinstance(text, str) else None, self._cut(tokens))
            case [int(), *_]:
                return self.completion({"prompt_token_ids": prompt})
            case str(text) | {"prompt": str(text)}:
                return Prompt(text, self._encode(text, add_special_tokens=add_special_tokens))
        raise RequestError(
            f'A prompt must be a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}. '
            "For messages, use chat."
        )

    def chat(
        self, messages: Conversation, /, *, add_special_tokens: bool = False, **options: Any
    ) -> Prompt:
        """`options` are the template's."""
        options["chat_template_content_format"] = (
            options.get("chat_template_content_format") or self._content_format
        )
        text = render_chat(self._require_tokenizer(), messages, options)
        tokens = self._encode(text, add_special_tokens=add_special_tokens)
        return Prompt(text, tokens, True, awaited_messages(text))

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._require_tokenizer()
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"The prompt is not valid Unicode ({error}). Use UTF-8.") from error
        if self._options.add_special_tokens is not None:
            add_special_tokens = self._options.add_special_tokens
        encode = functools.partial(
            tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False
        )
        size = _TRIAL_CHARACTERS_PER_TOKEN * self._max_tokens + _SLACK
        while size < len(text):  # A part of it may be too long already.
            part = text[-size:] if self._options.truncation_side == "left" else text[:size]
            if len(tokens := encode(part)) > self._max_tokens + _SLACK:
                if self._kept and self._kept <= self._max_tokens:
                    return self._cut(tokens)
                raise RequestError(
                    f"The prompt has {len(text):,} characters, too many for "
                    f"max_model_len={self._max_tokens}. Shorten it, or raise max_model_len."
                )
            size *= 2
        return self._cut(encode(text))

    def _cut(self, tokens: list[int]) -> list[int]:
        if kept := self._kept:
            tokens = tokens[-kept:] if self._options.truncation_side == "left" else tokens[:kept]
        if (most := self._options.max_length) and len(tokens) > most:
            raise RequestError(
                f"The prompt has {len(tokens):,} tokens, more than max_length={most}. Shorten it, "
                "or set truncation=True."
            )
        return tokens

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                'Text needs a tokenizer, and none is loaded. Pass {"prompt_token_ids": [...]}, '
                "or name one with `tokenizer`."
            )
        return self._tokenizer
