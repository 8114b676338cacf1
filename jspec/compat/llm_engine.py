"""`LLMEngine`, for a script that adds requests and steps the engine itself."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from jspec.api.absent import missing_attribute
from jspec.api.inputs import PromptType, Tokenization
from jspec.api.outputs import RequestOutput
from jspec.api.sampling_params import RequestOutputKind, SamplingParams, one_each
from jspec.engine.adapters import AdapterCache
from jspec.engine.request import Request, make_sequences
from jspec.engine.request_queue import RequestQueue
from jspec.llm import LLM, engine_of, metrics_of
from jspec.text.prompts import PromptReader
from jspec.utils.errors import RequestError


class LLMEngine:
    """A step is a burst, so it can give a request many tokens."""

    def __init__(self, llm: LLM) -> None:
        self._engine = engine = engine_of(llm)
        self._queue, self._open = RequestQueue(engine, metrics_of(llm)), dict[str, Request]()
        self._reader, self._entropy = PromptReader.of(engine.plan), engine.plan.config.entropy()
        self._adapters = AdapterCache(engine.plan)
        self.get_tokenizer, self.get_metrics = llm.get_tokenizer, llm.get_metrics
        self.reset_prefix_cache, self.close = llm.reset_prefix_cache, llm.close
        self.sleep, self.wake_up, self.update_weights = llm.sleep, llm.wake_up, llm.update_weights

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(LLM.from_engine_args(engine_args))

    def add_request(
        self, request_id: str, prompt: PromptType, params: SamplingParams, **options: Any
    ) -> str:
        """Raises `RequestError` if it cannot run."""
        if request_id in self._open:
            raise RequestError(f"The request {request_id!r:.80} is still open. Use another id.")
        [params] = one_each(params, 1)
        reader = self._reader.for_request(params, Tokenization.of_call(options))
        [adapted] = self._adapters.attach(
            [lambda: reader.completion(prompt)], options.get("lora_request")
        )
        read = adapted()
        sequences = make_sequences(read, params, self._engine.plan, self._entropy)
        self._queue.add([request := Request(request_id, read, sequences)], streamed=True)
        self._open[request_id] = request
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more results."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._open.pop(request_id, None):
                self._engine.cancel(request.sequences)

    def step(self) -> list[RequestOutput]:
        """Each result holds all of its output so far, unless its `output_kind` says otherwise."""
        results = []
        for request, sequences in self._queue.step().items() if self._queue else ():
            is_open = self._open.get(request.request_id) is request
            if is_open and (result := request.report_as(sequences, RequestOutputKind.CUMULATIVE)):
                results.append(result)
                if result.finished:
                    del self._open[request.request_id]
        return results

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)
