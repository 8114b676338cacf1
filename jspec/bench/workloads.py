"""What the contenders are asked to do."""

import sys
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any, Literal

from jspec.bench.backend import Job, Request
from jspec.bench.edits import EDITS
from jspec.bench.prompts import PROMPTS
from jspec.plan import Plan
from jspec.text.prompts import PromptReader, read_prediction
from jspec.utils.errors import SetupError

# Of a limit, for the requests of a batch in turn. Five, so that they do not follow the 8 prompts.
_SHARES = (1, 0.5, 0.875, 0.25, 0.625)
_QUESTION, _QUESTION_TOKENS = "\n\nExplain the text above in detail.", 24
_CHARACTERS_PER_TOKEN = 12  # More than any tokenizer manages.


@dataclass(frozen=True)
class Workload:
    """One table's worth of jobs."""

    kind: Literal["single", "batches", "contexts", "scaling"]
    title: str
    jobs: list[Job]

    @property
    def requests(self) -> list[Request]:
        return [request for job in self.jobs for request in job.requests]


def make_workloads(plan: Plan, flags: dict[str, Any]) -> list[Workload]:
    max_tokens, workloads = flags["max_tokens"], []
    usual = [Request(encode_prompt(plan, text), max_tokens) for _, text in PROMPTS]
    if count := flags["num_prompts"]:
        requests = _edits(plan, max_tokens) if "predicted" in flags else usual
        jobs = [Job([request], streamed=True) for request in _cycled(requests, count)]
        workloads.append(Workload("single", "One request at a time", jobs))
    for size in flags.get("batch_sizes", ()):
        job = Job(_mixed(_cycled(usual, size), flags.get("max_prompt_tokens")))
        workloads.append(Workload("batches", f"A batch of {size}", [job]))
    for length in flags.get("context_lengths", ()):
        _check_context(plan, length + max_tokens)
        job = Job([Request(long_prompt(plan, length), max_tokens)], streamed=True)
        workloads.append(Workload("contexts", f"A prompt of {length} tokens", [job]))
    if "scaling" in flags:
        batch = _mixed(_cycled(usual, plan.memory.layout.num_slots), flags.get("max_prompt_tokens"))
        base = [request._replace(ignore_eos=True) for request in batch]
        longer = [request._replace(max_tokens=10 * request.max_tokens) for request in base]
        cases = {"base": base, "10x the requests": 10 * base, "10x the output": longer}
        workloads += [Workload("scaling", title, [Job(each)]) for title, each in cases.items()]
    _check_context(plan, context_needed(workloads))
    return workloads


def context_needed(workloads: list[Workload]) -> int:
    requests = [request for workload in workloads for request in workload.requests]
    return max((len(request.prompt) + request.max_tokens for request in requests), default=0)


def encode_prompt(plan: Plan, text: str) -> list[int]:
    tokenizer = plan.text.tokenizer
    if tokenizer is None:
        return _encode(plan, text)
    reader = PromptReader(tokenizer, sys.maxsize)
    if not tokenizer.chat_template:
        return reader.completion(text).tokens
    return reader.chat([{"role": "user", "content": text}], add_generation_prompt=True).tokens


def _encode(plan: Plan, text: str) -> list[int]:
    if plan.text.tokenizer is None:
        return [byte % plan.target.vocab_size for byte in text.encode()]
    return read_prediction(text, plan.text.tokenizer, sys.maxsize)[0]


def _check_context(plan: Plan, needed: int) -> None:
    if needed > plan.memory.max_model_len:
        raise SetupError(
            f"The benchmark needs {needed} tokens of context, and there are "
            f"{plan.memory.max_model_len}. Lower --max-tokens or --context-lengths, or raise "
            "--max-model-len."
        )


def _edits(plan: Plan, max_tokens: int) -> list[Request]:
    return [
        Request(encode_prompt(plan, edit.prompt), max_tokens, _encode(plan, edit.original))
        for edit in EDITS
    ]


def _cycled(requests: list[Request], count: int) -> list[Request]:
    return [requests[index % len(requests)] for index in range(count)]


def _mixed(requests: list[Request], max_prompt_tokens: int | None) -> list[Request]:
    """Outputs get a quarter to all of their limit. So do prompts if they have one, out of step."""

    def share(index: int, limit: int) -> int:
        return max(round(_SHARES[index % len(_SHARES)] * limit), 2)

    return [
        Request(
            prompt[-share(index + 2, max_prompt_tokens) :] if max_prompt_tokens else prompt,
            share(index, max_tokens),
        )
        for index, (prompt, max_tokens, *_) in enumerate(requests)
    ]


def long_prompt(plan: Plan, length: int) -> list[int]:
    """Python's reference manual, cut to fit, and then a question."""
    manual, size = " ".join("".join(topics.values()).split()), _CHARACTERS_PER_TOKEN * length
    tokens = encode_prompt(plan, (manual * (size // len(manual) + 1))[:size] + _QUESTION)
    ending = min(_QUESTION_TOKENS, length)
    return tokens[: length - ending] + tokens[-ending:]
