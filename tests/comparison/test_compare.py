"""`jspec.compare`, with a clock that counts rounds."""

import jax
import pytest

from jspec import LLM, RequestError, SetupError, compare
from jspec.engine.call import Job
from jspec.plan import load
from tests import learned, tiny
from tests.scripted import Constant

PROMPTS = [tiny.prompt(9), [{"role": "user", "content": "abc"}]]
OPTIONS = {"max_model_len": tiny.CONTEXT, "max_num_seqs": 4}
CHAINS = {"num_tree_nodes": [], **OPTIONS}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A round takes a second, and a draft a tenth more."""
    cost = lambda counted: counted.rounds + counted.drafted / 10  # noqa: E731
    seconds = property(lambda job: sum(cost(s.speculation) for s in job._sequences))
    monkeypatch.setattr(Job, "seconds", seconds)


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_it_finds_the_best_with_one_load_of_the_target(target, sibling, speculative, monkeypatch):
    read, loads = load.read_weight, []
    monkeypatch.setattr(load, "read_weight", lambda *a: loads.append(1) or read(*a))
    drafters = [sibling, {"model": Constant(1), "num_speculative_tokens": 4}]
    params, before = tiny.params(30), live_bytes()
    sizes = {"num_speculative_tokens": [4, 1], "num_tree_nodes": 12}
    found = compare(target, drafters, PROMPTS, params, **sizes, **OPTIONS)
    assert len(loads) == 4 * len(jax.tree.leaves(speculative._plan.target))  # Three siblings.
    assert live_bytes() <= before

    plain, one, four, tree, wrong = found.trials
    assert [(t.drafter, t.num_speculative_tokens) for t in found.trials] == [
        (None, 0),
        (str(sibling), 1),
        (str(sibling), 4),
        (str(sibling), 4),
        ("Constant", 4),
    ]
    assert (plain.tokens_per_second, plain.speedup) == (1, 1) and wrong.speedup < 1 < one.speedup
    assert len(one.speculation.acceptance_by_position) == 1
    usual = [speculative.generate(PROMPTS[0], params), speculative.chat(PROMPTS[1], params)]
    assert four.speculation == usual[0].speculation + usual[1].speculation
    assert {trial.same_output for trial in found.trials} == {1}

    assert found.best.speedup == tree.speedup > max(one.speedup, four.speedup)
    assert "and num_tree_nodes=12" in str(found) and "4, tree of 12" in str(found)
    assert str(found).startswith(f"Use {sibling} with") and "(best)" in found._repr_html_()
    speed, acceptance = found.plot().axes
    assert list(speed.lines[1].get_ydata()) == [one.tokens_per_second, four.tokens_per_second]
    assert tuple(acceptance.lines[0].get_ydata()) == four.speculation.acceptance_by_position
    LLM(target, speculative_config=found.best.speculative_config).close()


def test_lookup_is_not_flattered_by_an_earlier_run_of_the_same_prompts(target):
    sampled = tiny.params(30, temperature=5)
    found = compare(target, "suffix", PROMPTS, sampled, num_speculative_tokens=4, **CHAINS)
    assert found.trials[1].same_output == 1 and found.trials[1].speculation.tokens_per_round < 1.1
    assert found.best.speculative_config is None and str(found).startswith("Use no drafter")


class Broken(Constant):
    def propose(self, state, context):
        raise TypeError("oops")


def test_a_drafter_that_fails_costs_only_its_own_trial(target):
    drafters, params = [Broken(1), Constant(1)], tiny.params(4)
    found = compare(target, drafters, PROMPTS, params, num_speculative_tokens=4, **OPTIONS)
    assert [trial.drafter for trial in found.trials] == [None, "Constant"]
    assert str(found).endswith("Broken, K = 4 failed. TypeError: oops")


def test_there_is_no_verdict_if_every_drafter_fails(target):
    with pytest.raises(SetupError, match=r"(?s)No drafter could be timed.*TypeError: oops"):
        compare(target, Broken(1), PROMPTS, tiny.params(4), num_speculative_tokens=4, **OPTIONS)


@pytest.mark.slow
def test_learned_drafters_borrow_the_target_and_stop_at_their_limit(with_head, tmp_path):
    target = with_head("deepseek_v3")
    drafters = ["mtp", learned.save(tmp_path, "medusa", target)]
    found = compare(target, drafters, PROMPTS, tiny.params(20), num_speculative_tokens=9, **CHAINS)
    assert [trial.num_speculative_tokens for trial in found.trials] == [0, 9, 4]
    assert all(t.same_output == 1 and t.speculation.drafted for t in found.trials[1:])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"drafters": ["mtp", "./absent", "ngram"]}, SetupError, r"(?s)2 problems.*mtp: .*absent"),
        ({"drafters": []}, SetupError, "no drafter to compare"),
        ({"drafters": [{"methd": "ngram"}]}, SetupError, "Did you mean 'method'"),
        ({"num_speculative_tokens": [0, 2]}, SetupError, "from 1 to 32"),
        ({"num_tree_nodes": 99}, SetupError, "from 1 to 64"),
        ({"spec_method": "suffix"}, SetupError, "Move its drafter"),
        ({"nnodes": 2, "tensor_parallel_size": 2}, SetupError, "one host"),
        ({"repeats": 0}, SetupError, "repeats is 0"),
        ({"sampling_params": tiny.params(prediction="a")}, RequestError, "prediction"),
        ({"prompts": []}, RequestError, "no prompt"),
        ({"prompts": ["abc", "z" * 200]}, RequestError, "Prompt 1: .* no room"),
    ],
)
def test_refusals_come_before_loading(target, monkeypatch, arguments, error, message):
    monkeypatch.setattr("jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight."))
    with pytest.raises(error, match=message):
        compare(target, **{"drafters": ["ngram"], "prompts": ["abc"]} | arguments)
