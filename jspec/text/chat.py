"""Renders a conversation with a chat template, for every way in.

Templates differ in the forms that they take, and most skip in silence what they do not expect. So
each form is tried in turn, and accepted only if a copy with numbers for its parts shows them all.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jspec.loader.tokenizer import Tokenizer
from jspec.utils.errors import RequestError

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

MAX_PARTS = 8192
"""Messages, calls and tools together. A template takes its time over each."""

_INSTRUCTIONS = "system", "developer"
_KNOWS_DEVELOPER = re.compile("[\"']developer[\"']")
_MARK = re.compile(r"7391\d{7}")
_IN_PARTS = {"auto": (False, True), "string": (False,), "openai": (True,)}
"""For each content format, whether to try content as text, as a list of parts, or as each."""


class _Joined(str):
    """Content that came in parts."""

    parts: list[str]


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, Sequence) and value else None
    return isinstance(first, Mapping) and "role" in first


def with_thinking(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Many templates know no `reasoning_effort`, but one of two switches, or another name."""
    if (effort := variables.get("reasoning_effort")) is None:
        return dict(variables)
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    strength = {"reasoning_strength": "low" if effort in ("none", "minimal") else effort}
    return ({} if variables.keys() & switches else switches) | strength | dict(variables)


def render_chat(tokenizer: Tokenizer, messages: Conversation, options: Mapping[str, Any]) -> str:
    """`options` are `apply_chat_template`'s, and the content format. Raises `RequestError`."""
    _check_shape(messages, options.get("tools"))
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise RequestError("This model has no chat template. Use generate, or pass one.")
    options = with_thinking(options) | {"tools": options.get("tools") or None}
    content_format = options.pop("chat_template_content_format", "auto")
    if content_format not in list(_IN_PARTS):
        raise RequestError(
            f"chat_template_content_format is {content_format!r:.80}. Give auto, string or openai."
        )

    def render_as(in_parts: bool, messages: list[Message], **changes: Any) -> str:
        messages = list(map(_in_parts, messages)) if in_parts else messages
        return tokenizer.apply_chat_template(messages, tokenize=False, **options | changes)

    plain, problems = list(map(_plain, messages)), []
    template = str(options.get("chat_template") or tokenizer.chat_template)
    for in_parts, form in (
        (p, f) for p in _IN_PARTS[content_format] for f in _forms(plain, template)
    ):
        render = functools.partial(render_as, in_parts)
        try:
            text = render(form)
        except Exception as error:  # A template can raise anything.
            problems.append(f"The chat template refused these messages: {str(error)[:500]}")
            continue
        if options["tools"] and _ignores_tools(render, form, text):
            raise RequestError(
                "The chat template does not use tools, so the model would never see them. "
                "Leave tools out, or use a chat template that lists them."
            )
        if in_parts and content_format == "auto" and "{'type': 'text'" in text:
            continue  # It prints the list.
        if not (lost := _lost(render, form)):
            return text
        problems.insert(
            len(problems) * in_parts,
            f"The chat template {lost}. Reword that, or use another chat template.",
        )
    raise RequestError(problems[0])


def _check_shape(messages: Any, tools: Any) -> None:
    count = sum(len(each) for each in (messages, tools) if isinstance(each, list | tuple))
    if count <= MAX_PARTS:
        if not is_conversation(messages) or not all(is_conversation([m]) for m in messages):
            raise RequestError(
                'A conversation must be a list of {"role": ..., "content": ...} messages, '
                f"not {messages!r:.80}."
            )
        count += sum(len(_calls(message)) for message in messages)
    if count > MAX_PARTS:
        raise RequestError(
            f"There are {count:,} messages, calls and tools. Give at most {MAX_PARTS:,}."
        )


