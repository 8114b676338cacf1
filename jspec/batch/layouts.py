"""From a row to requests, and from their results to a row: in jspec's layout or in OpenAI's."""

import abc
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from jspec.api.outputs import CompletionOutput, RequestOutput, Speculation
from jspec.api.sampling_params import SAMPLING_KEYS, SamplingParams
from jspec.data.rows import PROMPT_KEYS, Row, read_prompt
from jspec.engine.choices import choice_output, choice_sequences
from jspec.engine.request import Request, make_requests
from jspec.plan import Plan
from jspec.protocol.dialect import Dialect
from jspec.protocol.requests import CHAT, COMPLETIONS, read_call
from jspec.protocol.responses import Json, Reply, finite
from jspec.text.prompts import Prompt, PromptReader
from jspec.utils.errors import RequestError


@dataclass
class Task:
    row: Row
    requests: list[Request]
    answer: Callable[[list[RequestOutput]], Json]


class Layout(abc.ABC):
    """`flags` are the command's: sampling options, `raw`, `system` and the job's `seed`."""

    def __init__(self, plan: Plan, flags: dict[str, Any], dialect: Dialect) -> None:
        self._plan, self._flags, self._dialect = plan, flags, dialect
        self._reader = PromptReader.of(plan)
        self._entropy = plan.config.entropy()
        given = {key: flags[key] for key in flags.keys() & SAMPLING_KEYS - {"seed"}}
        self._defaults = {"max_tokens": None, **plan.text.sampling_defaults, **given}

    @abc.abstractmethod
    def read(self, row: Row, content: dict[str, Any]) -> Task:
        """Raises `RequestError`."""

    @abc.abstractmethod
    def error(self, message: str) -> Json: ...

    def _adapted(self, prompt: Prompt, name: Any) -> Prompt:
        if name in (None, "", self._plan.config.model):
            return prompt
        if not isinstance(name, str) or name not in self._plan.adapters:
            raise RequestError(f"There is no adapter {name!r:.80}. Name it in --lora-modules.")
        return prompt._replace(adapter=self._plan.adapters[name])

    def _requests(self, row: Row, prompts: list[Prompt], params: SamplingParams) -> list[Request]:
        """A row's text must not depend on the rows before it, which a resumed job skips."""
        if params.seed is None:
            name = f"{self._flags['seed']}:{row.id}"
            digest = hashlib.sha256(name.encode(errors="replace")).digest()
            params = replace(params, seed=int.from_bytes(digest[:8], "little"))
        return make_requests(prompts, params, self._plan, self._entropy)


class Plain(Layout):
    def read(self, row: Row, content: dict[str, Any]) -> Task:
        given = {key: content[key] for key in content.keys() & SAMPLING_KEYS}
        params = SamplingParams(**self._defaults | given)
        prompt = self._prompt(content, self._reader.for_request(params))
        requests = self._requests(row, [self._adapted(prompt, content.get("lora"))], params)
        return Task(row, requests, lambda results: self._answer(results[0], params))

    def error(self, message: str) -> Json:
        return {"error": message}

    def _prompt(self, content: dict[str, Any], reader: PromptReader) -> Prompt:
        if not isinstance(content.get("id", 0), str | int):
            raise RequestError(f"id is {content['id']!r:.80}. Make it text or a whole number.")
        if len(content.keys() & PROMPT_KEYS) != 1:
            raise RequestError(f"It must have exactly one of {', '.join(PROMPT_KEYS)}.")
        asked, template = read_prompt(content), self._dialect.chat_template
        system = [
            {"role": "system", "content": self._flags[key]}
            for key in self._flags.keys() & {"system"}
        ]
        chats = template or system or getattr(self._plan.text.tokenizer, "chat_template", None)
        if asked.get("prompt") and chats and not self._flags.get("raw"):
            asked = {"messages": [{"role": "user", "content": asked["prompt"]}]}
        if (messages := asked.get("messages")) is None:
            return reader.completion(asked)
        if messages and messages[0]["role"] != "system":
            messages = [*system, *messages]
        options = {"add_generation_prompt": True, **self._dialect.default_chat_template_kwargs}
        options = {"chat_template": template, "tools": asked.get("tools")} | options
        return reader.chat(messages, **options)

    def _answer(self, result: RequestOutput, params: SamplingParams) -> Json:
        samples = list(map(_sample, result.outputs))
        drafts = sum((output.speculation for output in result.outputs), Speculation())
        answer = {
            **samples[0],
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": sum(len(output.token_ids) for output in result.outputs),
            "cached_tokens": result.num_cached_tokens,
            "speculation": {
                key: getattr(drafts, key)
                for key in ("rounds", "drafted", "accepted", "tokens_per_round")
            },
        }
        if self._plan.text.tokenizer is None or not params.detokenize:
            answer["token_ids"] = result.outputs[0].token_ids
        if result.prompt_logprobs is not None:
            answer["prompt_logprobs"] = list(map(_logprobs, result.prompt_logprobs))
            steps = zip(result.prompt_logprobs, result.prompt_token_ids, strict=False)
            answer["cumulative_prompt_logprob"] = _total(steps)
        return answer | ({"samples": samples} if len(samples) > 1 else {})


