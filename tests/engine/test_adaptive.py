"""Changing numbers of drafts, through the real engine, with a made-up clock."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import Drafter, Proposal, RequestError
from jspec.engine.draft_control import Budget, Choice, DraftControl
from tests import tiny
from tests.engine.clock import with_clock

pytestmark = pytest.mark.adaptive
PROMPT = tiny.prompt(40)


@pytest.mark.parametrize("model_type", ["llama", tiny.slow("qwen3_next")])
def test_a_draft_model_rests_while_it_is_costly_and_comes_back_right(
    make_llm, checkpoint, model_type
):
    """It is the target itself, so any flaw in its state would show as a rejection."""
    folder = checkpoint(model_type, max_position_embeddings=1024)
    sizes = {"max_model_len": 1024, "max_num_seqs": 1}
    llm = make_llm(folder, 2, model=folder, speculative={"method": "draft_model"}, **sizes)
    lengths = with_clock(llm, lambda drafts, length: 1 + drafts * (2 if length < 250 else 0.1))
    runner, passes = tiny.engine(llm).runner, []
    catch_up = runner.catch_up
    runner.catch_up = lambda *given: passes.append(given) or catch_up(*given)

    output = tiny.run_one(llm, PROMPT, tiny.params(980))
    assert lengths[0] == 2 and lengths[20:150].count(0) > 120 and lengths[-40:].count(2) > 35
    assert output.speculation.accepted == output.speculation.drafted > 200
    assert 2 < len(passes) < 20
    logits = tiny.Oracle(folder).logits(PROMPT + output.token_ids)
    assert output.token_ids == logits[len(PROMPT) - 1 : -1].argmax(1).tolist()


class RightOutside(Drafter):
    """Drafts two fives, but sixes for sequences with a length between 100 and 300."""

    def propose(self, state, context):
        wrong = (context.lengths > 100) & (context.lengths < 300)
        return Proposal(jnp.tile(5 + wrong[:, None], (1, 2))), state


def test_it_follows_acceptance_down_to_zero_and_back(make_llm, checkpoint):
    folder = checkpoint(max_position_embeddings=1024)
    llm = make_llm(RightOutside(), 2, model=folder, max_model_len=1024, max_num_seqs=1)
    params = tiny.params(900, logit_bias={5: 100})
    llm.warm_up(params)
    lengths = with_clock(llm, lambda drafts, _: 1 + 0.4 * drafts)
    assert tiny.run_one(llm, PROMPT, params).token_ids == [5] * 900
    assert lengths[0] == 2 and lengths[90:200].count(0) > 100 and lengths[-80:].count(2) > 75
    assert set(lengths) == {0, 2}  # Its shape is fixed, so it is never asked for one draft.


def test_a_programs_slow_first_round_is_not_held_against_the_drafter(make_llm, checkpoint):
    folder, used = checkpoint(max_position_embeddings=1024), set()

    def seconds(drafts, _):
        setting_up = 0 if drafts in used or not drafts else 10
        used.add(drafts)
        return 1 + 0.4 * drafts + setting_up

    llm = make_llm(RightOutside(), 2, model=folder, max_model_len=1024, max_num_seqs=1)
    llm.warm_up(params := tiny.params(50, logit_bias={5: 100}))
    lengths = with_clock(llm, seconds)
    tiny.run_one(llm, PROMPT, params)
    assert lengths[:2] == [2, 2] and 0 in lengths and lengths[-10:] == [2] * 10


@pytest.fixture(scope="module")
def adaptive(make_llm, sibling):
    return make_llm(sibling, 2)


def test_unseeded_text_repeats_whatever_lengths_are_chosen(adaptive, monkeypatch):
    def text(*lengths):
        chosen, adaptive._entropy = itertools.cycle(lengths), np.random.default_rng(0)
        monkeypatch.setattr(DraftControl, "choose", lambda *_, **__: Choice(Budget(next(chosen))))
        return tiny.run_one(adaptive, PROMPT, tiny.params(40, temperature=1))

    steady, changing = text(2), text(0, 2, 0)
    assert steady.token_ids == changing.token_ids
    assert steady.speculation.drafted > changing.speculation.drafted > 0


def test_a_request_can_opt_out(adaptive, oracle, monkeypatch):
    monkeypatch.setattr(DraftControl, "choose", lambda _, __, lengths, **___: Choice(lengths[-1]))
    requests = [tiny.params(12, speculate=False), tiny.params(12)]
    out, beside = tiny.run(adaptive, [PROMPT] * 2, requests)
    assert out.token_ids == beside.token_ids == oracle.greedy(PROMPT, 12)
    assert out.speculation.drafted == 0 < beside.speculation.accepted
    with pytest.raises(RequestError, match="contradicts speculate=False"):
        tiny.run_one(adaptive, PROMPT, tiny.params(speculate=False, prediction=[3]))


def test_a_batch_too_large_for_an_unknown_drafter_still_tries_its_predictions(make_llm, oracle):
    answer = oracle.greedy(PROMPT, 12)
    outputs = tiny.run(make_llm(max_num_seqs=8), [PROMPT] * 8, tiny.params(12, prediction=answer))
    assert all(output.token_ids == answer for output in outputs)
    assert outputs[0].speculation.tokens_per_round > 3


def test_forced_acceptance_sets_the_tokens_per_round(make_llm, sibling):
    llm = make_llm(
        sibling,
        load_format="dummy",
        speculative={"synthetic_acceptance_length": 3.5, "adaptive": False},
    )
    speculation = tiny.run_one(llm, [5], tiny.params(90)).speculation
    assert 1 + speculation.accepted / (speculation.rounds - 1) == pytest.approx(3.5, abs=0.25)


@pytest.mark.as_shipped("sizes", "options")
@pytest.mark.background
def test_nothing_compiles_after_warm_up(make_llm, sibling):
    llm = make_llm(sibling, 1, max_num_seqs=2, max_num_batched_tokens=48)
    with pytest.raises(RequestError, match="from 1 to max_num_seqs"):
        llm.warm_up(batch_sizes=[3])
    llm.warm_up()
    started, events = dict(tiny.engine(llm).runner.compiler.started), []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sampled = tiny.params(55, temperature=0.5, top_k=3, seed=1, stop="x")
        tiny.run(llm, [tiny.prompt(n) for n in (70, 3, 31)], [sampled, tiny.params(9), sampled])
        tiny.run_one(llm, [4], tiny.params(2, temperature=2, top_p=0.5, stop_token_ids=[3]))
        tiny.run_one(llm, PROMPT, tiny.params(speculate=False))
        assert not events and tiny.engine(llm).runner.compiler.started == started
        jax.jit(lambda: 1)()
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
