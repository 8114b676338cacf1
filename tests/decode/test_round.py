"""Accepting, rejecting and stopping inside a block."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jspec import Drafter, Proposal, SetupError
from jspec.api.outputs import Speculation
from tests import tiny
from tests.scripted import Constant, Scripted

PROMPT = tiny.prompt(10)


@pytest.fixture(scope="module")
def truth(oracle):
    return oracle.greedy(PROMPT, 40)


def essence(output):
    logprobs = [
        (t, round(e[t].logprob, 3)) for t, e in zip(output.token_ids, output.logprobs, strict=True)
    ]
    return output.text, logprobs, output.finish_reason, output.stop_reason


def test_plain_decoding_matches_transformers(plain, truth):
    output = tiny.run_one(plain, PROMPT, tiny.params(40))
    assert (output.token_ids, output.finish_reason) == (truth, "length")
    assert output.speculation == Speculation(rounds=40)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([4], Speculation(rounds=5, drafted=16, accepted=16)),
        ([0], Speculation(rounds=21, drafted=16 * 4 + 3 + 2 + 1, accepted=0)),
        ([3, -1, 0, 4], Speculation(rounds=9, drafted=12 + 4 + 3 + 2, accepted=7 + 5)),
    ],
)
def test_rounds_accept_just_what_the_script_gets_right(make_llm, truth, script, expected):
    output = tiny.run_one(make_llm(Scripted(PROMPT + truth, script)), PROMPT, tiny.params(21))
    assert output.token_ids == truth[:21]
    assert output.speculation == expected


@pytest.mark.parametrize("offset", range(5))
def test_a_stop_token_at_each_position_of_a_block(make_llm, plain, truth, offset):
    at = next(i for i in range(offset, 40, 5) if truth[i] not in truth[:i])
    params = tiny.params(40, stop_token_ids=[truth[at]], logprobs=0)
    output = tiny.run_one(make_llm(Scripted(PROMPT + truth)), PROMPT, params)
    assert (output.token_ids, output.stop_reason) == (truth[: at + 1], truth[at])
    assert output.speculation.rounds == 1 + -(-at // 5)
    assert essence(output) == essence(tiny.run_one(plain, PROMPT, params))


def test_an_end_token_that_is_drafted_and_rejected_ends_nothing(make_llm, truth):
    assert tiny.EOS not in truth
    output = tiny.run_one(make_llm(Constant(tiny.EOS)), PROMPT, tiny.params(ignore_eos=False))
    assert (output.token_ids, output.finish_reason) == (truth[:20], "length")
    assert output.speculation.drafted > 0


def test_the_end_token_stops_unless_ignored(speculative):
    options = {"logit_bias": {tiny.EOS: 100}, "min_tokens": 3, "skip_special_tokens": False}
    stopped, ignored = tiny.run(
        speculative,
        [PROMPT] * 2,
        [tiny.params(6, ignore_eos=False, **options), tiny.params(6, **options)],
    )
    assert (len(stopped.token_ids), stopped.token_ids[-1]) == (4, tiny.EOS)
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", None)
    assert "<eos>" not in stopped.text
    assert ignored.text == "<eos>" * 6


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_across_two_blocks(make_llm, plain, include):
    tokenizer = plain.get_tokenizer()
    letters = {tokenizer.convert_tokens_to_ids(chr(c)): 30 for c in range(ord("g"), ord("z"))}
    options = {"logit_bias": letters, "presence_penalty": 2, "logprobs": 0}
    full = tiny.run_one(plain, PROMPT, tiny.params(**options))
    stop = full.text[8:12]  # A token to a letter, and five to a round after the first.
    assert full.text.index(stop) == 8

    params = tiny.params(stop=["!", stop], include_stop_str_in_output=include, **options)
    llm = make_llm(Scripted(PROMPT + full.token_ids))
    output = tiny.run_one(llm, PROMPT, params)
    assert (output.text, output.stop_reason) == (full.text[: 12 if include else 8], stop)
    assert output.speculation.rounds == 4
    assert essence(output) == essence(tiny.run_one(plain, PROMPT, params))
    for engine in (llm, plain):
        chunks = [r.outputs[0].text for r in engine.stream({"prompt_token_ids": PROMPT}, params)]
        assert len(chunks) > 1
        assert "".join(chunks) == output.text


@pytest.mark.parametrize("token", [-1, tiny.VOCAB])
def test_drafts_outside_the_vocabulary_are_dropped(make_llm, truth, token):
    output = tiny.run_one(make_llm(Constant(token)), PROMPT, tiny.params())
    assert (output.token_ids, output.speculation.drafted) == (truth[:20], 0)


def test_a_proposal_of_the_wrong_shape_is_named(make_llm):
    class Short(Drafter):
        def propose(self, state, context):
            return Proposal(jnp.zeros((1, 2), int)), state

    llm = make_llm(Short())
    with pytest.raises(SetupError, match=r"Short.propose gave tokens of shape \(1, 2\).*\(4, 4\)"):
        tiny.run_one(llm, PROMPT, tiny.params())
    tiny.assert_idle(llm)


def poisoned(folder, tokens):
    model = tiny.build()
    with torch.no_grad():
        model.model.embed_tokens.weight[tokens] = np.nan
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_nan_in_the_target_fails_only_the_request_that_reaches_it(
    make_llm, oracle, truth, tmp_path
):
    poison, other = truth[6], tiny.prompt(5)
    healthy = oracle.greedy(other, 20)
    assert poison not in [*PROMPT, *truth[:6], *other, *healthy]
    llm = make_llm(Constant(poison), model=poisoned(tmp_path, poison))
    for _ in range(2):  # The second time, the pages hold the first's NaN.
        prompts = [{"prompt_token_ids": PROMPT}, {"prompt_token_ids": other}]
        failed, fine = llm.generate(prompts, tiny.params())
        assert (failed.outputs[0].token_ids, failed.outputs[0].finish_reason) == (
            truth[:7],
            "error",
        )
        assert "NaN" in failed.error
        assert (fine.outputs[0].token_ids, fine.error) == (healthy, None)


def test_nan_in_the_drafter_changes_nothing(make_llm, plain, tmp_path):
    llm = make_llm(poisoned(tmp_path, slice(None)))
    requests = [
        tiny.params(),
        tiny.params(temperature=1, seed=2),
        tiny.params(temperature=1, top_k=1),
    ]
    outputs = tiny.run(llm, [PROMPT] * 3, requests)
    expected = tiny.run(plain, [PROMPT] * 3, requests)
    assert [o.token_ids for o in outputs] == [o.token_ids for o in expected]
    assert not any(output.speculation.accepted for output in outputs)


def test_float16_overflow_is_an_error_and_not_gibberish(make_llm, tmp_path):
    model = tiny.build()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 5e4
    model.save_pretrained(tmp_path)
    llm = make_llm(model=tmp_path, dtype="float16", skip_tokenizer_init=True)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, tiny.params())
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "error")
    assert "float16" in result.error