class Choices(Plain):
    """Scores the `choices` of the flags, and generates nothing."""

    def read(self, row: Row, content: dict[str, Any]) -> Task:
        if given := sorted(content.keys() & SAMPLING_KEYS):
            raise RequestError(f"Choices are scored, and not sampled. Remove its {given[0]}.")
        prompt, choices = self._prompt(content, self._reader), self._flags["choices"]
        prompt = self._adapted(prompt, content.get("lora"))
        sequences = choice_sequences(prompt, choices, self._plan, self._entropy)

        def answer(_: list[RequestOutput]) -> Json:
            if (output := choice_output(sequences, choices)).error:
                raise RequestError(output.error)
            return {
                "choice": output.choice,
                "probabilities": output.probabilities,
                "choice_logprobs": output.logprobs,
                "prompt_tokens": len(prompt.tokens),
            }

        return Task(row, [Request("0", prompt, sequences)], answer)


def _sample(output: CompletionOutput) -> Json:
    sample: Json = {"text": output.text, "finish_reason": output.finish_reason}
    if output.logprobs is not None:
        sample |= {"token_ids": output.token_ids, "logprobs": list(map(_logprobs, output.logprobs))}
        sample["cumulative_logprob"] = _total(zip(output.logprobs, output.token_ids, strict=False))
    return sample


def _total(steps: Iterable[tuple[Any, int]]) -> float:
    return float(sum(finite(step[token]) for step, token in steps if step))


def _logprobs(step: Any) -> Json | None:
    return step and {token: asdict(e) | {"logprob": finite(e)} for token, e in step.items()}


class OpenAI(Layout):
    def read(self, row: Row, content: dict[str, Any]) -> Task:
        route, body = content.get("url"), content.get("body")
        if route not in (CHAT, COMPLETIONS) or content.get("method", "POST") != "POST":
            raise RequestError(
                f"It must POST to {CHAT} or {COMPLETIONS}. Correct its url or method."
            )
        if not isinstance(content.get("custom_id"), str | int):
            raise RequestError("It has no custom_id. Give it one.")
        call = read_call(route, body, self._reader, self._dialect, self._defaults)
        if call.stream:
            raise RequestError("A batch cannot stream. Leave stream out.")
        model = content["body"].get("model") if self._plan.adapters else None
        prompts = [self._adapted(prompt, model) for prompt in call.prompts]

        def answer(results: list[RequestOutput]) -> Json:
            reply = Reply(call, model or self._plan.config.model, self._plan.text.tokenizer)
            for result in results:
                reply.add(result)
            whole = reply.whole()
            response = {"status_code": 200, "request_id": whole["id"], "body": whole}
            return {"response": response, "error": None}

        return Task(row, self._requests(row, prompts, call.params), answer)

    def error(self, message: str) -> Json:
        return {"response": None, "error": {"code": "invalid_request", "message": message}}
