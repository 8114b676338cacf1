"""Times each drafter on the user's prompts, beside one copy of the target."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jspec.api.config import EngineConfig
from jspec.api.outputs import Results
from jspec.api.sampling_params import SamplingParams, one_each
from jspec.comparison.candidates import Named, check_candidates, plan_trial
from jspec.comparison.table import Comparison, Trial, shape_of
from jspec.engine.call import Job
from jspec.engine.engine import Engine
from jspec.engine.request import make_requests
from jspec.notebook import cells
from jspec.plan import Plan, make_plan
from jspec.text.prompts import Conversation, Prompt, PromptInput, PromptReader, as_list
from jspec.utils.console import progress
from jspec.utils.errors import RequestError, SetupError

Requests = list[tuple[Callable[[], Prompt], SamplingParams]]


def compare(
    model: str | os.PathLike[str],
    drafters: Named | Sequence[Named],
    prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    num_speculative_tokens: int | Sequence[int] = (1, 2, 4, 8),
    num_tree_nodes: int | Sequence[int] = 15,
    repeats: int = 2,
    use_tqdm: bool = True,
    **options: Any,
) -> Comparison:
    """Time plain decoding, and each drafter with each number of drafts, on these prompts.

    A drafter is a `speculative_config`, or a name, "ngram", "suffix", "mtp" or a `Drafter`.
    One that can branch is also timed with trees of each `num_tree_nodes`, at its greatest depth.
    `options` are those of `LLM`. By default requests run one at a time, greedily, for up to 128
    tokens. After a run that compiles, the fastest of `repeats` counts, prefill included.

        best = compare(TARGET, [DRAFTER, "ngram"], prompts).best
        llm = LLM(TARGET, speculative_config=best.speculative_config)
    """
    if type(repeats) is not int or repeats < 1:
        raise SetupError(f"repeats is {repeats!r}, but must be a whole number from 1.")
    keywords = {"model": model, "max_num_seqs": 1, **options}
    cells.unload_earlier_runs()
    plan = _plan_plain(EngineConfig.from_keywords(keywords))
    candidates = check_candidates(
        keywords, plan.hardware, drafters, num_speculative_tokens, num_tree_nodes
    )
    context = min(plan.memory.max_model_len, *(c.max_model_len for c in candidates))
    keywords["max_model_len"] = context  # Or they could end at different lengths.
    if context < plan.memory.max_model_len:
        plan = make_plan(EngineConfig.from_keywords(keywords), plan.hardware)
    requests = _read(plan, as_list(prompts), sampling_params)

    count, failures = 1 + sum(len(candidate.configs) for candidate in candidates), []
    with progress("Comparing", show=use_tqdm, total=count) as bar, closing(Engine(plan)) as plain:
        base = _fastest(plain, requests, repeats)
        trials = [Trial.of(None, None, base, base)]
        for name, config in ((c.name, config) for c in candidates for config in c.configs):
            label = f"{name}, K = {shape_of(config)}"
            bar.set_postfix_str(label, refresh=False)
            bar.update()
            try:
                own = plan_trial(keywords, plan.hardware, config)
                with closing(Engine(own, lent=plain.runner.weights.modules.target)) as engine:
                    trials.append(Trial.of(name, config, _fastest(engine, requests, repeats), base))
            except Exception as error:  # The others have taken minutes.
                failures.append(f"{label} failed. {type(error).__name__}: {error}")
    if len(trials) == 1:
        raise SetupError("\n".join(["No drafter could be timed. Mend or replace them.", *failures]))
    return Comparison(tuple(trials), tuple(failures))


def _plan_plain(config: EngineConfig) -> Plan:
    if config.asks_for_hosts:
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
    reader = PromptReader.of(plan)
    params = SamplingParams(temperature=0, max_tokens=128) if params is None else params
    entropy, requests = plan.config.entropy(), Requests()
    for index, (given, own) in enumerate(zip(prompts, one_each(params, len(prompts)), strict=True)):
        if own.prediction:
            raise RequestError("A prediction would draft in every trial. Leave it out.")
        own = replace(own, seed=int(entropy.integers(2**63)) if own.seed is None else own.seed)
        try:
            make_requests([reader.either(given)], own, plan, entropy)
        except RequestError as error:
            raise RequestError(f"Prompt {index}: {error}") from error
        requests.append((functools.partial(reader.either, given), own))
    return requests


def _fastest(engine: Engine, requests: Requests, repeats: int) -> tuple[float, Results]:
    """In tokens/s. No run sees what another left in the caches, and the last leaves none."""
    engine.dispatcher.waits, runs = True, []
    for _ in range(1 + repeats):  # The first compiles.
        engine.runner.allocate()
        engine.runner.wait()
        job = Job(engine, requests, engine.plan.config.entropy())
        with closing(job.run(streamed=False, show_progress=False)) as steps:
            for _ in steps:
                pass
        runs.append((job.generated / job.seconds, results := job.results()))
        if failed := next((result for result in results if result.error), None):
            raise RequestError(f"Prompt {failed.request_id}: {failed.error}")
        engine.forget()
    return max(runs[1:], key=lambda run: run[0])
