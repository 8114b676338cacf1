"""The CPU is tuned as an accelerator would be, with interpreted kernels."""

import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import fsspec
import pytest

from jspec import SamplingParams, SetupError
from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.cli import tune
from jspec.engine import full_tuning, tuning
from jspec.pallas_kernels.backend import GRAPHS
from jspec.pallas_kernels.matmul import gpu
from jspec.pallas_kernels.matmul.problems import Format, Matmul
from jspec.pallas_kernels.tuning import name_of
from jspec.pallas_kernels.tuning.search import QuickSearch, Result
from jspec.pallas_kernels.tuning.store import Findings, Store
from jspec.pallas_kernels.tuning.trial import Trial
from jspec.plan import make_plan
from jspec.utils.child import Child
from jspec.utils.errors import JspecError
from tests import tiny

PROBLEMS = [Matmul("interpret", "float32", Format("float32"), n, 16, 16) for n in (16, 32, 48)]
FOUND = Result({"XLA": 2.0, "other": 1.0})


@pytest.fixture
def store(tmp_path, monkeypatch):
    """In an object store."""
    monkeypatch.setattr(tuning, "is_tunable", lambda plan: True)
    for module in tuning, tune:
        monkeypatch.setattr(module, "cache_folder", lambda: f"memory://{tmp_path}")
    return Store(f"memory://{tmp_path}", "cpu")


@pytest.fixture(scope="module")
def plan(target):
    return make_plan(EngineConfig.from_keywords({"model": target, "kernels": "interpret"}))


@pytest.fixture
def searched(store, monkeypatch):
    """Each program has one problem, whose search takes ten seconds by the tuner's clock."""
    searched = []
    monkeypatch.setattr(tuning.Tuner, "clock", staticmethod(lambda: 10.0 * len(searched)))
    monkeypatch.setattr(tuning.Survey, "problems", lambda _: ([p] for p in PROBLEMS))
    monkeypatch.setattr(QuickSearch, "run", lambda _, problem: searched.append(problem) or FOUND)
    return searched


def choices_of(plan, cluster=None):
    tuner = tuning.Tuner(plan, cluster)
    tuner.finish()
    return tuner.plan.choices and tuner.plan.choices.result(0)


def test_a_cpu_is_not_tuned(plan, monkeypatch):
    monkeypatch.delattr(tuning, "Survey")
    monkeypatch.delattr(tuning, "Store")
    assert tuning.Tuner(plan, None).plan is plan


def test_a_setup_has_one_turn_of_twenty_seconds(plan, store, searched):
    for _ in range(2):
        assert choices_of(plan).winners == {p.name: "other" for p in PROBLEMS[:2]}
        assert searched == PROBLEMS[:2]
    another = replace(plan, settings=replace(plan.settings, num_drafts=1))
    assert len(choices_of(another).winners) == 3
    assert searched == PROBLEMS


def test_the_time_can_be_set(plan, store, searched, monkeypatch):
    store.add(Findings({"earlier": FOUND}))
    monkeypatch.setenv("JSPEC_TUNING_SECONDS", "0")
    assert choices_of(plan).winners == {"earlier": "other"} and not searched
    monkeypatch.setenv("JSPEC_TUNING_SECONDS", "soon")
    with pytest.raises(SetupError, match="JSPEC_TUNING_SECONDS is 'soon'"):
        choices_of(plan)
    monkeypatch.setenv("JSPEC_TUNING_SECONDS", "60")
    assert len(choices_of(plan).winners) == 4


def test_a_tpu_waits_until_the_command_has_run_its_kernels(plan, store, searched):
    plan = replace(plan, place=replace(plan.place, kernels="tpu"))
    assert choices_of(plan) is None and not searched
    store.add(Findings({"earlier": Result({"a": 1.0}, kinds=["tpu"])}))
    assert len(choices_of(plan).winners) == 3


def test_a_damaged_store_is_replaced(plan, store, searched, caplog):
    with fsspec.open(store.url, "wb") as file:
        file.write(b'{"version": 1, "res')
    assert choices_of(plan).winners == store.read().winners != {}
    assert "cannot be read" in caplog.text


def test_a_read_only_store_is_still_read(plan, store, searched, caplog, monkeypatch):
    def refuse(*_):
        raise PermissionError("Access denied")

    store.add(Findings({"earlier": FOUND}))
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "pipe_file", refuse)
    assert len(choices_of(plan).winners) == 3
    assert "Access denied" in caplog.text and list(store.read().results) == ["earlier"]


def test_a_fault_in_tuning_leaves_the_defaults(plan, store, searched, caplog, monkeypatch):
    monkeypatch.setattr(QuickSearch, "run", lambda *_: 1 / 0)
    assert choices_of(plan) is None
    assert "Tuning stopped early" in caplog.text


