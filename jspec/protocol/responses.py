"""The response to a call. A whole one is made as a stream of one chunk would be."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from jspec.api.outputs import CompletionOutput, Logprob, RequestOutput, Speculation
from jspec.loader.tokenizer import Tokenizer
from jspec.protocol.output_parser import OutputParser
from jspec.protocol.requests import Call
from jspec.protocol.tools import ToolCall

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_NEWS = "delta", "text", "token_ids", "logprobs", "finish_reason"


def error_body(status: int, message: str) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class Reply:
    """It takes the engine's outputs, whose `request_id` is the index of their prompt.

    Unless the call is streamed, it takes each prompt's just once, finished.
    """

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer | None) -> None:
        self._call, self._tokenizer = call, tokenizer
        name = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._splitters: dict[int, OutputParser] = {}
        self._offsets: dict[int, int] = {}
        self._choices: dict[int, Json] = {}
        self._generated, self._cached, self._speculation = 0, 0, Speculation()
        self._unfinished = len(call.prompts)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def add(self, result: RequestOutput) -> list[Json]:
        """The chunks for what is new."""
        chunks = []
        for output in result.outputs:
            index = int(result.request_id) * self._call.params.n + output.index
            choice = (self._chat if self._call.is_chat else self._completion)(index, result, output)
            if self._call.return_token_ids:
                choice["token_ids"] = output.token_ids
            self._generated += len(output.token_ids)
            self._speculation += output.speculation if output.finish_reason else Speculation()
            if not self._call.stream:
                self._choices[index] = choice
            elif any(map(choice.get, _NEWS)):
                chunks.append(self._chunk([choice]))
        if result.finished:
            self._unfinished -= 1
            self._cached += result.num_cached_tokens
        if self.finished and self._call.include_usage:
            chunks.append(self._chunk([]) | {"usage": self._usage()})
        return chunks

    def whole(self) -> Json:
        choices = [choice for _, choice in sorted(self._choices.items())]
        for choice in choices if self._call.is_chat else ():
            message = choice["message"] = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            if not message["content"] and message.keys() & {"tool_calls", "reasoning"}:
                message["content"] = None
        kind = "chat.completion" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompts, drafts = sum(len(p.tokens) for p in self._call.prompts), self._speculation
        return {
            "prompt_tokens": prompts,
            "completion_tokens": self._generated,
            "total_tokens": prompts + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": drafts.accepted,
                "rejected_prediction_tokens": drafts.drafted - drafts.accepted,
            },
        }

    def _chat(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        call, delta = self._call, dict[str, Any]()
        if index not in self._splitters:
            thinking = call.prompts[0].thinking
            self._splitters[index] = OutputParser(thinking, call.tool_format, call.schemas)
            delta = {"role": "assistant", "content": ""}
        parts = self._splitters[index].feed(output.text, final=output.finish_reason is not None)
        calls = parts.calls[: None if call.parallel_tool_calls else 1]
        new = {
            "reasoning": parts.reasoning,
            "reasoning_content": parts.reasoning,
            "content": parts.content,
            "tool_calls": [_tool_call(*numbered) for numbered in enumerate(calls)],
        }
        delta |= {key: value for key, value in new.items() if value}
        choice = _choice(index, output) | {"delta": delta}
        if calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            entries = [
                _token(step[token]) | {"top_logprobs": list(map(_token, self._best(step)))}
                for token, step in zip(output.token_ids, output.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": entries}
        return choice

    def _completion(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        text, tokens = output.text, output.token_ids
        steps: Sequence[dict[int, Logprob] | None] = output.logprobs or []
        if self._call.echo:
            text = (result.prompt or self._decode(result.prompt_token_ids)) + text
            tokens, steps = (
                result.prompt_token_ids + tokens,
                [*(result.prompt_logprobs or ()), *steps],
            )
        choice = _choice(index, output) | {"text": text}
        if output.logprobs is not None:
            texts, offsets = [self._decode([token]) for token in tokens], []
            for piece in texts:
                offsets.append(self._offsets.get(index, 0))
                self._offsets[index] = offsets[-1] + len(piece)
            choice["logprobs"] = {
                "tokens": texts,
                "text_offset": offsets,
                "token_logprobs": [s and finite(s[t]) for t, s in zip(tokens, steps, strict=True)],
                "top_logprobs": [
                    s and {e.decoded_token: finite(e) for e in s.values()} for s in steps
                ],
            }
        return choice

    def _best(self, step: dict[int, Logprob]) -> list[Logprob]:
        return sorted(step.values(), key=lambda entry: entry.rank)[: self._call.params.logprobs]

    def _decode(self, tokens: list[int]) -> str:
        return "" if self._tokenizer is None else str(self._tokenizer.decode(tokens))


def _choice(index: int, output: CompletionOutput) -> Json:
    ending = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
    return {"index": index, "logprobs": None, **ending}


def _tool_call(index: int, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    name = f"call_{uuid.uuid4().hex[:24]}"
    return {"index": index, "id": name, "type": "function", "function": function}


def _token(entry: Logprob) -> Json:
    text = entry.decoded_token or ""
    known = None if "\ufffd" in text else list(text.encode())  # Not for a part of a character.
    return {"token": text, "logprob": finite(entry), "bytes": known}


def finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
