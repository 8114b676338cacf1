"""Times each drafter on the user's prompts, beside one copy of the target."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jspec.comparison.candidates import Named, plan_candidates
from jspec.comparison.table import Comparison, Trial
from jspec.config import EngineConfig
from jspec.console import progress
from jspec.engine.engine import Engine
from jspec.engine.job import Job
from jspec.engine.request import make_requests
from jspec.errors import RequestError, SetupError
from jspec.notebook import cells
from jspec.outputs import Results
from jspec.plan import Plan, make_plan
from jspec.prompts import Conversation, Prompt, PromptInput, PromptReader, as_list
from jspec.sampling_params import SamplingParams, one_each

Requests = list[tuple[Callable[[], Prompt], SamplingParams]]


def compare(
    model: str | os.PathLike[str],
    drafters: Named | Sequence[Named],
    prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    num_speculative_tokens: int | Sequence[int] = (1, 2, 4, 8),
    repeats: int = 2,
    use_tqdm: bool = True,
    **options: Any,
) -> Comparison:
    """Time plain decoding, and each drafter with each number of drafts, on these prompts.

    A drafter is a `speculative_config`, or a name, "ngram", "suffix", "mtp" or a `Drafter`.
    `options` are those of `LLM`. By default requests run one at a time, greedily, for up to 128
    tokens. The fastest of `repeats` runs counts, with its prefill and without compilation.

        best = compare(TARGET, [DRAFTER, "ngram"], prompts).best
        llm = LLM(TARGET, speculative_config=best.speculative_config)
    """
    if type(repeats) is not int or repeats < 1:
        raise SetupError(f"repeats is {repeats!r}, but must be a whole number from 1.")
    keywords = {"model": model, "max_num_seqs": 1, **options}
    cells.unload_earlier_runs()
    plan = _plan_plain(EngineConfig.from_keywords(keywords))
    candidates = plan_candidates(plan, keywords, drafters, num_speculative_tokens)
    shortest = min(plan, *(c.plan for c in candidates), key=lambda p: p.memory.max_model_len)
    requests = _read(shortest, as_list(prompts), sampling_params)

    runs = repeats * (1 + sum(len(candidate.lengths) for candidate in candidates))
    with progress("Comparing", show=use_tqdm, total=runs) as bar, closing(Engine(plan)) as plain:
        fastest = functools.partial(_fastest, requests, repeats, bar.update)
        base, expected = fastest(plain)
        trials = [Trial.of(None, None, (base, expected), (base, expected))]
        for name, keys, own, lengths in candidates:
            with closing(Engine(own)) as engine:
                for drafts in lengths:
                    bar.set_postfix_str(f"{name}, K = {drafts}")
                    engine.shapes.fixed_drafts = drafts
                    config = keys | {"num_speculative_tokens": drafts}
                    trials.append(Trial.of(name, config, fastest(engine), (base, expected)))
    return Comparison(tuple(trials))


def _plan_plain(config: EngineConfig) -> Plan:
    if config.nnodes > 1 or config.distributed_executor_backend in ("ray", "external_launcher"):
        raise SetupError(
            "compare uses the devices of one host. Drop nnodes and distributed_executor_backend."
        )
    if config.speculative_config or (plan := make_plan(config)).settings.num_drafts:
        raise SetupError("compare takes a target alone. Move its drafter to `drafters`.")
    return plan


def _read(plan: Plan, prompts: list[Any], params: Any) -> Requests:
    """Every request gets a seed, so that all drafters are timed on the same text."""
    if not prompts:
        raise RequestError("There is no prompt. Give some like those that you will serve.")
    reader = PromptReader(plan.text.tokenizer, plan.memory.max_model_len)
    params = SamplingParams(temperature=0, max_tokens=128) if params is None else params
    entropy, requests = plan.config.entropy(), []
    for index, (given, own) in enumerate(zip(prompts, one_each(params, len(prompts)), strict=True)):
        own = replace(own, seed=int(entropy.integers(2**63)) if own.seed is None else own.seed)
        try:
            make_requests([reader.either(given)], own, plan, entropy)
        except RequestError as error:
            raise RequestError(f"Prompt {index}: {error}") from error
        requests.append((functools.partial(reader.either, given), own))
    return requests


def _fastest(
    requests: Requests, repeats: int, tick: Callable[[], object], engine: Engine
) -> tuple[float, Results]:
    """In tokens/s. No run sees what another left in the caches, and the last leaves none."""
    runs = []
    for _ in range(repeats):
        engine.runner.allocate()
        job = Job(engine, requests, engine.plan.config.entropy())
        with closing(job.run(streamed=False, show_progress=False)) as steps:
            for _ in steps:
                pass
        runs.append((job.generated / job.seconds, results := job.results()))
        if failed := next((result for result in results if result.error), None):
            raise RequestError(f"Prompt {failed.request_id}: {failed.error}")
        engine.forget()
        tick()
    return max(runs, key=lambda run: run[0])
