"""`LLM`: the way in from Python."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from jspec.api.absent import missing_attribute
from jspec.api.beams import BeamSearchOutput, BeamSearchParams
from jspec.api.config import EngineConfig
from jspec.api.inputs import Tokenization
from jspec.api.metrics import Metric
from jspec.api.outputs import ChoiceOutput, RequestOutput, Results
from jspec.api.sampling_params import RequestOutputKind, SamplingParams, one_each
from jspec.engine.adapters import AdapterCache
from jspec.engine.beams import search_beams
from jspec.engine.call import Job
from jspec.engine.choices import check_choices, choice_output, choice_sequences
from jspec.engine.engine import Engine
from jspec.engine.metrics import Metrics
from jspec.engine.ray import spread_on_ray
from jspec.engine.request import Request, make_sequences
from jspec.engine.start import start_engine
from jspec.engine.updates import Updates
from jspec.loader.tokenizer import Tokenizer
from jspec.notebook import cells
from jspec.notebook.stream import Stream
from jspec.plan.summary import PlanSummary, summarise
from jspec.text.prompts import Conversation, Prompt, PromptInput, PromptReader, as_list
from jspec.utils.errors import JspecError, RequestError

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A target model, and optionally a drafter that speeds it up without changing its output.

    The keywords are vLLM's; docs/options.md lists them. A set-up that cannot work raises
    `SetupError` before any weight is read.

        llm = LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", speculative_config={
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4})
    """

    def __init__(self, model: str | os.PathLike[str] | Any, **options: Any) -> None:
        """`model` is a name, a folder, or a model of transformers that is in memory."""
        config = EngineConfig.from_keywords({"model": model, **options})
        cells.unload_earlier_runs()
        if (engine := start_engine(spread_on_ray(config))) is None:
            raise SystemExit(0)  # This host has served the first, whose script the rest is.
        self._engine, self._plan = engine, engine.plan
        self._reader = PromptReader.of(self._plan)
        self._entropy = config.entropy()
        self._metrics = Metrics(engine, config.model)
        self._updates, self._adapters = Updates(engine), AdapterCache(self._plan)
        cells.remember(engine)

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    @property
    def plan(self) -> PlanSummary:
        """What runs, and the memory that it takes."""
        return summarise(self._plan)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Results:
        """Complete each prompt, with one `SamplingParams` for all or one for each.

        A prompt that cannot run gets a result with an `error`, and the others go on. If none can
        run, `RequestError` is raised. Here and below, `options` can have `tokenization_kwargs`,
        and a `lora_request` for all prompts or a list with one for each.
        """
        job = self._job(as_list(prompts), PromptReader.completion, sampling_params, options)
        return self._complete(job, use_tqdm).results()

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Results:
        """Answer each conversation, up to the end token unless `max_tokens` is given."""
        template = {
            "tools": tools,
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        read = functools.partial(PromptReader.chat, **template)
        job = self._job(as_list(messages), read, sampling_params, options)
        return self._complete(job, use_tqdm).results()

    def stream(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """Like `generate` for prompts and `chat` for conversations, yielding output as it comes.

        Each result holds what is new for one request, unless its `output_kind` says otherwise.
        Closing the iterator cancels the rest. In a notebook, it is displayed growing in place.
        """
        template = {"tools": tools, **(chat_template_kwargs or {})}
        read = functools.partial(PromptReader.either, **template)
        job = self._job(as_list(prompts), read, sampling_params, options)
        return Stream(self._stream(job, use_tqdm))

    def choose(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        choices: Iterable[str],
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[ChoiceOutput]:
        """How likely each choice is to continue each prompt, or to answer each conversation."""
        choices = check_choices(choices)
        reader = self._reader.for_request(SamplingParams(), Tokenization.of_call(options))
        read = functools.partial(reader.either, **(chat_template_kwargs or {}))
        plain = [functools.partial(read, prompt) for prompt in as_list(prompts)]
        inputs = ((r, choices) for r in self._adapters.attach(plain, options.get("lora_request")))
        job = Job(self._engine, inputs, self._entropy, choice_sequences, self._metrics)
        return [choice_output(r.sequences, choices) for r in self._complete(job, use_tqdm).requests]

    def beam_search(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        **options: Any,
    ) -> list[BeamSearchOutput]:
        """The most likely continuations that a search of `beam_width` beams finds."""

        def run(inputs: Iterable[Any]) -> list[Request]:
            job = Job(self._engine, inputs, np.random.default_rng(0), metrics=self._metrics)
            return job.complete(show_progress=False).requests

        reader = self._reader.for_request(SamplingParams(), Tokenization.of_call(options))
        plain = [functools.partial(reader.either, prompt) for prompt in as_list(prompts)]
        readers = self._adapters.attach(plain, options.get("lora_request"))
        return search_beams(
            readers, params, self._plan, run, at_once=concurrency_limit, show_progress=use_tqdm
        )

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

    def get_metrics(self) -> list[Metric]:
        """The server's figures, over every call so far."""
        return self._metrics.snapshot()

    def get_world_size(self, include_dp: bool = True) -> int:
        config = self._plan.config
        return config.num_devices // (1 if include_dp else config.data_parallel_size)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Also forget earlier responses. It always succeeds: what is running is prefilled again."""
        self._engine.forget()
        return True

    def update_weights(self, weights: Any, weight_version: str | None = None) -> None:
        """Replace some or all of the target's weights. A wrong name or shape changes nothing.

        `weights` is a folder, a model, an `nnx.State`, or arrays by their names in checkpoints.
        After `start_weight_update`, they wait for `finish_weight_update`.
        """
        self._updates.give(weights, weight_version)

    def start_weight_update(self) -> None:
        self._updates.start(for_drafter=False)

    def start_draft_weight_update(self) -> None:
        self._updates.start(for_drafter=True)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._updates.finish(weight_version)

    def init_weight_transfer_engine(self, request: Any = None) -> None:
        """Weights in this process need no connection, and jspec makes no other kind."""
        info = request.get("init_info") if isinstance(request, Mapping) else request
        if getattr(info, "init_info", info):
            raise JspecError('Only the "inproc" transfer is supported. Leave init_info empty.')

    def shutdown_weight_transfer_engine(self) -> None:
        """There is no connection to end."""

    def get_weight_version(self) -> str:
        """It is "default" at first. An update that names no version gets its own number."""
        return self._updates.version

    def update_weight_version(self, new_version: str) -> None:
        self._updates.version = new_version

    def save_drafter(self, folder: str | os.PathLike[str]) -> Path:
        """Write the drafter with what it has learnt, in a new folder or over an earlier save."""
        return self._engine.save_drafter(os.fspath(folder))

    def sleep(
        self,
        level: int = 1,
        mode: Literal["abort", "wait", "keep"] = "abort",
        reset_connector: bool = True,
    ) -> None:
        """Level 0 pauses. 1 also drops the cache and offloads the weights, and 2 drops both.

        `mode` says what becomes of open requests.
        """
        self._engine.sleep(level, mode)

    def release_kv_cache_memory(self, reset_connector: bool = True) -> None:
        """After `sleep(level=0)`."""
        self._engine.release_cache()

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """All, or some of "weights", "kv_cache" and "scheduling". Returns whether all is awake."""
        return self._engine.wake_up(tags)

    def close(self) -> None:
        """Cancel everything, and give the device's memory back."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # Or every misspelling would pass.

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    def _job(
        self,
        prompts: list[Any],
        read: Callable[..., Prompt],
        params: Params,
        options: Mapping[str, Any],
    ) -> Job:
        """`read` is a method of `PromptReader`."""
        params = self.get_default_sampling_params() if params is None else params
        tokenization, each = Tokenization.of_call(options), list(one_each(params, len(prompts)))
        readers = [
            functools.partial(read, self._reader.for_request(own, tokenization), prompt)
            for prompt, own in zip(prompts, each, strict=True)
        ]
        inputs = zip(self._adapters.attach(readers, options.get("lora_request")), each, strict=True)
        return Job(self._engine, inputs, self._entropy, metrics=self._metrics)

    def _complete(self, job: Job, use_tqdm: bool) -> Job:
        self._log(job.complete(show_progress=bool(use_tqdm)))
        return job

    def _stream(self, job: Job, use_tqdm: bool) -> Generator[RequestOutput, None, None]:
        with contextlib.closing(job.run(streamed=True, show_progress=use_tqdm)) as steps:
            for changed in steps:
                with self._engine.stepper.results_lock:
                    reports = [
                        r.report_as(own, RequestOutputKind.DELTA) for r, own in changed.items()
                    ]
                yield from filter(None, reports)
        self._log(job)

    def _log(self, job: Job) -> None:
        if not self._plan.config.disable_log_stats:
            print(job.summary(), file=sys.stderr)


def engine_of(llm: LLM) -> Engine:
    """For jspec's own commands."""
    return llm._engine


def metrics_of(llm: LLM) -> Metrics:
    return llm._metrics
