"""Every option holds at every position of a block, per request, in mixed batches."""

import numpy as np
import pytest
from scipy.special import log_softmax

from jspec import SamplingParams
from tests import tiny
from tests.decode.exact import next_probs
from tests.scripted import Constant

PROMPT = tiny.prompt(12)


def test_a_mixed_batch_follows_each_requests_options(speculative, oracle):
    usual = oracle.greedy(PROMPT, 8)
    requests = [
        tiny.params(30),
        tiny.params(30, repetition_penalty=1.8),
        tiny.params(30, repetition_penalty=0.6),
        tiny.params(30, frequency_penalty=-0.4, presence_penalty=1.5),
        tiny.params(30, logit_bias={usual[1]: -np.inf, 17: 2.5}),
        tiny.params(30, min_tokens=6, stop_token_ids=[usual[2], usual[4]]),
        tiny.params(30, temperature=1.0, min_p=0.6),
        tiny.params(30, temperature=0.8, top_k=3, repetition_penalty=1.3),
        tiny.params(30, temperature=1.2, top_p=0.2, seed=3),
    ]
    outputs = tiny.run(speculative, [PROMPT] * len(requests), requests)
    for params, output in zip(requests, outputs, strict=True):
        tokens = output.token_ids
        logits = oracle.logits(PROMPT + tokens)[len(PROMPT) - 1 :]
        for i, token in enumerate(tokens):
            assert next_probs(logits[i], PROMPT, tokens[:i], params, params.stop_token_ids)[token]
        assert output.speculation.accepted > 0
    assert len({tuple(output.token_ids) for output in outputs}) == len(requests)


def test_a_banned_token_stays_out_though_it_is_drafted(make_llm, oracle):
    favourite = oracle.greedy(PROMPT, 1)[0]
    llm = make_llm(Constant(favourite))
    assert tiny.run_one(llm, PROMPT, tiny.params(logit_bias={favourite: 50})).speculation.accepted
    assert (
        favourite
        not in tiny.run_one(llm, PROMPT, tiny.params(logit_bias={favourite: -50})).token_ids
    )


def assert_logprobs(entries, tokens, logits, count, tokenizer):
    """A token that completes a character spells all of it, which tests/server checks."""
    steps = zip(entries, tokens, log_softmax(logits, -1), strict=True)
    for index, (entry, token, expected) in enumerate(steps):
        is_whole = index and not tokenizer.decode(tokens[:index]).endswith("\ufffd")
        assert entry.keys() == {token, *np.argsort(-expected)[:count]}
        for other, found in entry.items():
            assert found.logprob == pytest.approx(expected[other], abs=1e-4)
            assert found.rank == 1 + (expected > expected[other]).sum()
            if is_whole and "\ufffd" not in (text := tokenizer.decode([other])):
                assert found.decoded_token == text


def test_logprobs_are_the_targets_own_at_accepted_positions_too(speculative, oracle):
    prompt = tiny.prompt(70)
    params = tiny.params(temperature=0.7, seed=1, presence_penalty=1, logprobs=3, prompt_logprobs=2)
    [result] = speculative.generate({"prompt_token_ids": prompt}, params)
    [output], tokenizer = result.outputs, speculative.get_tokenizer()
    logits = oracle.logits(prompt + output.token_ids)[:-1]
    assert output.speculation.accepted > 0
    assert result.prompt_logprobs[0] is None
    assert_logprobs(result.prompt_logprobs[1:], prompt[1:], logits[:69], 2, tokenizer)
    assert_logprobs(output.logprobs, output.token_ids, logits[69:], 3, tokenizer)
    chosen = log_softmax(logits[69:], -1)[np.arange(20), output.token_ids]
    assert output.cumulative_logprob == pytest.approx(chosen.sum(), abs=1e-3)


@pytest.mark.parametrize("ways", [1, tiny.slow(2)])
def test_as_shipped_a_new_option_needs_no_new_program(make_llm, sibling, plain, monkeypatch, ways):
    """With two replicas, one takes the branches of an option and the other does not."""
    requests = [
        tiny.params(temperature=0.9, top_k=20, top_p=0.8, seed=1),
        tiny.params(temperature=2.0, top_p=0.99, seed=2, presence_penalty=1, logprobs=2),
        tiny.params(logit_bias={17: 3.0}, repetition_penalty=1.5),
    ]
    greedy, *expected = tiny.run(plain, [PROMPT] * 4, [tiny.params(), *requests])
    monkeypatch.setattr("jspec.executor.sampling_inputs.COMPILE_EVERY_OPTION", True)
    mesh = {"tensor_parallel_size": ways, "data_parallel_size": ways}
    llm = make_llm(sibling, enable_prefix_caching=False, **mesh)
    tiny.run(llm, [PROMPT] * 2, tiny.params())
    programs = set(tiny.engine(llm).runner.ready)
    for params, lean in zip(requests, expected, strict=True):
        beside, output = tiny.run(llm, [PROMPT] * 2, [tiny.params(), params])
        assert beside.token_ids == greedy.token_ids != output.token_ids == lean.token_ids
        assert output.cumulative_logprob == pytest.approx(lean.cumulative_logprob, abs=1e-3)
        assert output.speculation.accepted > 0
    assert set(tiny.engine(llm).runner.ready) == programs


def test_one_seed_gives_one_text(make_llm, plain, speculative, sibling):
    seeded = tiny.params(40, temperature=0.9, top_p=0.9, seed=11)
    expected = tiny.run_one(plain, PROMPT, seeded).token_ids
    alone = tiny.run_one(speculative, PROMPT, seeded)
    assert alone.token_ids == expected
    assert 0 < alone.speculation.accepted < alone.speculation.drafted

    prompts = [tiny.prompt(40), PROMPT, tiny.prompt(3)]
    batch = [tiny.params(9), seeded, tiny.params(50, temperature=5.0, top_k=2)]
    lookup = make_llm("ngram", 7, speculative={"prompt_lookup_max": 1}, seed=5)
    for llm in (speculative, make_llm(sibling, 1), lookup):
        assert tiny.run(llm, prompts, batch)[1].token_ids == expected
    other = tiny.params(40, temperature=0.9, top_p=0.9, seed=12)
    assert tiny.run_one(plain, PROMPT, other).token_ids != expected


def test_samples_differ_and_the_engines_seed_repeats_them(make_llm, sibling):
    def samples(engine_seed, request_seed=None):
        params = SamplingParams(n=2, max_tokens=12, ignore_eos=True, seed=request_seed)
        results = make_llm(sibling, seed=engine_seed).generate(["abc", "abc"], params)
        return [tuple(output.token_ids) for result in results for output in result.outputs]

    assert len(set(samples(1))) == 4
    assert samples(1) == samples(1) != samples(2)
    first, second, *repeated = samples(1, request_seed=9)
    assert first != second
    assert repeated == [first, second]
