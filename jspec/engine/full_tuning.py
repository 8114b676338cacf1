"""Tries every candidate of a set-up, and its burst with and without graphs.

All that touches the device happens in a child process, so a kernel that has never run may crash or
hang. This process must not start JAX, or it would hold the device.
"""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jspec.api.config import EngineConfig
from jspec.engine import tuning
from jspec.engine.engine import Engine
from jspec.executor.disk_cache import use_disk_cache
from jspec.pallas_kernels.backend import GRAPHS
from jspec.pallas_kernels.tuning import Choices, Problem, name_of
from jspec.pallas_kernels.tuning.search import Result
from jspec.pallas_kernels.tuning.trial import Trial
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.scheduler.sequence import Sequence
from jspec.utils.child import Child

_CANDIDATE_SECONDS, _BURST_SECONDS = 180, 3600  # Past these, it hangs. A burst loads the weights.
_TOKENS, _RUNS = 128, 3


class Setup(NamedTuple):
    name: str
    device_kind: str
    problems: list[Problem[Any]]
    has_graphs: bool


def survey(config: EngineConfig) -> Setup | None:
    """For the child. None if there is nothing to tune."""
    if not tuning.is_tunable(plan := make_plan(config)):
        return None
    found = tuning.Survey(plan).problems() if plan.place.kernels != "reference" else ()
    problems, hardware = [problem for some in found for problem in some], plan.hardware
    kind = hardware.device.device_kind
    return Setup(tuning.setup_name(plan), kind, problems, hardware.platform == "gpu")


def search(
    child: Child, config: EngineConfig, setup: Setup, winners: dict[str, str]
) -> Iterator[tuple[str, Result]]:
    """Each problem's name and result. The burst comes last, and runs with the winners."""
    for problem in setup.problems:
        result, task = Result(), (_time_candidate, config.gpu_memory_utilization, problem)
        for candidate in problem.candidates():
            try:
                result.keep(
                    problem, candidate, child.call(*task, candidate, seconds=_CANDIDATE_SECONDS)
                )
            except Exception as error:
                result.drop(name_of(candidate), error)
                child.end()  # After a kernel's fault, a device is of no more use to its process.
        winners = winners | ({problem.name: result.winner} if result.winner else {})
        yield problem.name, result
    if setup.has_graphs:
        result = Result()
        for name, options in GRAPHS.items():
            child.end()  # An engine wants all the memory.
            try:
                choices = Choices(winners, options)
                result.seconds[name] = child.call(
                    _time_burst, config, choices, seconds=_BURST_SECONDS
                )
            except Exception as error:
                result.drop(name, error)
        yield tuning.burst_name(setup.name), result


def _time_candidate(utilization: float, problem: Problem[Any], candidate: Any) -> float:
    trial = _trial(utilization, problem)
    return trial.time(trial.compile(candidate))


@functools.lru_cache(1)
def _trial(utilization: float, problem: Problem[Any]) -> Trial:
    _trial.cache_clear()  # The last problem's arrays go first.
    use_disk_cache()
    hardware = Hardware.find(utilization)
    trial = Trial(problem, hardware.device, hardware.budget)
    trial.make_inputs(*trial.compile_inputs())
    return trial


def _time_burst(config: EngineConfig, choices: Choices) -> float:
    """Seconds for each round of one greedy request, with all its drafts."""
    if (speculative := config.speculative_config) is not None:
        config = replace(config, speculative_config=replace(speculative, adaptive=False))
    engine = Engine(tuning.with_choices(make_plan(config), choices))
    engine.dispatcher.waits = True

    def run() -> float:
        length = min(_TOKENS, engine.plan.memory.max_model_len)
        sequence = Sequence(tokens=[0], prompt_length=1, max_length=length)
        sequence.params.temperature = 0
        engine.add([sequence])
        began = time.perf_counter()
        while not sequence.finished:
            engine.step()
        rounds = max(sequence.generated - sequence.speculation.accepted, 1)
        return (time.perf_counter() - began) / rounds

    try:
        return min(run() for _ in range(1 + _RUNS))  # The first compiles.
    finally:
        engine.close()
