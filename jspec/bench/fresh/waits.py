"""How long new kinds of request wait, and how long they hold up a stream that is running."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SamplingParams
from jspec.bench.fresh.setup import Setup, new_worker
from jspec.bench.prompts import PROMPTS
from jspec.bench.workloads import encode_prompt
from jspec.engine.engine import Engine
from jspec.engine.request import Request, make_requests
from jspec.engine.request_queue import RequestQueue
from jspec.loader.hf import keep_torch_out
from jspec.plan import Plan, make_plan
from jspec.text.grammar import index_vocabulary
from jspec.text.prompts import Prompt
from jspec.utils.console import align
from jspec.utils.errors import JspecError

HELP = "time the first use of each option and size, and how long they hold up a running stream"
_OPTIONS: dict[str, dict[str, Any]] = {
    "a temperature": {"temperature": 0.8},
    "top-k, top-p and a seed": {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1},
    "a penalty": {"repetition_penalty": 1.1, "presence_penalty": 0.5},
    "a bias": {"logit_bias": {1: 1.0}},
    "logprobs": {"logprobs": 5},
    "prompt logprobs": {"prompt_logprobs": 1},
}
_PROMPT_LENGTHS, _BATCH_SIZES = (60, 250), (5, 16)
_FIRST_ANSWER_TOKENS, _ANSWER_TOKENS = 16, 4


class Arrival(NamedTuple):
    """Requests that come together. Their prompts are short, so that prefill hides nothing."""

    options: dict[str, Any]
    requests: int = 1
    prompt_length: int = 8


def measure(setup: Setup) -> dict[str, Any]:
    with new_worker() as worker:
        return worker.evaluate(_measure, setup.keywords)


def lines(figures: dict[str, Any]) -> list[str]:
    rows = [["Beside a stream", "first token", "the second time", "stream's longest pause"]]
    for name, arrival in figures["arrivals"].items():
        rows.append([name, *(f"{seconds:.2f} s" for seconds in arrival.values())])
    return [
        *align(rows),
        f"  the longest wait is {figures['longest_wait']:.2f} s, "
        f"and the longest pause {figures['longest_pause']:.2f} s",
    ]


def _measure(keywords: dict[str, Any]) -> dict[str, Any]:
    keep_torch_out()
    engine = Engine(make_plan(EngineConfig.from_keywords(keywords)))
    traffic, arrivals = _Traffic(engine), dict(_arrivals(engine.plan))
    first, again = ({name: traffic.serve(a) for name, a in arrivals.items()} for _ in range(2))
    engine.close()
    timed = {
        name: {"wait": wait, "second_wait": again[name][0], "pause": max(pause, again[name][1])}
        for name, (wait, pause) in first.items()
    }
    longest = {f"longest_{key}": max(t[key] for t in timed.values()) for key in ("wait", "pause")}
    return {"arrivals": timed, **longest}


def _arrivals(plan: Plan) -> Iterator[tuple[str, Arrival]]:
    """Those that this set-up can take, and that need not queue."""
    yield from ((name, Arrival(options)) for name, options in _OPTIONS.items())
    if plan.text.tokenizer is not None:
        yield "a pattern", Arrival({"structured_outputs": {"regex": "[a-z ]+"}})
    if plan.memory.predicted_drafts:
        yield "a prediction", Arrival({"prediction": [1, 2, 3]})
    for length in _PROMPT_LENGTHS:
        if length + _ANSWER_TOKENS <= plan.memory.max_model_len:
            yield f"a prompt of {length} tokens", Arrival({}, prompt_length=length)
    for size in _BATCH_SIZES:
        if size < plan.memory.layout.num_slots:
            yield f"a batch of {size}", Arrival({}, requests=size)


class _Traffic:
    """Starts as the server does, gives a first answer, and then keeps a greedy stream running."""

    def __init__(self, engine: Engine) -> None:
        self._plan, self._queue = engine.plan, RequestQueue(engine)
        self._random = np.random.default_rng(0)
        index_vocabulary(engine.plan)
        self._begin_stream(_FIRST_ANSWER_TOKENS)
        while self._queue:
            self._queue.step()
        self._heard, self._pause = time.perf_counter(), 0.0

    def serve(self, arrival: Arrival) -> tuple[float, float]:
        """The seconds until each request has a token, and the stream's longest pause meanwhile."""
        self._step()
        shape = arrival.requests, arrival.prompt_length
        tokens = self._random.integers(self._plan.target.vocab_size, size=shape).tolist()
        prompts = [Prompt(None, prompt) for prompt in tokens]
        params = SamplingParams(
            **{"temperature": 0, "max_tokens": _ANSWER_TOKENS} | arrival.options
        )
        began, self._pause = time.perf_counter(), 0.0
        with ThreadPoolExecutor(1) as reader:  # As in the server, where a grammar compiles.
            read = reader.submit(make_requests, prompts, params, self._plan, self._random)
            while not read.done():
                self._step()
        self._queue.add(requests := read.result(), streamed=True)
        sequences = [request.sequences[0] for request in requests]
        while not all(sequence.generated or sequence.finished for sequence in sequences):
            self._step()
        wait = time.perf_counter() - began
        while not all(sequence.finished for sequence in sequences):
            self._step()
        while not self._step():  # A pause ends with the stream's next token.
            pass
        return wait, self._pause

    def _begin_stream(self, max_tokens: int | None = None) -> None:
        prompt = encode_prompt(self._plan, PROMPTS[0][1])[: self._plan.memory.max_model_len // 2]
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        self._stream: Request
        [self._stream] = make_requests([Prompt(None, prompt)], params, self._plan, self._random)
        self._queue.add([self._stream], streamed=True)

    def _step(self) -> bool:
        """Whether the stream got tokens."""
        if self._stream.finished:
            self._begin_stream()
        changes = self._queue.step()
        if errors := [s.error for sequences in changes.values() for s in sequences if s.error]:
            raise JspecError(errors[0])
        if is_heard := self._stream in changes:
            before, self._heard = self._heard, time.perf_counter()
            self._pause = max(self._pause, self._heard - before)
        return is_heard