def test_every_host_takes_the_firsts_choices(plan, store, searched):
    line = queue.Queue()
    first = SimpleNamespace(leads=True, from_first=lambda text: line.put(text) or text)
    other = SimpleNamespace(leads=False, from_first=lambda _: line.get(timeout=60))
    store.add(Findings({tuning.burst_name(tuning.setup_name(plan)): Result({"no graphs": 1.0})}))
    with ThreadPoolExecutor(2) as pool:
        theirs, ours = pool.map(choices_of, [plan] * 2, [other, first])
    assert theirs.winners == ours.winners and searched == PROBLEMS[:2]
    assert theirs.compiler_options == ours.compiler_options == GRAPHS["no graphs"]


@pytest.fixture
def only_the_head(monkeypatch):
    """The real survey, of which one problem is kept. A kernel's clock always beats XLA's."""
    problems, time, kept = tuning.Survey.problems, Trial.time, []

    def first_head(survey):
        found = (problem for some in problems(survey) for problem in some)
        kept[:] = [next(p for p in found if getattr(p, "outputs", 0) == tiny.VOCAB)]
        return [kept]

    def kernels_win(trial, program, *_):
        ticks = iter(range(0, 1000, 1 if "grouped_matmul" in program.as_text() else 2))
        return time(trial, program, ticks.__next__)

    monkeypatch.setattr(tuning.Survey, "problems", first_head)
    monkeypatch.setattr(Trial, "time", kernels_win)
    monkeypatch.setenv("JSPEC_TUNING_SECONDS", "600")
    return kept


@pytest.mark.slow
def test_an_engine_runs_the_winner(make_llm, plain, store, only_the_head, monkeypatch):
    traced, multiply = [], gpu.multiply
    params = SamplingParams(temperature=0, max_tokens=6)
    with make_llm(kernels="interpret") as llm:
        [problem] = only_the_head
        winner = problem.candidates()[1]
        assert store.read().winners == {problem.name: name_of(winner)}
    monkeypatch.setattr(gpu, "multiply", lambda *a: traced.append(a[2]) or multiply(*a))
    monkeypatch.delattr(QuickSearch, "run")
    with make_llm(kernels="interpret") as llm:
        tuned, expected = (each.generate([1, 2, 3], params)[0].outputs[0] for each in (llm, plain))
    assert tuned.token_ids == expected.token_ids
    assert set(traced) == {winner}


class InThisProcess(Child):
    def call(self, function, *arguments, seconds=None):
        if arguments[-1] == PROBLEMS[0].candidates()[2]:
            raise JspecError("Its process crashed.")
        result = function(*arguments)
        return result._replace(has_graphs=True) if function is full_tuning.survey else result


@pytest.mark.slow
def test_the_command_tries_every_candidate_and_every_graph(
    target, store, searched, monkeypatch, capsys
):
    bursts = []
    monkeypatch.setattr(tune, "Child", InThisProcess)
    monkeypatch.setattr(tuning.Survey, "problems", lambda _: [PROBLEMS[:1]])
    monkeypatch.setattr(
        full_tuning, "_time_burst", lambda _, c: bursts.append(c) or 1 / len(bursts)
    )
    assert main(["tune", "--model", str(target), "--kernels", "interpret"]) == 0
    result, names = store.read().results[PROBLEMS[0].name], PROBLEMS[0].candidates()
    assert result.dropped == {name_of(names.pop(2)): "Its process crashed."}
    assert list(result.seconds) == list(map(name_of, names))
    assert [choices.compiler_options for choices in bursts] == list(GRAPHS.values())
    assert bursts[0].winners == {PROBLEMS[0].name: result.winner}
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*result.seconds, "crashed", "3.00x  won", store.url])
    plan = make_plan(EngineConfig.from_keywords({"model": target, "kernels": "interpret"}))
    assert choices_of(plan).compiler_options == GRAPHS["no graphs"] and not searched


@pytest.mark.slow
@pytest.mark.extended
def test_a_burst_can_be_timed(target, sibling):
    keywords = {"model": target, "spec_model": sibling, "spec_tokens": 4, "max_num_seqs": 4}
    config = EngineConfig.from_keywords({**keywords, "max_model_len": tiny.CONTEXT})
    assert full_tuning._time_burst(config, tuning.Choices({}, GRAPHS["no graphs"])) > 0


@pytest.mark.slow
def test_the_command_on_a_cpu(target, capsys):
    assert main(["tune", "--model", str(target)]) == 0
    assert "nothing to tune" in capsys.readouterr().out
    assert main(["tune", "--model", str(target), "-tp", "2", "--nnodes", "2"]) == 2
    assert "one host" in capsys.readouterr().err
