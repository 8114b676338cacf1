"""Which programs are chosen, with nothing compiled."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jspec import Drafter, Proposal
from jspec.api.config import EngineConfig
from jspec.engine.dispatch import Dispatcher, Work
from jspec.engine.draft_control import Choice, DraftControl
from jspec.engine.request import make_sequences
from jspec.plan import make_plan
from jspec.scheduler.scheduler import Scheduler
from jspec.text.prompts import Prompt
from tests import tiny

pytestmark = [pytest.mark.adaptive, pytest.mark.as_shipped, pytest.mark.background]


@pytest.fixture
def make(target, checkpoint):
    def make(seed=0, **keys):
        smaller = checkpoint(num_hidden_layers=1, hidden_size=16)
        keys = {"model": smaller, "num_speculative_tokens": 4, **keys}
        plan = make_plan(
            EngineConfig.from_keywords({"model": target, "seed": seed, "speculative_config": keys})
        )
        done = set()
        compiler = SimpleNamespace(started=done, done=done, is_idle=True, error=lambda _: None)
        return plan, Dispatcher(plan, compiler), done

    return make


def batch(plan, size, length=5, **options):
    prompt, params = Prompt(None, [3] * length), tiny.params(2, n=size, **options)
    return make_sequences(prompt, params, plan, np.random.default_rng(0))


def lengths(plan, dispatcher, size, **options):
    programs = dispatcher.all_programs(batch(plan, 1, **options), [size])
    return sorted({p.capacity.drafts for p in programs if not p.capacity.tokens})


@pytest.mark.parametrize(
    ("keys", "size", "options", "expected"),
    [
        ({}, 1, {"temperature": 1}, [0, 2, 4]),
        ({"adaptive": False}, 1, {}, [4]),
        ({}, 1, {"speculate": False}, [0]),
        ({"disable_by_batch_size": 8}, 7, {}, [0, 2, 4]),
        ({"disable_by_batch_size": 8}, 8, {}, [0]),
        ({"num_speculative_tokens_per_batch_size": [[3, 9, 1]], "adaptive": False}, 9, {}, [1]),
        # A named rule is kept, and the text that the engine's seed gives must still repeat.
        ({"rejection_sample_method": "block"}, 1, {"temperature": 1}, [4]),
        ({"rejection_sample_method": "block", "seed": None}, 1, {"temperature": 1}, [0, 2, 4]),
    ],
)
def test_the_lengths_to_choose_from(make, keys, size, options, expected):
    plan, dispatcher, _ = make(**keys)
    assert lengths(plan, dispatcher, size, **options) == expected


def decoding(plan, size, **options):
    sequences = batch(plan, size, **options)
    return Work([sequences], [sequences], [[]])


def test_the_first_program_serves_any_batch_until_the_one_that_fits_is_ready(make):
    plan, dispatcher, done = make()
    first, *rest = dispatcher.first_programs()
    assert first.capacity[:3] == (8, 0, 32)
    assert [p.capacity.drafts for p in rest if not p.capacity.tokens] == [0, 2]  # Four cannot pay.
    done.add(first)
    for size, options in (1, {}), (5, {"prediction": [3]}), (32, {"speculate": False}):
        program, _, _, wishes = dispatcher.choose(decoding(plan, size, **options))
        assert program == first and wishes[0].capacity.rows >= size
    done.update(dispatcher.choose(decoding(plan, 7)).wishes)
    assert [dispatcher.choose(decoding(plan, n)).program.capacity.rows for n in (7, 2, 9)] == [
        8
    ] * 3
    done.update(dispatcher.choose(decoding(plan, 2)).wishes)
    assert dispatcher.choose(decoding(plan, 2)).program.capacity[:3] == (2, 2, 0)


def test_a_draft_model_drafts_only_once_it_can_catch_up(make):
    plan, dispatcher, done = make()
    programs = dispatcher.first_programs()
    done.update(p for p in programs if p.function.__name__ == "burst")
    assert dispatcher.choose(decoding(plan, 1)).choice.drafts == 0
    done.update(programs)
    assert dispatcher.choose(decoding(plan, 1)).choice.drafts == 2


def test_a_fixed_tree_is_waited_for_once_and_a_prediction_never(make):
    plan, dispatcher, done = make(adaptive=False, num_tree_nodes=40)
    first, *rest = dispatcher.first_programs()
    done.update([first, *(p for p in rest if not p.is_tree)])
    assert dispatcher.choose(decoding(plan, 1)).program.is_tree
    assert dispatcher.choose(decoding(plan, 2, prediction=[3])).program in done
    done.update(rest)
    assert dispatcher.choose(decoding(plan, 8)).program in rest
    assert batch(plan, 1, temperature=1)[0].coupled  # Or its text would depend on which was ready.


def test_a_tree_that_nobody_asked_for_may_fail_to_compile(make, monkeypatch, caplog):
    plan, dispatcher, done = make()
    plan = replace(plan, memory=replace(plan.memory, max_nodes=31))  # As on an accelerator.
    dispatcher = Dispatcher(plan, dispatcher._compiler)
    monkeypatch.setattr(DraftControl, "choose", lambda _, __, ks, **___: Choice(ks[-1]))
    done.update(dispatcher.all_programs(batch(plan, 1), [1]))
    assert dispatcher.choose(decoding(plan, 1)).choice.budget == (4, 31)
    dispatcher._compiler.error = lambda _: ValueError("no room")
    assert dispatcher.choose(decoding(plan, 1)).choice.budget == (4, 0)
    assert "did not compile: no room" in caplog.text


def test_a_stream_is_not_made_to_wait_for_a_long_pass(make):
    plan, dispatcher, _ = make()
    running = batch(plan, 2)
    work = Work([running], [running[:1]], [[2000]])
    assert dispatcher.choose(work).program.capacity[1:3] == (4, 512)
    running[0].streamed = True
    assert dispatcher.choose(work).program.capacity[1:3] == (4, 128)


@pytest.mark.parametrize("seed", range(20))
def test_under_a_tenth_of_prefill_is_padding(make, seed):
    (plan, dispatcher, _), rng = make(), np.random.default_rng(seed)
    scheduler = Scheduler(plan.memory.layout, plan.memory.max_prefill_tokens, 4)
    for length in rng.integers(10, 120, rng.integers(8, 33)):
        scheduler.waiting += batch(plan, 1, length)
    scheduler.admit()
    real = computed = 0
    while lacking := list(scheduler.lacking(32).values()):
        capacity = dispatcher.choose(Work([scheduler.running], [[]], [lacking])).program.capacity
        computed += capacity.tokens
        for sequence, _, size in scheduler.schedule([], capacity, 1)[0].chunks:
            sequence.num_computed_tokens, real = sequence.num_computed_tokens + size, real + size
    assert real > 0.9 * computed


def test_a_prompts_program_is_wished_for_until_it_is_begun_unless_one_nearly_fits(make):
    plan, dispatcher, done = make()
    done.update(dispatcher.first_programs())

    def wished_after(length):
        dispatcher.choose(Work([batch(plan, 1)], [[]], [[length]]))
        wishes = dispatcher.choose(decoding(plan, 1)).wishes
        return [p.capacity.tokens for p in wishes if p not in done and p.capacity.tokens]

    assert wished_after(128) == []  # It may be the only prompt.
    assert wished_after(64) == [64]
    assert wished_after(48) == [64]
    assert wished_after(96) == [96]
    dispatcher.choose(decoding(plan, 1)).control._seconds = 100
    assert wished_after(1) == [96, 64, 48]


def test_a_users_drafter_is_tried_at_once_however_large(make):
    class Table(Drafter):
        def __init__(self):
            self.guesses = nnx.Param(jnp.zeros((2**16, 4), int))

        def propose(self, state, context):
            return Proposal(self.guesses[context.last_tokens(1)[:, 0]]), state

    plan, dispatcher, _ = make(model=Table())
    assert plan.memory.parts["drafter weights"] > plan.memory.parts["target weights"]
    assert any(program.capacity.drafts for program in dispatcher.first_programs())


def test_a_drafter_as_large_as_its_target_is_compiled_only_for_a_long_job(make, sibling):
    plan, dispatcher, done = make(model=sibling)
    done.update(dispatcher.first_programs())
    assert not any(p.capacity.drafts for p in done)
    dispatcher.choose(work := decoding(plan, 1)).control._seconds = 100
    assert {p.capacity.drafts for p in dispatcher.choose(work).wishes} == {0, 2, 4}
