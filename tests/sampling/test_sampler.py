"""The sampler as it is shipped, with every option compiled in, on logits that are given to it."""

import functools
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from jspec import SamplingParams
from jspec.executor.blanks import Blank
from jspec.executor.padding import Padding
from jspec.executor.sampling_inputs import sampling_flags, sampling_inputs
from jspec.pallas_kernels.acceptance import distribution
from jspec.sampling import truncation
from jspec.sampling.masks import GrammarMasks
from jspec.sampling.penalties import Penalties
from jspec.sampling.sampler import Sampler, init_state
from jspec.sampling.state import SamplingFlags
from jspec.scheduler.sequence import Sequence
from tests.decode.exact import next_probs

pytestmark = pytest.mark.as_shipped

ROWS, DRAFTS, VOCAB = 2, 2, 17001  # So many that candidates are found by both sizes of block.
WORDS = -(-VOCAB // 32)
PROMPT, OUTPUT, STOP = [5, 6, 7], [7, 8, 8], 9
TEXT = PROMPT + OUTPUT
GREEDY = SamplingParams(temperature=0)


def inputs_for(options, allowed=None):
    shared = {"tokens": TEXT, "prompt_length": len(PROMPT), "max_length": 99, "coupled": True}
    sequences = [
        Sequence(params=params, key=(row, 2**32 - 7), stop_tokens=frozenset([STOP]), **shared)
        for row, params in enumerate(options)
    ]
    flags = sampling_flags(sequences, SamplingFlags())
    sizes = {"num_drafts": DRAFTS, "words": WORDS, "coupled": False}
    return flags, sampling_inputs(Padding(ROWS), sequences, flags, allowed, **sizes)


@pytest.fixture(scope="module")
def run():
    """A draft and a judgement, by a tensor-parallel target. `ran` counts the costly steps taken."""
    ran = Counter()

    def counted(name, function):
        def call(*arguments, **keywords):
            jax.debug.callback(lambda: ran.update([name]))
            return function(*arguments, **keywords)

        return call

    target = SimpleNamespace(
        vocab_size=VOCAB,
        split=SimpleNamespace(tensor=True),
        logits=counted("gather", lambda x: x),
        best_tokens=lambda x: (x.argmax(-1), jax.numpy.isfinite(x).all(-1)),
    )

    @functools.partial(jax.jit, static_argnums=0)
    def program(flags, inputs, logits, drafts, lengths, active):
        known, history = np.full(ROWS, len(TEXT)), jax.numpy.array([[*TEXT, 11, 12]])
        state = init_state(inputs, history, np.zeros(ROWS, int), known, VOCAB)
        sampler = Sampler(inputs, state, known, flags, "reference", active)
        draft = sampler.draft(logits[:, 0], drafts, 0)
        return *draft, sampler.judge(target, logits, drafts, lengths, None)

    def run(options, logits, drafts=0, lengths=DRAFTS, active=True, allowed=None):
        flags, inputs = inputs_for(options, allowed)
        shapes = (ROWS, DRAFTS), ROWS, ROWS
        arrays = map(np.broadcast_to, (drafts, lengths, active), shapes)
        ran.clear()
        results = jax.device_get(program(flags, jax.tree.map(np.asarray, inputs), logits, *arrays))
        jax.effects_barrier()
        return SimpleNamespace(
            draft=results[0], probs=results[1], ran=set(ran), **results[2]._asdict()
        )

    sweep, noisy = distribution.sweep, counted("noise", distribution.sweep)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, step in [
            (truncation, "_search", "search"),
            (truncation, "best_of", "candidates"),
            (Penalties, "apply", "penalties"),
            (GrammarMasks, "apply", "masks"),
        ]:
            patch.setattr(owner, name, counted(step, getattr(owner, name)))
        patch.setattr(distribution, "sweep", lambda *a, **k: (noisy if a[1:] else sweep)(*a, **k))
        run([GREEDY], random_logits())
    return run


def random_logits(spread=6.0, seed=0):
    logits = np.random.default_rng(seed).normal(size=(ROWS, DRAFTS + 1, VOCAB))
    return (spread * logits).astype(np.float32)


def expected_text(logits, params, row):
    """A seed's text: the argmax under JAX's own Gumbel noise, keyed by position."""
    tokens = []
    for step, own in enumerate(logits):
        key = np.array([row, 2**32 - 7 + len(TEXT) + step]).astype(np.uint32)
        noise = jax.random.gumbel(jax.random.wrap_key_data(key, impl="threefry2x32"), (VOCAB,))
        with np.errstate(divide="ignore"):
            scores = np.log(next_probs(own, PROMPT, OUTPUT + tokens, params, [STOP]))
        tokens.append(int((scores + np.array(noise)).argmax()))
    return tokens


OPTIONS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
    top_k=st.sampled_from([-1, 1, 20, 64, 127, 128, 129, 5000, VOCAB + 1]),
    top_p=st.sampled_from([1e-9, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.0, 0.05, 1.0]),
)


