"""Choices, restrictions, users' processors and the modes of logprobs, against transformers."""

import functools
import io

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax, softmax

from jspec import LLM, RequestError, SetupError
from jspec.executor import cluster
from tests import tiny

PROMPT = tiny.prompt(12)
TREE = {"speculative": {"num_tree_nodes": 12}}
MESH = {"tensor_parallel_size": 2, "data_parallel_size": 2}
QUESTION = "Is this the longest review that a customer has written? Answer: "


def scored(oracle, tokens, start):
    logprobs = log_softmax(oracle.logits(tokens), -1)
    return sum(logprobs[i - 1, tokens[i]] for i in range(start, len(tokens)))


def test_a_choice_gets_the_probability_of_all_its_tokens(speculative, oracle):
    encode, choices = speculative.get_tokenizer().encode, ["y", "no", "it is, by a long way"]
    chat = [{"role": "user", "content": "héllo"}]
    *results, failed = speculative.choose([QUESTION, chat, PROMPT, "z" * 90], choices)
    for result, prompt in zip(
        results, [encode(QUESTION), encode("user:héllo;bot:"), PROMPT], strict=True
    ):
        expected = [scored(oracle, prompt + encode(choice), len(prompt)) for choice in choices]
        assert list(result.logprobs.values()) == pytest.approx(expected, abs=1e-3)
        assert list(result.probabilities.values()) == pytest.approx(softmax(expected), abs=1e-4)
        assert result.choice == choices[np.argmax(expected)]
    assert (failed.choice, failed.probabilities) == (None, {})
    assert "max_model_len" in failed.error
    tiny.assert_idle(speculative)


def test_choices_share_the_prompts_pages_and_may_merge_with_its_end(plain, oracle, monkeypatch):
    engine, added = tiny.engine(plain), []
    add = engine.add
    monkeypatch.setattr(engine, "add", lambda new: (added.extend(new), add(added)))
    encode, prompt = plain.get_tokenizer().encode, "x" * 47 + "a"
    [result] = plain.choose(prompt, ["b", "z"])
    assert len(encode(prompt + "b")) == len(encode(prompt))
    expected = [scored(oracle, encode(prompt + choice), 47) for choice in "bz"]
    assert list(result.logprobs.values()) == pytest.approx(expected, abs=1e-3)
    assert [sequence.reused for sequence in added] == [0, 32]


@pytest.mark.parametrize("choices", ["yes", [], ["a", ""], ["a", "a"], [1, 2]])
def test_bad_choices_are_refused(plain, choices):
    with pytest.raises(RequestError, match="choices is"):
        plain.choose("abc", choices)


@pytest.mark.parametrize("shape", [{}, tiny.extended(TREE)], ids=["chain", "tree"])
def test_restrictions_are_transformers_own_with_and_without_a_drafter(
    make_llm, plain, sibling, oracle, shape
):
    """Each request bans one more phrase, from an earlier place in what the last one wrote."""
    tokenizer, words, expected, requests = plain.get_tokenizer(), [], [], []
    allowed = tokenizer.convert_tokens_to_ids(list("ghijklmnopqrstuvwxyz"))
    for step in range(8):
        banned = [tokenizer.encode(word) for word in words]
        processors = [transformers.NoBadWordsLogitsProcessor(banned)] if words else []
        tokens = []
        for _ in range(24):
            logits = torch.full((1, tiny.VOCAB), -torch.inf)
            logits[0, allowed] = torch.tensor(oracle.logits(PROMPT + tokens)[-1, allowed]).float()
            for processor in processors:
                logits = processor(torch.tensor([[tiny.EOS] * 8 + tokens]), logits)
            tokens.append(int(logits.argmax()))
        expected.append(tokens)
        requests.append(tiny.params(24, allowed_token_ids=allowed, bad_words=list(words)))
        words.append(tokenizer.decode(tokens[15 - 2 * step :][: 1 if step == 6 else 3 + step % 3]))
    assert len(set(map(tuple, expected))) == 8
    expected.append(oracle.greedy(PROMPT, 24))
    for llm in plain, make_llm(sibling, **shape):
        outputs = tiny.run(llm, [PROMPT] * 9, [*requests, tiny.params(24)])
        assert [output.token_ids for output in outputs] == expected
    assert all(0 < o.speculation.accepted < o.speculation.drafted for o in outputs)


def test_a_request_with_no_token_left_fails_alone(speculative, oracle):
    only = speculative.get_tokenizer().encode("x")
    stuck = tiny.params(allowed_token_ids=only, bad_words="xxx")
    failed, other = speculative.generate([PROMPT] * 2, [stuck, tiny.params()])
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("xx", "error")
    assert "After allowed_token_ids, bad_words, no token was left" in failed.error
    assert other.outputs[0].token_ids == oracle.greedy(PROMPT, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": [300]}, "0 to 299"),
        (
            {"allowed_token_ids": [tiny.tokenizer().encode("x")[0]], "bad_words": "x"},
            "rules out all",
        ),
        ({"bad_words": "x" * 64}, "1 to 64"),
        ({"bad_words": [f"{n:040}" for n in range(30)]}, "at most 2,048"),
        ({"logprobs": 21}, "max_logprobs=20"),
        ({"prompt_logprobs": -1}, "max_logprobs=20"),
        ({"extra_args": {"a": 1}}, "no logits processor takes"),
    ],
)
def test_options_past_a_limit_are_refused(plain, options, message):
    with pytest.raises(RequestError, match=message):
        plain.generate("abc", tiny.params(**options))


