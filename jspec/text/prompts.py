"""Prompts and conversations, as users give them, to token ids."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text.reasoning import Thinking
from jspec.utils.errors import RequestError

PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": [...]}`."""
Conversation = Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 16  # Several times the average of any real text.


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    is_chat: bool = False
    thinking: Thinking = None


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, Sequence) and value else None
    return isinstance(first, Mapping) and "role" in first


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

    def completion(self, prompt: Any) -> Prompt:
        match prompt:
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
                return Prompt(text, self._encode(text, add_special_tokens=True))
        raise RequestError(
            f'A prompt must be a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}. '
            "For messages, use chat."
        )

    def chat(self, messages: Conversation, **template_options: Any) -> Prompt:
        tokenizer = self._require_tokenizer()
        if not is_conversation(messages) or not all(is_conversation([m]) for m in messages):
            raise RequestError(
                'A conversation must be a list of {"role": ..., "content": ...} messages, '
                f"not {messages!r:.80}."
            )
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise RequestError("This model has no chat template. Use generate, or pass one.")
        messages = [_with_text_content(message) for message in messages]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
        except Exception as error:  # A template can raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from error
        return Prompt(text, self._encode(text, add_special_tokens=False), is_chat=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._require_tokenizer()
        if len(text) > self._max_tokens and len(text) > self._max_tokens * self._longest_token:
            raise RequestError(
                f"The prompt has {len(text):,} characters, too many for "
                f"max_model_len={self._max_tokens}. Shorten it, or raise max_model_len."
            )
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"The prompt is not valid Unicode ({error}). Use UTF-8.") from error
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._require_tokenizer().get_vocab()))

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                'Text needs a tokenizer, and none is loaded. Pass {"prompt_token_ids": [...]}, '
                "or name one with `tokenizer`."
            )
        return self._tokenizer


def _with_text_content(message: Mapping[str, Any]) -> dict[str, Any]:
    """Join OpenAI's content parts, which a template for plain strings would print as a list."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return dict(message)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise RequestError("Only text content is supported. Remove the message's other parts.")
    return {**message, "content": "\n".join(part["text"] for part in parts)}