def _plain(given: Mapping[str, Any]) -> Message:
    """Templates want text where OpenAI's API has null or parts, and have names for reasoning."""
    message = {"content": ""} | {key: value for key, value in given.items() if value is not None}
    if isinstance(parts := message["content"], list):
        if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            raise RequestError("Only text content is supported. Remove the message's other parts.")
        joined = _Joined("\n".join(texts := [part["text"] for part in parts]))
        joined.parts, message["content"] = texts, joined
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if reasoning := message.get("reasoning_content", message.get("reasoning")):
        message["reasoning_content"] = reasoning
        # gpt-oss's template refuses both beside a call.
        message.setdefault("thinking", "" if _calls(message) and message["content"] else reasoning)
    return message


def _in_parts(message: Message) -> Message:
    texts = getattr(content := message["content"], "parts", [content] if content else [])
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


def _forms(messages: list[Message], template: str) -> Iterator[list[Message]]:
    """Calls' arguments as objects or else as JSON; opening instructions apart or else as one.

    Failing those, the instructions head the last question. Mistral's templates put them there, but
    forget them when a tool's result follows it.
    """
    if not _KNOWS_DEVELOPER.search(template):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    opening = list(itertools.takewhile(lambda m: m["role"] in _INSTRUCTIONS, messages))
    layouts, rest = [messages], messages[len(opening) :]
    if len(opening) > 1:
        layouts.append([opening[0] | _joined(opening), *rest])
    if opening and (asked := [n for n, m in enumerate(rest) if m["role"] == "user"]):
        *before, question = rest[: asked[-1] + 1]
        layouts.append([*before, question | _joined([*opening, question]), *rest[asked[-1] + 1 :]])
    for layout in layouts:
        yield [_with_calls(message, _as_object) for message in layout]
        if any(map(_calls, layout)):
            yield [_with_calls(message, _as_json) for message in layout]


def _joined(messages: list[Message]) -> Message:
    return {"content": "\n\n".join(str(message["content"]) for message in messages)}


def _calls(message: Mapping[str, Any]) -> Sequence[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list | tuple) else ()


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    """`change` takes and gives a call's name and arguments."""

    def changed(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if isinstance(function := call.get("function"), Mapping):
            return {"type": "function", **call, "function": change(dict(function))}
        return change(dict(call))

    calls = list(map(changed, _calls(message)))
    return message | {"tool_calls": calls} if calls else message


def _as_object(function: Message) -> Message:
    if isinstance(text := function.get("arguments", ""), str):
        with contextlib.suppress(ValueError, RecursionError):
            return function | {"arguments": json.loads(text or "{}")}
    return function


def _as_json(function: Message) -> Message:
    if isinstance(given := function.get("arguments") or {}, str):
        return function
    return function | {"arguments": json.dumps(given, ensure_ascii=False, default=str)}


def _ignores_tools(render: Callable[..., str], messages: list[Message], text: str) -> bool:
    try:
        return render(messages, tools=None) == text
    except Exception:  # It needs them.
        return False


def _lost(render: Callable[..., str], messages: list[Message]) -> str:
    """What the template leaves out or garbles, if anything."""
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        parts[number := f"7391{len(parts):07}"] = part
        return number

    def marked(message: Message) -> Message:
        def call(function: Message) -> Message:
            number, is_json = mark("an earlier tool call"), isinstance(function["arguments"], str)
            return {"name": number, "arguments": f'{{"{number}": 1}}' if is_json else {number: 1}}

        # Text beside a call can count as reasoning, which templates drop by design.
        if message["content"] and not _calls(message):
            return message | {"content": mark(f"a message with the role {message['role']!r:.40}")}
        return _with_calls(message, call)

    try:
        text = render(list(map(marked, messages)))
    except Exception:  # It reads what they say.
        return ""
    if "{'7391" in text:
        return "writes an earlier call's arguments as Python, and not as JSON"
    shown = set(_MARK.findall(text))
    return next((f"leaves out {part}" for number, part in parts.items() if number not in shown), "")