def echo(logits, context, strength=0.0, avoided=(-1, -1, -1), *, back):
    """It reads all of its context: the tokens, the newest few, and both lengths."""
    ids = jnp.arange(len(logits))
    logits += strength * (ids == context.last(back)[0]) * (context.num_generated % 3 == 0)
    logits -= strength / 4 * (ids[:, None] == context.tokens[None]).sum(1)
    return jnp.where(jnp.isin(ids, avoided), -jnp.inf, logits)


def echo_in_numpy(logits, tokens, strength=0.0, avoided=()):
    logits = logits - strength / 4 * np.bincount(tokens, minlength=tiny.VOCAB)
    logits[tokens[-3]] += strength * ((len(tokens) - len(PROMPT)) % 3 == 0)
    logits[list(avoided)] = -np.inf
    return logits


@pytest.fixture(
    scope="module", params=[{}, tiny.slow(TREE), tiny.extended(MESH)], ids=["chain", "tree", "mesh"]
)
def processing(make_llm, sibling, request):
    functions = [functools.partial(echo, back=3)]
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1}
    return make_llm(sibling, logits_processors=functions, **options, **request.param)


def test_a_users_processor_and_processed_logprobs(processing, oracle):
    usual = oracle.greedy(PROMPT, 3)
    sampling = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 1}
    requests = [
        tiny.params(30, logprobs=-1, speculate=speculate, extra_args=arguments, **options)
        for speculate in (False, True)
        for arguments, options in [
            ({}, {}),
            ({"strength": 6, "avoided": usual[1:]}, {}),
            ({"strength": 3.5}, {"repetition_penalty": 1.3, **sampling}),
        ]
    ]
    outputs = tiny.run(processing, [PROMPT] * 6, requests)
    texts = [tuple(output.token_ids) for output in outputs]
    assert texts[:3] == texts[3:] and len(set(texts)) == 3
    assert [output.speculation.accepted > 0 for output in outputs] == [False] * 3 + [True] * 3
    warpers = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.MinPLogitsWarper(0.02),
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.9),
    ]
    for params, output in zip(requests, outputs, strict=True):
        text = PROMPT + output.token_ids
        raw = torch.tensor(oracle.logits(text))
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
        for at, step in enumerate(output.logprobs, len(PROMPT)):
            logits = penalise(torch.tensor([text[:at]]), raw[at - 1, None])[0].numpy()
            logits = torch.tensor(echo_in_numpy(logits, text[:at], **params.extra_args))[None]
            for warper in warpers if params.temperature else ():
                logits = warper(None, logits)
            found = [step[token].logprob for token in range(tiny.VOCAB)]
            np.testing.assert_allclose(found, logits[0].log_softmax(0), atol=1e-3)
            assert params.temperature or text[at] == logits.argmax()


def test_other_hosts_are_sent_a_processors_number_and_run_their_own_copy(processing):
    processing.generate(PROMPT, tiny.params(2, bad_words="xy"))
    engine, theirs = tiny.engine(processing), (object(),)
    program = next(p for p in engine.runner.ready if p.settings and p.settings.sampling.restricted)
    call = program, engine.runner.compiler.blank_inputs(program)
    cluster._Pickler(message := io.BytesIO(), engine.plan.settings.sampling.functions).dump(call)
    program, (batch, *_) = cluster._Unpickler(io.BytesIO(message.getvalue()), theirs).load()
    assert program.settings.sampling.functions == batch.sampling.processors[-1].functions == theirs


@pytest.mark.parametrize(
    "arguments",
    [
        {"strenght": 1},
        {"strength": "a"},
        {"avoided": [1.5]},
        {"avoided": [1] * 4},
        {"avoided": [2**40]},
    ],
)
def test_arguments_must_be_like_their_defaults(processing, arguments):
    with pytest.raises(RequestError, match=r"Did you mean 'strength'|Give what its default is"):
        processing.generate("abc", tiny.params(extra_args=arguments))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (dict, "it is a class"),
        ("tests.absent:function", "No module named"),
        (lambda logits, context: logits[:5], r"not an array of shape \(300,\)"),
        (lambda logits, context: logits if context.length else -logits, "boolean conversion"),
        (lambda logits, context, name: logits, "parameter name needs a number"),
    ],
)
def test_a_processor_that_cannot_run_is_refused_at_the_start(target, function, message):
    with pytest.raises(SetupError, match=message):
        LLM(target, logits_processors=[function])


@pytest.mark.parametrize("mode", ["raw_logits", tiny.slow("processed_logits")])
def test_logits_take_the_place_of_logprobs_except_in_choices(make_llm, oracle, mode):
    llm = make_llm(logprobs_mode=mode)
    params = tiny.params(5, temperature=0.5, seed=0, logprobs=2, prompt_logprobs=0)
    [result] = llm.generate(PROMPT, params)
    logits = oracle.logits(PROMPT + result.outputs[0].token_ids)
    logits[len(PROMPT) - 1 :] /= 0.5 if mode == "processed_logits" else 1
    steps = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    for step, expected in zip(steps, logits[:-1], strict=True):
        assert [e.logprob for e in step.values()] == pytest.approx(expected[list(step)], abs=1e-3)
    expected = scored(oracle, PROMPT + llm.get_tokenizer().encode("no"), len(PROMPT))
    assert llm.choose(PROMPT, ["no"])[0].logprobs["no"] == pytest.approx(expected, abs=1e-3)