@settings(max_examples=20)
@given(st.integers(0, 999), OPTIONS, OPTIONS)
def test_each_row_matches_a_sort(run, seed, first, second):
    logits = random_logits(3, seed)
    texts = np.array([expected_text(logits[0], first, 0), expected_text(logits[1], second, 1)])
    found = run([first, second], logits, texts[:, :-1])
    expected = [next_probs(logits[0, 0], [], [], first), next_probs(logits[1, 0], [], [], second)]
    np.testing.assert_allclose(found.probs, expected, atol=1e-5)
    assert found.accepted.tolist() == [DRAFTS] * ROWS
    np.testing.assert_array_equal([found.draft, found.token], texts.T[[0, -1]])


@pytest.mark.parametrize("ties", [2, 500])
@pytest.mark.parametrize("option", [{"top_k": 2}, {"top_p": 0.6}, {"top_k": 2, "top_p": 0.6}])
def test_ties_with_the_last_kept_token_stay(run, option, ties):
    logits = np.full((ROWS, DRAFTS + 1, VOCAB), -30, np.float32)
    logits[..., 40], logits[..., -ties:] = 0.5, 0
    found = run([SamplingParams(**option)], logits)
    assert np.flatnonzero(found.probs[0]).tolist() == [40, *range(VOCAB - ties, VOCAB)]
    assert found.probs[0].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "spread", "steps"),
    [
        ({"temperature": 0, "top_p": 0.9}, 1, ""),
        ({"temperature": 0, "logprobs": 1}, 1, "gather"),
        ({"temperature": 0, "presence_penalty": 1}, 1, "gather penalties"),
        ({}, 1, "gather noise"),
        ({"top_k": 64}, 1, "gather candidates"),
        ({"top_k": 20, "top_p": 0.8}, 0.01, "gather candidates"),
        ({"top_p": 0.9}, 6, "gather candidates"),
        ({"min_p": 0.01}, 1, "gather candidates noise"),
        ({"top_k": 200}, 6, "gather candidates search noise"),
        ({"top_p": 0.9}, 1, "gather candidates search noise"),
    ],
)
def test_a_batch_takes_only_the_steps_that_it_needs(run, options, spread, steps):
    assert run([GREEDY, SamplingParams(**options)], random_logits(spread)).ran == set(steps.split())


def test_logits_that_mean_nothing_do_not_cause_a_search(run):
    logits, options = random_logits(), [SamplingParams(top_p=0.9)] * ROWS
    logits[0, 2], logits[1] = random_logits(0.01)[0, 2], random_logits(0.01)[1]
    assert "search" not in run(options, logits, lengths=1, active=[True, False]).ran
    assert "search" in run(options, logits, lengths=2, active=[True, False]).ran
    assert "search" in run(options, logits, lengths=1).ran


def test_penalties_count_the_drafts_and_leave_logprobs_alone(run):
    logits = random_logits(0.1)
    logits[..., [6, 8, STOP, 10, 11]] = 4, 4.3, 9, 3.8, 3.1
    options = [
        SamplingParams(temperature=0, frequency_penalty=0.5, min_tokens=5, logprobs=1),
        SamplingParams(temperature=0, repetition_penalty=1.5, logit_bias={STOP: -9, 11: 0.2}),
    ]
    texts = np.array([expected_text(logits[row], options[row], row) for row in range(ROWS)])
    assert texts.tolist() == [[6, 10, STOP], [10, 11, 8]]
    found = run(options, logits, texts[:, :-1])
    assert found.accepted.tolist() == [DRAFTS] * ROWS
    assert found.token.tolist() == texts[:, -1].tolist()
    expected = np.take_along_axis(log_softmax(logits, -1), texts[..., None], -1)[..., 0]
    np.testing.assert_allclose(found.logprobs.chosen, expected, atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_masked_token_is_no_fault_but_an_overflow_is(run, value):
    allowed = np.zeros((ROWS, DRAFTS + 1, WORDS), np.uint32)
    allowed[..., 3] = 1 << 4
    logits = random_logits()
    logits[1, 1, 50] = value
    masked = run([SamplingParams(), GREEDY], logits, 100, allowed=allowed)
    assert (masked.accepted[0], masked.token[0], *masked.draft) == (DRAFTS, 100, 100, 100)
    assert "masks" in masked.ran
    assert "penalties" not in masked.ran
    for found in masked, run([SamplingParams()], logits):
        assert np.argwhere(found.broken).tolist() == [[1, 1]]


def test_a_batch_without_options_sends_only_its_stop_tokens():
    flags, inputs = inputs_for([GREEDY])
    assert [leaf for leaf in jax.tree.leaves(inputs) if not isinstance(leaf, Blank)] == [
        inputs.stop_tokens
    ]
    assert flags == inputs_for([replace(GREEDY, temperature=1.0, logprobs=2, min_tokens=1)])[0]
