"""Prompts and conversations, as users give them, to token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text.chat import Conversation as Conversation
from jspec.text.chat import is_conversation, render_chat
from jspec.text.reasoning import Thinking, awaits_channel
from jspec.text.schemas import Check
from jspec.utils.errors import RequestError

PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": [...]}`."""

_CHARACTERS_PER_TOKEN = 16  # Several times the average of any real text.
_TRIAL_CHARACTERS_PER_TOKEN = 6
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
    scored_from: int | None = None
    """For jspec's own scoring: it gets logprobs in any `logprobs_mode`, from this token on."""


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


class PromptReader:
    def __init__(self, tokenizer: Tokenizer | None, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.text.tokenizer, plan.memory.max_model_len)

    def either(self, prompt: Any, **template_options: Any) -> Prompt:
        """A conversation to answer, or anything else to complete."""
        if is_conversation(prompt):
            return self.chat(prompt, **{"add_generation_prompt": True, **template_options})
        return self.completion(prompt)

    def completion(self, prompt: Any, *, add_special_tokens: bool = True) -> Prompt:
        match prompt:
            case {"cache_salt": salt, **rest}:
                if not isinstance(salt, str | None):
                    raise RequestError(f"cache_salt is {salt!r:.80}, but must be text.")
                read = self.completion(rest, add_special_tokens=add_special_tokens)
                return read._replace(cache_salt=salt or "")
            case {"prompt_token_ids": tokens}:
                try:
                    text = prompt.get("prompt")
                    return Prompt(
                        text if isinstance(text, str) else None, list(map(operator.index, tokens))
                    )
                except TypeError as error:
                    raise RequestError("prompt_token_ids must be a list of integers.") from error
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
        text = render_chat(self._require_tokenizer(), messages, options)
        tokens = self._encode(text, add_special_tokens=add_special_tokens)
        return Prompt(text, tokens, True, "channels" if awaits_channel(text) else None)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._require_tokenizer()
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"The prompt is not valid Unicode ({error}). Use UTF-8.") from error
        size = _TRIAL_CHARACTERS_PER_TOKEN * self._max_tokens + _SLACK
        while size < len(text):  # Its beginning may be too long already.
            if len(tokenizer.encode(text[:size], verbose=False)) > self._max_tokens + _SLACK:
                raise RequestError(
                    f"The prompt has {len(text):,} characters, too many for "
                    f"max_model_len={self._max_tokens}. Shorten it, or raise max_model_len."
                )
            size *= 2
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                'Text needs a tokenizer, and none is loaded. Pass {"prompt_token_ids": [...]}, '
                "or name one with `tokenizer`."
            )
        return self._tokenizer
