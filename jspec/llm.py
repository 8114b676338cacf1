"""`LLM`: the way in from Python."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jspec.config import EngineConfig
from jspec.console import progress
from jspec.engine.job import Job
from jspec.engine.on_ray import spread_on_ray
from jspec.engine.request import make_sequences
from jspec.engine.start import start_engine
from jspec.errors import JspecError, RequestError
from jspec.outputs import RequestOutput
from jspec.plan.text import Tokenizer
from jspec.prompts import Conversation, Prompt, PromptInput, PromptReader, is_conversation
from jspec.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A target model, and optionally a drafter that speeds it up without changing its output.

    The keywords are vLLM's; docs/options.md lists them. A set-up that cannot work raises
    `SetupError` before any weight is read.

        llm = LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", speculative_config={
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4})
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_keywords({"model": model, **options})
        if (engine := start_engine(spread_on_ray(config))) is None:
            raise SystemExit(0)  # This host has served the first, whose script the rest is.
        self._engine, self._plan = engine, engine.plan
        self._reader = PromptReader(self._plan.text.tokenizer, self._plan.memory.max_model_len)
        self._entropy = config.entropy()

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete each prompt, with one `SamplingParams` for all or one for each.

        A prompt that cannot run gets a result with an `error`, and the others go on. If none can
        run, `RequestError` is raised.
        """
        job = self._job(_as_list(prompts), self._reader.completion, sampling_params)
        return self._complete(job, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer each conversation, up to the end token unless `max_tokens` is given."""
        options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        read = functools.partial(self._reader.chat, **options)
        return self._complete(self._job(_as_list(messages), read, sampling_params), use_tqdm)

    def stream(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[RequestOutput]:
        """Like `generate` for prompts and `chat` for conversations, yielding output as it comes.

        Each result holds what is new for one request. Closing the iterator cancels the rest.
        """
        options = {"tools": tools, "add_generation_prompt": True, **(chat_template_kwargs or {})}

        def read(prompt: Any) -> Prompt:
            if is_conversation(prompt):
                return self._reader.chat(prompt, **options)
            return self._reader.completion(prompt)

        return self._stream(self._job(_as_list(prompts), read, sampling_params), use_tqdm)

    def warm_up(
        self,
        sampling_params: Params = None,
        *,
        batch_sizes: Iterable[int] | None = None,
        use_tqdm: bool = True,
    ) -> None:
        """Compile now all that such requests can need, so that none of them waits for it later.

        By default that is for greedy and sampled requests, in batches of any size.
        """
        if sampling_params is None:
            sampling_params = [SamplingParams(temperature=0), self.get_default_sampling_params()]
            sampling_params.append(SamplingParams())
        each = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params]
        if not all(isinstance(params, SamplingParams) for params in each):
            raise RequestError("sampling_params must be one SamplingParams, or a list of them.")
        possible = range(1, self._plan.memory.layout.num_slots + 1)
        sizes = list(possible if batch_sizes is None else batch_sizes)
        if not all(size in possible for size in sizes):
            raise RequestError(f"batch_sizes must be from 1 to max_num_seqs, {possible[-1]}.")
        entropy, prompt = np.random.default_rng(0), Prompt(None, [0])
        kinds = [make_sequences(prompt, params, self._plan, entropy)[0] for params in each]
        self._engine.warm_up(kinds, map(int, sizes), show_progress=use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        if self._plan.text.tokenizer is None:
            raise JspecError("No tokenizer is loaded. Name one, and drop skip_tokenizer_init.")
        return self._plan.text.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What is used when none are given: the defaults, updated from generation_config.json."""
        return SamplingParams(**self._plan.text.sampling_defaults)

    def close(self) -> None:
        """Cancel everything, and give the device's memory back."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, inputs: list[Any], read: Callable[[Any], Prompt], params: Params) -> Job:
        params = self.get_default_sampling_params() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs) or not all(isinstance(p, SamplingParams) for p in each):
            raise RequestError(
                f"sampling_params must be one SamplingParams, or a list of {len(inputs)}: "
                "one for each prompt."
            )
        readers = (functools.partial(read, prompt) for prompt in inputs)
        return Job(self._engine, zip(readers, each, strict=True), self._entropy)

    def _complete(self, job: Job, use_tqdm: bool) -> list[RequestOutput]:
        with (
            progress("Generating", show=use_tqdm, total=job.size, miniters=0) as bar,
            contextlib.closing(job.run(streamed=False, show_progress=use_tqdm)) as steps,
        ):
            for changed in steps:
                bar.set_postfix_str(f"{job.generated} tokens", refresh=False)
                bar.update(sum(s.finished for sequences in changed.values() for s in sequences))
        self._log(job)
        return list(filter(None, (request.report(request.sequences) for request in job.requests)))

    def _stream(self, job: Job, use_tqdm: bool) -> Iterator[RequestOutput]:
        with contextlib.closing(job.run(streamed=True, show_progress=use_tqdm)) as steps:
            for changed in steps:
                with self._engine.results_lock:
                    reports = [request.report(sequences) for request, sequences in changed.items()]
                yield from filter(None, reports)
        self._log(job)

    def _log(self, job: Job) -> None:
        if not self._plan.config.disable_log_stats:
            print(job.summary(), file=sys.stderr)


def _as_list(inputs: Any) -> list[Any]:
    single = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
    if single or is_conversation(inputs):
        return [inputs]
    inputs = list(inputs)
    return [inputs] if inputs and all(isinstance(token, int) for token in inputs) else inputs
