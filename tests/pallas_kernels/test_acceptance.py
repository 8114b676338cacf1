import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jspec.pallas_kernels.acceptance import (
    Distribution,
    Keys,
    Shaping,
    accept_matching,
    accept_sampled,
    find_peaks,
)
from jspec.pallas_kernels.acceptance.passes import Sweep
from jspec.pallas_kernels.tuning import XLA

pytestmark = pytest.mark.usefixtures("no_fallback")

ROWS, DRAFTS = 40, 3


def verify_one(logits, drafts, noise, draft_probs, uniforms, rule):
    """The papers' algorithms as plain loops, for one row and just the drafts that count."""
    target_probs = softmax(logits.astype(np.float64), -1)
    weight, accepted, spare = 1.0, 0, []
    for i in range(len(drafts) + 1):
        subtracted = draft_probs[i] if i < len(drafts) else 0
        spare.append(np.maximum(weight * target_probs[i] - subtracted, 0))
        if (
            rule == "block"
            and i
            and uniforms[i - 1] < spare[i].sum() / (spare[i].sum() + 1 - weight)
        ):
            accepted = i
        if i < len(drafts):
            ratio = target_probs[i, drafts[i]] / draft_probs[i, drafts[i]]
            if rule == "block":
                weight = min(1, weight * ratio)
            elif accepted == i and uniforms[i] < ratio:
                accepted += 1
    with np.errstate(divide="ignore"):
        return accepted, np.argmax(np.log(spare[accepted]) + noise[accepted])


def match_one(scores, drafts):
    choices = scores.argmax(-1)
    accepted = next((i for i, draft in enumerate(drafts) if draft != choices[i]), len(drafts))
    return accepted, choices[accepted]


def gumbel(keys, vocab):
    """JAX's own, for the whole vocabulary."""
    keys = jax.random.wrap_key_data(np.stack(keys, -1), impl="threefry2x32")
    return np.array(jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (vocab,))))(keys))


@pytest.mark.parametrize("vocab", [5, 4097])
def test_greedy_takes_the_first_of_tied_tokens(kernels, vocab):
    rng = np.random.default_rng(vocab)
    logits = rng.integers(0, 900, (ROWS, DRAFTS + 1, vocab)).astype(np.float32)
    logits[0, :, -1] = 1000  # Alone in the kernel's last stretch.
    logits[1, :3, 2], logits[2, 0, -1] = (np.nan, np.inf, -np.inf), np.nan
    drafts = (logits[:, :-1].argmax(-1) + (rng.random((ROWS, DRAFTS)) < 0.3)) % vocab
    lengths = rng.integers(0, DRAFTS + 1, ROWS)
    peaks = jax.jit(functools.partial(find_peaks, kernels=kernels))(logits)
    np.testing.assert_array_equal(peaks.finite, np.isfinite(logits).all(-1))
    np.testing.assert_array_equal(peaks.logit, np.where(np.isnan(logits), np.inf, logits).max(-1))

    verdict = jax.jit(accept_matching)(peaks.token, drafts, lengths)
    expected = [match_one(logits[row], drafts[row, : lengths[row]]) for row in range(ROWS)]
    np.testing.assert_array_equal(np.transpose(verdict), expected)
    assert set(verdict.accepted.tolist()) == set(range(DRAFTS + 1))


@pytest.mark.parametrize("rule", ["block", "standard"])
@pytest.mark.parametrize("vocab", [5, 4100])
def test_sampled_follows_the_published_algorithms(kernels, rule, vocab):
    """A third of the positions keep three tokens, and are judged by their candidates alone."""
    rng = np.random.default_rng(vocab)
    raw = 3 * rng.normal(size=(ROWS, DRAFTS + 1, vocab)).astype(np.float32)
    raw[:, :, 1] = -np.inf
    ordered, wide = np.sort(raw), rng.random(raw.shape[:2]) < 2 / 3
    floor = np.where(wide, ordered[..., vocab // 4], ordered[..., -3])
    shaping = Shaping(ordered[..., -1], np.full_like(floor, 1.5), floor)
    target = Distribution(raw, shaping, raw.argsort()[..., -4:], wide)
    logits = np.where(raw >= floor[..., None], raw / 1.5, -np.inf)

    draft_probs = softmax(logits + rng.normal(size=logits.shape), -1)[:, :-1].astype(np.float32)
    keys = Keys(*rng.integers(2**32, size=(2, *wide.shape), dtype=np.uint32))
    noise, draft_noise = gumbel(keys, vocab), rng.gumbel(size=logits.shape)
    coupled = np.arange(ROWS) % 4 == 0
    draft_noise[coupled] = noise[coupled]
    drafts = (np.log(draft_probs + 1e-30) + draft_noise[:, :-1]).argmax(-1)
    lengths, uniforms = rng.integers(0, DRAFTS + 1, ROWS), rng.random((ROWS, DRAFTS))

    accept = jax.jit(functools.partial(accept_sampled, rule=rule, kernels=kernels))
    verdict = accept(
        target, drafts, lengths, keys, draft_probs=draft_probs, uniforms=uniforms, coupled=coupled
    )
    expected = [
        match_one(logits[i] + noise[i], drafts[i, :n])
        if coupled[i]
        else verify_one(logits[i], drafts[i, :n], noise[i], draft_probs[i], uniforms[i], rule)
        for i, n in enumerate(lengths)
    ]
    np.testing.assert_array_equal(np.transpose(verdict), expected)
    assert (verdict.accepted < lengths).any()
    assert (verdict.accepted == DRAFTS).any()


@pytest.mark.slow
def test_every_candidate_agrees_with_the_reference(kernels, monkeypatch):
    if kernels == "reference":
        pytest.skip("it has no candidates")
    monkeypatch.undo()
    problem = Sweep(kernels, vocab=16500, positions=4, noisy=True, residual=True)
    inputs, run = (
        jax.jit(problem.example)(jax.random.key(0)),
        jax.jit(problem.run, static_argnums=0),
    )
    expected = run(XLA, *inputs)
    for candidate in problem.candidates():
        np.testing.assert_allclose(run(candidate, *inputs), expected, rtol=1e-5)
