"""The body of a request for a completion or a chat completion, checked and tokenised."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jspec.api.config.options import Keys, field_names
from jspec.api.sampling_params import SamplingParams
from jspec.protocol.dialect import Dialect
from jspec.protocol.output_parser import REASONING_PARSERS, thinking_after
from jspec.protocol.tools import FORMATS, Format, Schemas, forced, random_id
from jspec.text.chat import MAX_PARTS, with_thinking
from jspec.text.prompts import Prompt, PromptReader
from jspec.text.reasoning import SORTERS
from jspec.utils.errors import RequestError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

_SAMPLING = field_names(SamplingParams) - {"logprobs", "detokenize", "output_kind"}
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_COMMON = {"model": str, "stream": bool, "stream_options": dict, "response_format": dict}
_COMMON |= {"return_token_ids": bool, "add_special_tokens": bool, "cache_salt": str}
_COMMON |= {"return_tokens_as_token_ids": bool, "vllm_xargs": dict}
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
            """user metadata service_tier safety_identifier request_id verbosity
            prompt_cache_key prompt_cache_retention prompt_cache_options
            spaces_between_special_tokens""".split()
        ),
        unsupported={
            "best_of": (1,),
            "suffix": ("",),
            "store": (False,),
            "modalities": (["text"],),
            "use_beam_search": (False,),
            "priority": (0,),
            "length_penalty": (1,),
            "include_reasoning": (True,),
            **dict.fromkeys("functions function_call chat_template audio".split(), ()),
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
    tokens_as_ids: bool = False
    echo: bool = False
    prompt_logprobs: bool = False
    tool_format: Format | None = None
    schemas: Schemas = field(default_factory=dict)
    parallel_tool_calls: bool = True
    identify: Callable[[str, int], str] = random_id
    earlier_calls: int = 0
    needs_content: bool = False
    """An answer that is all reasoning repeats it as content."""


def read_call(
    route: str, body: Any, reader: PromptReader, dialect: Dialect, defaults: dict[str, Any]
) -> Call:
    """`defaults` are sampling options. Raises `RequestError`."""
    body = checked(body, _KEYS[route], _TYPES[route], "messages" if route == CHAT else "prompt")
    options = defaults | {key: body[key] for key in _SAMPLING & body.keys()}
    options |= {"extra_args": body["vllm_xargs"]} if "vllm_xargs" in body else {}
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
    if stream and (call.echo or "prompt_logprobs" in body):
        raise RequestError("echo and prompt_logprobs cannot be streamed. Drop those, or stream.")
    return replace(
        call,
        prompts=[prompt._replace(cache_salt=body.get("cache_salt", "")) for prompt in call.prompts],
        stream=stream,
        include_usage=include_usage,
        return_token_ids=ids,
        tokens_as_ids=body.get("return_tokens_as_token_ids", dialect.return_tokens_as_token_ids),
        prompt_logprobs="prompt_logprobs" in body,
    )


def checked(body: Any, keys: Keys, types: dict[str, Any], needed: str) -> dict[str, Any]:
    """Without its nulls, which mean the default."""
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    kept, problems = keys.sort({k: v for k, v in body.items() if v is not None})
    for key, kind in types.items():
        if key in kept and not isinstance(kept[key], kind):
            problems.append(
                f"{key} is {kept[key]!r:.80}, but must be {getattr(kind, '__name__', kind)}."
            )
    if needed not in kept:
        problems.append(f"{keys.where} needs {needed}. Add that.")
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
        options["logprobs"] = body["logprobs"]
    if echo and ("logprobs" in body or options.get("max_tokens") == 0):
        options.setdefault("prompt_logprobs", body.get("logprobs", 0))
    params = _params(options, forms, len(given) if several else 1)
    read = functools.partial(
        reader.for_request(params).completion,
        add_special_tokens=body.get("add_special_tokens", True),
    )
    return Call(False, list(map(read, given if several else [given])), params, echo=echo)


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

    schemas = dict(map(_schema, body.get("tools", [])[:MAX_PARTS]))
    parallel = body.get("parallel_tool_calls", True)
    if "truncate_prompt_tokens" in options:
        reader = reader.for_request(SamplingParams(**options))
    prompt = reader.chat(body["messages"], **template_options(body, dialect))
    if not (sorter := SORTERS.get(prompt.thinking)):
        continued = body.get("continue_final_message", False)
        thinking = thinking_after(prompt.text or "", dialect.reasoning_parser, continued=continued)
        marks = REASONING_PARSERS.get(dialect.reasoning_parser or "", prompt.marks)
        prompt = prompt._replace(thinking=thinking, marks=marks)

    tool_format, demanded = None, None
    match body.get("tool_choice", "auto"):
        case "auto" if schemas:
            parser = dialect.tool_call_parser if dialect.enable_auto_tool_choice else None
            if not (parser := sorter.tool_parser if sorter else parser):
                raise RequestError(
                    'tool_choice "auto" needs --enable-auto-tool-choice and --tool-call-parser. '
                    'Start jspec with those, or choose "required" or a function.'
                )
            tool_format = FORMATS[parser]
            prompt = prompt._replace(call_tag=tool_format.openers[0])
        case "auto" | "none":
            pass
        case "required" if schemas:
            demanded = forced.grammar(schemas, several=parallel)
        case {"function": {"name": str(name)}} if name in schemas:
            demanded = forced.grammar({name: schemas[name]}, several=False)
        case other:
            raise RequestError(
                f"tool_choice is {other!r:.80}. Give none or auto, or else tools, with required or "
                "one of their functions."
            )
    if demanded:
        tool_format, forms = forced.FORMAT, [*forms, {"grammar": demanded}]
        prompt = prompt._replace(check=functools.partial(forced.check, schemas))
    if sorter and tool_format:
        options["skip_special_tokens"] = True  # Or the channels would not be split.
    tools: dict[str, Any] = {
        "tool_format": tool_format,
        "schemas": schemas,
        "parallel_tool_calls": parallel,
    }
    if own := FORMATS.get(dialect.tool_call_parser or ""):  # Also for calls that were demanded.
        earlier = (message.get("tool_calls") for message in body["messages"])
        count = sum(len(calls) for calls in earlier if isinstance(calls, list))
        tools |= {"identify": own.identify, "earlier_calls": count}
    needs_content = template_options(body, dialect).get("force_nonempty_content") is True
    return Call(True, [prompt], _params(options, forms, 1), needs_content=needs_content, **tools)


def _schema(tool: Any) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"function": {"name": str(name), **rest}}:
            schema = rest.get("parameters") or {"properties": {}, "additionalProperties": False}
            if isinstance(schema, dict):
                return name, schema
    raise RequestError(f"A tool must have a function with a name and a schema, not {tool!r:.80}.")


def template_options(body: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    variables = body.get("chat_template_kwargs", {})
    if reserved := variables.keys() & {"chat_template", "messages", "self"}:
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
    continues = body.get("continue_final_message", False)
    return {
        "chat_template": dialect.chat_template,
        "tools": body.get("tools") or None,
        "add_generation_prompt": body.get("add_generation_prompt", True) and not continues,
        "continue_final_message": continues,
        "add_special_tokens": body.get("add_special_tokens", False),
        **dialect.default_chat_template_kwargs,
        **with_thinking({key: body[key] for key in body.keys() & {"reasoning_effort"}} | variables),
    }
