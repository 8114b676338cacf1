"""Settles the choices of kernels that an engine's programs are traced with, while weights load."""

import contextlib
import hashlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from typing import Any

import jax

from jspec.engine.dispatch import Dispatcher
from jspec.executor.cluster import Cluster
from jspec.executor.compiler import Compiler
from jspec.executor.disk_cache import cache_folder
from jspec.pallas_kernels.backend import GRAPHS, is_interpreted, uses_tpu
from jspec.pallas_kernels.tuning import Choices, Problem
from jspec.pallas_kernels.tuning.search import PROVEN_KINDS, QuickSearch
from jspec.pallas_kernels.tuning.store import Findings, Store
from jspec.plan import Plan
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import notice
from jspec.utils.errors import SetupError

_VARIABLE, _SECONDS = "JSPEC_TUNING_SECONDS", 20
_SEARCH_SHARE = 0.9  # The rest is for the run that is under way, and for writing the store.
_BATCH_SIZES = 1, 64, 16, 4, 256  # Those that most users wait for come first.


def is_tunable(plan: Plan) -> bool:
    return plan.hardware.platform != "cpu" and not is_interpreted(plan.place.kernels)


def with_choices(plan: Plan, choices: Choices | None) -> Plan:
    """An engine takes these as they are."""
    settled: Future[Choices | None] = Future()
    settled.set_result(choices)
    return replace(plan, choices=settled)


def setup_name(plan: Plan) -> str:
    """The same for plans that meet the same problems, however much memory is free."""
    place, memory = plan.place, plan.memory
    weights = jax.tree.leaves((plan.target, plan.drafting.drafter))
    facts = (
        (type(plan.drafting.drafter).__name__, plan.settings.num_drafts),
        (place.kernels, place.dtype, place.cache_dtype, dict(place.split.mesh.shape)),
        (memory.layout.page_size, memory.layout.num_slots, memory.max_prefill_tokens),
        [(weight.shape, weight.dtype) for weight in weights],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def burst_name(setup: str) -> str:
    """In the store, where its candidates are the names in `GRAPHS`."""
    return f"Burst setup={setup}"


class Survey:
    """Finds a plan's problems by tracing its programs, which needs no weights."""

    def __init__(self, plan: Plan) -> None:
        self._choices = Choices()
        self._compiler = Compiler(with_choices(plan, self._choices))
        greedy, sampled = (Sequence(tokens=[0], prompt_length=1, max_length=2) for _ in range(2))
        greedy.params.temperature = 0
        dispatcher, most = Dispatcher(plan, self._compiler), plan.memory.layout.num_slots
        by_size = [
            list(dispatcher.all_programs([kind], [min(size, most)]))
            for kind, size in [*itertools.product([greedy], _BATCH_SIZES), (sampled, 1)]
        ]
        self.programs = list(dict.fromkeys(itertools.chain(dispatcher.first_programs(), *by_size)))

    def problems(self) -> Iterator[list[Problem[Any]]]:
        """For each program in turn, those that are new and offer a choice."""
        for program in self.programs:
            known = len(self._choices.asked)
            self._compiler.lower(program)
            yield [p for p in list(self._choices.asked)[known:] if len(p.candidates()) > 1]


class Tuner:
    """It starts at once. Whatever goes wrong in it, the engine runs, on the defaults.

    A set-up gets one turn, even if that is too short for all its problems: new choices at every
    start would have every program compiled again.
    """

    clock: Callable[[], float] = staticmethod(time.perf_counter)

    def __init__(self, plan: Plan, cluster: Cluster | None) -> None:
        self.plan, self._cluster = plan, cluster
        """The engine's own, whose programs wait for the choices."""
        self._choices: Future[Choices | None] = Future()
        self._thread: threading.Thread | None = None
        if plan.choices is not None or not is_tunable(plan):
            self._choices.set_result(None)
            return
        self.plan, self._setup = replace(plan, choices=self._choices), setup_name(plan)
        self._deadline = self.clock() + _SEARCH_SHARE * _seconds_allowed()
        self._findings = Findings()
        if cluster is None or cluster.leads:
            self._thread = threading.Thread(
                target=self._run, args=(Survey(plan),), name="jspec-tune", daemon=True
            )
            self._thread.start()

    def finish(self) -> None:
        """Wait until it has given back the cache's memory. Every host takes the first's choices."""
        if self._thread is not None:
            self._thread.join()
        if self._cluster is not None and not self._choices.done():
            self._settle(Findings.from_json(self._cluster.from_first(self._findings.to_json())))

    def cancel(self) -> None:
        self._settle(Findings())

    def _run(self, survey: Survey) -> None:
        store, new = Store(cache_folder(), self.plan.hardware.device.device_kind), Findings()
        try:
            self._findings = read_store(store)
            self._search(survey, new)
        except Exception as error:
            notice(f"Tuning stopped early ({error}), so some kernels keep their default sizes.")
        finally:
            self._findings |= new
            if self._cluster is None:
                self._settle(self._findings)
        if new.results or new.setups:
            try:
                store.add(new)
            except Exception as error:
                notice(f"{unwritable(store, error)} Until then, every start tunes again.")

    def _search(self, survey: Survey, new: Findings) -> None:
        plan, known = self.plan, self._findings
        kinds, parts = PROVEN_KINDS | known.kinds, plan.memory.parts
        unproven = uses_tpu(plan.place.kernels) and "tpu" not in kinds
        room = plan.memory.total - plan.memory.loaded - parts["drafter weights"]
        search = QuickSearch(plan.hardware.device, room, kinds, self._deadline, self.clock)
        if self._setup in known.setups or unproven or not search.seconds_left:
            return
        began = self.clock()
        for problems in survey.problems() if plan.place.kernels != "reference" else ():
            tracing = self.clock() - began
            for problem in problems:
                if self._choices.done():  # Cancelled.
                    return
                if problem.name not in known.results and (result := search.run(problem)):
                    new.results[problem.name] = result
                    if result.winner is None:
                        reasons = "; ".join(result.dropped.values())
                        notice(f"Every way to run {problem.name} failed its check: {reasons}")
            if search.seconds_left <= 2 * tracing:  # Tracing cannot be cut short.
                break
            began = self.clock()
        new.setups.append(self._setup)

    def _settle(self, findings: Findings) -> None:
        with contextlib.suppress(InvalidStateError):  # It was settled already.
            if not (winners := findings.winners):
                self._choices.set_result(None)
            else:
                graphs = GRAPHS.get(winners.get(burst_name(self._setup), ""), {})
                self._choices.set_result(Choices(winners, graphs))


def read_store(store: Store) -> Findings:
    try:
        return store.read()
    except Exception as error:  # Each object store has its own.
        notice(f"The tuned kernel sizes in {store.url} cannot be read, and are ignored ({error}).")
        return Findings()


def unwritable(store: Store, error: Exception) -> str:
    return (
        f"The tuned kernel sizes cannot be kept in {store.url} ({error}). Set "
        "JAX_COMPILATION_CACHE_DIR to a place that can be written."
    )


def _seconds_allowed() -> float:
    text = os.environ.get(_VARIABLE) or str(_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise SetupError(f"{_VARIABLE} is {text!r}. Set it to a number of seconds, or 0 not to tune.")
