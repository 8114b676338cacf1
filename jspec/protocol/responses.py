"""The response to a call. A whole one is made as a stream of one chunk would be."""

import json
import time
import uuid
from collections import deque
from typing import Any

from jspec.api.outputs import CompletionOutput, RequestOutput, Speculation
from jspec.loader.tokenizer import Tokenizer
from jspec.protocol import logprobs
from jspec.protocol.logprobs import Json as Json
from jspec.protocol.logprobs import finite as finite
from jspec.protocol.output_parser import OutputParser, Parts
from jspec.protocol.requests import Call
from jspec.protocol.tools import ToolCall
from jspec.text.reasoning import MARKERS, SORTERS
from jspec.text.spelling import spelling_of

_NEWS = "delta", "text", "token_ids", "logprobs", "finish_reason"


def error_body(status: int, message: str) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class _Answer:
    """One choice of a chat. It shows its parser the special tokens that the text has skipped."""

    def __init__(self, call: Call, special: dict[int, str]) -> None:
        thinking = call.prompts[0].thinking
        self._ignored = MARKERS if thinking in SORTERS else frozenset()  # Read already.
        thinking = None if thinking in SORTERS else thinking
        self._parser = OutputParser(thinking, call.tool_format, call.schemas, call.prompts[0].marks)
        self._special = special if call.params.skip_special_tokens else {}
        self._skipped: deque[tuple[int, str]] = deque()  # With their places in the text.
        self._read = 0
        self._stand_in = "" if call.needs_content else None  # The reasoning, until there is more.

    def add(self, output: CompletionOutput) -> Parts:
        tokens = list(zip(output.token_ids, output._text_ends, strict=True))
        if output.finish_reason == "stop":
            tokens = tokens[:-1]
        for token, end in tokens:
            if (name := self._special.get(token)) and name not in self._ignored:
                self._skipped.append((self._read + end, name))
        parts, at = [Parts(output.reasoning)], 0
        while self._skipped and self._skipped[0][0] <= self._read + len(output.text):
            place, name = self._skipped.popleft()
            parts.append(self._parser.feed(output.text[at : (at := place - self._read)]))
            parts.append(self._parser.feed(self._parser.restored(name)))
        parts.append(self._parser.feed(output.text[at:], final=output.finish_reason is not None))
        self._read += len(output.text)
        reasoning, content = "".join(p.reasoning for p in parts), "".join(p.content for p in parts)
        if self._stand_in is not None:
            self._stand_in = None if content or parts[-1].calls else self._stand_in + reasoning
        if output.finish_reason and self._stand_in:
            content = self._stand_in
        return Parts(reasoning, content, parts[-1].calls)


class Reply:
    """It takes the engine's outputs, whose `request_id` is the index of their prompt.

    Unless the call is streamed, it takes each prompt's just once, finished.
    """

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer | None) -> None:
        self._call, self._tokenizer = call, tokenizer
        name = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._answers: dict[int, _Answer] = {}
        self._places: dict[int, tuple[int, int]] = {}  # The text sent, and the last token's end.
        self._extras: Json = {}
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
            if self._call.prompt_logprobs:
                home = self._extras if self._call.is_chat else choice
                home["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs or [])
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
        return (
            self._head | {"object": kind, "choices": choices, "usage": self._usage()} | self._extras
        )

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
        spelling = spelling_of(self._tokenizer)
        if index not in self._answers:
            self._answers[index] = _Answer(call, spelling.special)
            delta = {"role": "assistant", "content": ""}
        parts = self._answers[index].add(output)
        calls = parts.calls[: None if call.parallel_tool_calls else 1]
        new = {
            "reasoning": parts.reasoning,
            "reasoning_content": parts.reasoning,
            "content": parts.content,
            "tool_calls": [_tool_call(self._call, *numbered) for numbered in enumerate(calls)],
        }
        delta |= {key: value for key, value in new.items() if value}
        choice = _choice(index, output) | {"delta": delta}
        if calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            count = None if call.params.logprobs == -1 else call.params.logprobs
            choice["logprobs"] = logprobs.for_chat(
                output, count, spelling, as_ids=call.tokens_as_ids
            )
        return choice

    def _completion(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        echoed = (result.prompt or self._decode(result.prompt_token_ids)) if self._call.echo else ""
        choice = _choice(index, output) | {"text": echoed + output.text}
        if output.logprobs is None:
            return choice
        tokens, steps = output.token_ids, list[logprobs.Step | None](output.logprobs)
        texts = [logprobs.text_of(t, s[t]) for t, s in zip(tokens, output.logprobs, strict=True)]
        offsets = [len(echoed) + offset for offset in self._offsets(index, output)]
        if self._call.echo:
            pieces = self._pieces(result.prompt_token_ids, echoed)
            tokens, steps = result.prompt_token_ids + tokens, (result.prompt_logprobs or []) + steps
            texts, offsets = [t for t, _ in pieces] + texts, [at for _, at in pieces] + offsets
        as_ids = self._call.tokens_as_ids
        return choice | {
            "logprobs": logprobs.for_completion(tokens, steps, texts, offsets, as_ids=as_ids)
        }

    def _offsets(self, index: int, output: CompletionOutput) -> list[int]:
        """Where each token begins in the choice's text. One that it leaves out takes no room."""
        sent, last = self._places.get(index, (0, 0))
        ends = [last, *(sent + end for end in output._text_ends or [0] * len(output.token_ids))]
        self._places[index] = sent + len(output.text), ends[-1]
        most = sent + len(output.text) if output.finish_reason else max(ends)
        return [min(end, most) for end in ends[:-1]]

    def _pieces(self, prompt: list[int], text: str) -> list[tuple[str, int]]:
        if self._tokenizer is None:
            return [(f"token_id:{token}", 0) for token in prompt]
        return list(logprobs.aligned(prompt, text, spelling_of(self._tokenizer)))

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return b"".join(map(spelling_of(self._tokenizer).__getitem__, tokens)).decode(
            errors="replace"
        )


def _choice(index: int, output: CompletionOutput) -> Json:
    ending = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
    return {"index": index, "logprobs": None, **ending}


def _tool_call(request: Call, index: int, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    name = request.identify(call.name, request.earlier_calls + index)
    return {"index": index, "id": name, "type": "function", "function": function}
