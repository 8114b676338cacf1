"""The body of a request for a completion or a chat completion, checked and tokenised."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

from jspec.api.config.options import Keys, field_names
from jspec.api.sampling_params import SamplingParams
from jspec.protocol.dialect import Dialect
from jspec.protocol.output_parser import thinking_after
from jspec.protocol.tools import FORMATS, Format, Schemas, forced
from jspec.text.prompts import Prompt, PromptReader
from jspec.utils.errors import RequestError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

_SAMPLING = field_names(SamplingParams) - {"logprobs", "prompt_logprobs"}
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_COMMON = {"model": str, "stream": bool, "stream_options": dict, "response_format": dict}
_COMMON |= {"return_token_ids": bool}
_TYPES: dict[str, dict[str, Any]] = {
    COMPLETIONS: _COMMON | {"prompt": str | list, "logprobs": int, "echo": bool},
    CHAT: _COMMON
    | dict.fromkeys(["messages", "tools"], list)
    | dict.fromkeys(["logprobs", "parallel_tool_calls"], bool)
    | dict.fromkeys(["add_generation_prompt", "continue_final_message"], bool)
    | dict.fromkeys(["top_logprobs", "max_completion_tokens"], int)
    | {"tool_choice": str | dict, "chat_template_kwargs": dict, "reasoning_effort": str},
}
_KEYS = {
    route: Keys(
        route,
        honoured=frozenset({*types, *_SAMPLING, *_GUIDED}),
        meaningless=frozenset(
            "user metadata service_tier safety_identifier prompt_cache_key request_id".split()
        ),
        unsupported={
            "best_of": (1,),
            "suffix": ("",),
            "store": (False,),
            "modalities": (["text"],),
            "use_beam_search": (False,),
            **dict.fromkeys("functions function_call chat_template cache_salt audio".split(), ()),
        },
    )
    for route, types in _TYPES.items()
}


@dataclass(frozen=True)
class Call:
    is_chat: bool
    prompts: list[Prompt]
    params: SamplingParams
    stream: bool = False
    include_usage: bool = False
    return_token_ids: bool = False
    echo: bool = False
    tool_format: Format | None = None
    schemas: Schemas = field(default_factory=dict)
    parallel_tool_calls: bool = True


def read_call(
    route: str, body: Any, reader: PromptReader, dialect: Dialect, defaults: dict[str, Any]
) -> Call:
    """`defaults` are sampling options. Raises `RequestError`."""
    body = _checked(route, body)
    options = defaults | {key: body[key] for key in _SAMPLING & body.keys()}
    forms = _forms(body)
    if route == CHAT:
        call = _chat(body, reader, dialect, options, forms)
    else:
        call = _completion(body, reader, options, forms)
    stops = call.params.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(
            f"Give at most {MAX_STOPS} stop strings of {MAX_STOP_LENGTH} characters."
        )
    include_usage = bool(body.get("stream_options", {}).get("include_usage"))
    stream, ids = (body.get(key, False) for key in ("stream", "return_token_ids"))
    return replace(call, stream=stream, include_usage=include_usage, return_token_ids=ids)


def _checked(route: str, body: Any) -> dict[str, Any]:
    """Without its nulls, which mean the default."""
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    kept, problems = _KEYS[route].sort({k: v for k, v in body.items() if v is not None})
    for key, kind in _TYPES[route].items():
        if key in kept and not isinstance(kept[key], kind):
            problems.append(
                f"{key} is {kept[key]!r:.80}, but must be {getattr(kind, '__name__', kind)}."
            )
    if (needed := "messages" if route == CHAT else "prompt") not in kept:
        problems.append(f"{route} needs {needed}. Add that.")
    if problems:
        raise RequestError(" ".join(problems[:8]))
    return kept


def _forms(body: dict[str, Any]) -> list[Any]:
    """Each constraint on the output, as `structured_outputs` takes it."""
    forms = [{kind: body[key]} for key, kind in _GUIDED.items() if key in body]
    match body.get("response_format"):
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            forms.append({"json_object": True})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            forms.append({"json": schema})
        case other:
            raise RequestError(
                f"response_format is {other!r:.80}. Its type must be text, json_object, or "
                "json_schema with a json_schema.schema."
            )
    return [*forms, body["structured_outputs"]] if "structured_outputs" in body else forms


def _params(options: dict[str, Any], forms: list[Any], prompts: int) -> SamplingParams:
    if len(forms) > 1:
        raise RequestError(
            "Only one of response_format, structured_outputs and a forced tool_choice can shape "
            "the output. Keep one."
        )
    params = SamplingParams(**(options | {"structured_outputs": forms[0]} if forms else options))
    if params.n * prompts > MAX_CHOICES:
        raise RequestError(f"That is {params.n * prompts} choices. Ask for at most {MAX_CHOICES}.")
    return params


def _completion(
    body: dict[str, Any], reader: PromptReader, options: dict[str, Any], forms: list[Any]
) -> Call:
    given, echo = body["prompt"], body.get("echo", False)
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    if "logprobs" in body:
        options |= {
            "logprobs": body["logprobs"],
            "prompt_logprobs": body["logprobs"] if echo else None,
        }
    if echo and body.get("stream"):
        raise RequestError("echo cannot be streamed. Drop one.")
    params = _params(options, forms, len(given) if several else 1)
    return Call(
        False, list(map(reader.completion, given if several else [given])), params, echo=echo
    )


def _chat(
    body: dict[str, Any],
    reader: PromptReader,
    dialect: Dialect,
    options: dict[str, Any],
    forms: list[Any],
) -> Call:
    if "max_completion_tokens" in body:
        options["max_tokens"] = body["max_completion_tokens"]
    if body.get("logprobs"):
        options["logprobs"] = body.get("top_logprobs", 0)
    elif body.get("top_logprobs"):
        raise RequestError("top_logprobs needs logprobs. Set that to true.")

    schemas, parallel = (
        dict(map(_schema, body.get("tools", ()))),
        body.get("parallel_tool_calls", True),
    )
    tool_format = None
    match body.get("tool_choice", "auto"):
        case "auto" if schemas:
            if not (dialect.enable_auto_tool_choice and dialect.tool_call_parser):
                raise RequestError(
                    'tool_choice "auto" needs --enable-auto-tool-choice and --tool-call-parser. '
                    'Start jspec with those, or choose "required" or a function.'
                )
            tool_format = None if forms else FORMATS[dialect.tool_call_parser]
        case "auto" | "none":
            pass
        case "required" if schemas:
            tool_format = forced.FORMAT
            forms.append({"grammar": forced.grammar(schemas, several=parallel)})
        case {"function": {"name": str(name)}} if name in schemas:
            tool_format = forced.FORMAT
            forms.append({"grammar": forced.grammar({name: schemas[name]}, several=False)})
        case other:
            raise RequestError(
                f"tool_choice is {other!r:.80}. Give none or auto, or else tools, with required or "
                "one of their functions."
            )
    if tool_format or dialect.reasoning_parser:
        options["skip_special_tokens"] = False  # Tags may be special tokens.
    params = _params(options, forms, 1)

    messages = list(map(_for_template, body["messages"]))
    prompt = reader.chat(messages, **_template_options(body, dialect))
    continued = body.get("continue_final_message", False)
    thinking = thinking_after(prompt.text or "", dialect.reasoning_parser, continued=continued)
    prompt = prompt._replace(thinking=thinking)
    tools = {"tool_format": tool_format, "schemas": schemas, "parallel_tool_calls": parallel}
    return Call(True, [prompt], params, **tools)


def _schema(tool: Any) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"function": {"name": str(name), **rest}}:
            schema = rest.get("parameters") or {"properties": {}, "additionalProperties": False}
            if isinstance(schema, dict):
                return name, schema
    raise RequestError(f"A tool must have a function with a name and a schema, not {tool!r:.80}.")


def _template_options(body: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    variables = body.get("chat_template_kwargs", {})
    if reserved := variables.keys() & {"chat_template", "messages", "self"}:
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
    continues = body.get("continue_final_message", False)
    return {
        "chat_template": dialect.chat_template,
        "tools": body.get("tools") or None,
        "add_generation_prompt": body.get("add_generation_prompt", True) and not continues,
        "continue_final_message": continues,
        **dialect.default_chat_template_kwargs,
        **{key: body[key] for key in body.keys() & {"reasoning_effort"}},
        **variables,
    }


def _for_template(message: Any) -> Any:
    """Templates want text where the API has null, and objects where it has JSON in a string."""
    if not isinstance(message, dict):
        return message
    message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with contextlib.suppress(ValueError, RecursionError):
                return call | {"function": {**function, "arguments": json.loads(text or "{}")}}
    return call
