import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jspec.pallas_kernels import accept_greedy, accept_sampled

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


@pytest.mark.parametrize("vocab", [5, 4097])
def test_greedy_takes_the_first_of_tied_tokens(kernels, vocab):
    rng = np.random.default_rng(vocab)
    logits = rng.integers(0, 900, (ROWS, DRAFTS + 1, vocab)).astype(np.float32)
    logits[0, :, -1] = 1000  # Alone in the kernel's last stretch.
    drafts = (logits[:, :-1].argmax(-1) + (rng.random((ROWS, DRAFTS)) < 0.3)) % vocab
    lengths = rng.integers(0, DRAFTS + 1, ROWS)
    verdict = jax.jit(functools.partial(accept_greedy, kernels=kernels))(logits, drafts, lengths)
    expected = [match_one(logits[row], drafts[row, : lengths[row]]) for row in range(ROWS)]
    np.testing.assert_array_equal(np.transpose(verdict), expected)
    assert set(verdict.accepted.tolist()) == set(range(DRAFTS + 1))


@pytest.mark.parametrize("rule", ["block", "standard"])
@pytest.mark.parametrize("vocab", [5, 4100])
def test_sampled_follows_the_published_algorithms(kernels, rule, vocab):
    rng = np.random.default_rng(vocab)
    logits = 2 * rng.normal(size=(ROWS, DRAFTS + 1, vocab)).astype(np.float32)
    logits[:, :, 1] = -np.inf
    draft_probs = softmax(logits + rng.normal(size=logits.shape), -1)[:, :-1].astype(np.float32)
    noise, draft_noise = rng.gumbel(size=(2, *logits.shape)).astype(np.float32)
    coupled = np.arange(ROWS) % 4 == 0
    draft_noise[coupled] = noise[coupled]
    drafts = (np.log(draft_probs + 1e-30) + draft_noise[:, :-1]).argmax(-1)
    lengths, uniforms = rng.integers(0, DRAFTS + 1, ROWS), rng.random((ROWS, DRAFTS))

    accept = jax.jit(functools.partial(accept_sampled, rule=rule, kernels=kernels))
    verdict = accept(
        logits, drafts, lengths, noise, draft_probs=draft_probs, uniforms=uniforms, coupled=coupled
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
