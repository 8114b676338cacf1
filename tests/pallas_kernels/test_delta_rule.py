import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jspec.pallas_kernels import (
    DeltaWeights,
    KimiRule,
    MambaRule,
    Recurrence,
    Rule,
    Spans,
    gated_delta_rule,
)
from jspec.pallas_kernels.delta_rule import reference
from jspec.pallas_kernels.delta_rule.problem import DeltaRule
from jspec.pallas_kernels.tuning import XLA
from tests import tiny

KEY_HEADS, HEADS, TAPS, ROWS, SLOTS = 3, 6, 4, 5, 3
KIMI, MAMBA = KimiRule(floor=-5), MambaRule(least_step=0.1, most_step=1.5)


def token_by_token(qkvz, ba, weights, key_dim, stored):
    """A whole sequence, in float64."""
    qkv, z = np.split(qkvz.astype(float), [len(weights.convolution)], 1)
    with np.errstate(over="ignore"):
        qkv, ba = (x.astype(stored).astype(float) for x in (qkv, ba))
    sound = np.isfinite(np.hstack([qkv, ba])).all(1, keepdims=True)
    qkv, ba = np.pad(np.where(sound, qkv, 0), ((TAPS - 1, 0), (0, 0))), np.where(sound, ba, 0)
    state, outputs, rule = np.zeros((HEADS, key_dim, z.shape[1] // HEADS)), [], weights.rule
    rates, gate = np.exp(weights.log_rates)[:, None], expit(z) if rule is KIMI else z * expit(z)
    for t, gates in enumerate(ba):
        mixed = (qkv[t : t + TAPS] * weights.convolution.T).sum(0)
        mixed = (mixed + (weights.offsets if rule is MAMBA else 0)).reshape(KEY_HEADS, -1)
        q, k, v = np.split(mixed * expit(mixed), [key_dim, 2 * key_dim], 1)
        q, k, v = *(x.repeat(HEADS // KEY_HEADS, 0) for x in (q, k)), v.reshape(HEADS, -1)
        a = (gates[-len(weights.rate_biases) :] + weights.rate_biases).reshape(HEADS, -1)
        if rule is MAMBA:
            step = np.logaddexp(0, a).clip(0.1, 1.5)
            state = np.exp(-rates * step)[..., None] * state + k[:, :, None] * (step * v)[:, None]
            output = np.einsum("hk,hkv->hv", q, state) + weights.skips[:, None] * v
            output = (output.ravel() * gate[t]).reshape(KEY_HEADS, -1)
        else:
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
            decays = 5 * expit(rates * a) if rule is KIMI else rates * np.logaddexp(0, a)
            state = np.exp(-decays)[..., None] * state
            error = expit(gates[:HEADS, None]) * (v - np.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * error[:, None]
            output = np.einsum("hk,hkv->hv", q, state) / np.sqrt(key_dim)
        output /= np.sqrt((output**2).mean(1, keepdims=True) + weights.eps)
        outputs.append((output * weights.gains).ravel() * (1 if rule is MAMBA else gate[t]))
    return np.where(sound, np.stack(outputs), np.nan)


def blocks(width, rewind):
    """For each block, the slot, start and count of each sequence. The last slot is never used."""
    a, b = 2 * width + 1, width
    yield [(1, 0, a), (0, 0, b)]
    for rejected, count in (rewind, width), (0, 1), (min(1, rewind), width + 1), (0, width):
        yield [(0, b - (back := min(rewind // 2, width - 1)), width), (1, a - rejected, count)]
        a, b = a - rejected + count, b - back + width
    yield [(1, 0, 1)]  # A new sequence takes the slot.
    yield [(1, 1, width)]


@pytest.mark.parametrize(
    ("rule", "width", "rewind", "key_dim", "value_dim", "stored"),
    [
        (Rule(), 1, 0, 16, 16, np.float32),
        (Rule(), 2, 4, 8, 12, jnp.bfloat16),
        (Rule(), 27, 19, 24, 40, np.float16),
        *(tiny.extended(rule, 27, 19, 24, 40, np.float16) for rule in (KIMI, MAMBA)),
    ],
)
@pytest.mark.parametrize(
    "kernels", ["reference", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
)
def test_matches_the_recurrence_through_rewinds_and_faults(
    monkeypatch, kernels, rule, width, rewind, key_dim, value_dim, stored
):
    if kernels != "reference":
        monkeypatch.delattr(reference, "run")
    rng, channels = np.random.default_rng(0), 2 * KEY_HEADS * key_dim + HEADS * value_dim

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    b_size, a_size = rule.gate_sizes(HEADS, key_dim)
    gates, is_mamba = b_size + a_size, rule is MAMBA
    weights = DeltaWeights(
        convolution=normal(channels, TAPS) / 2,
        log_rates=normal(HEADS),
        rate_biases=normal(a_size),
        gains=(normal(KEY_HEADS, 2 * value_dim) if is_mamba else normal(1, value_dim)) / 2,
        offsets=normal(channels) / 2 if is_mamba else None,
        skips=normal(HEADS) if is_mamba else None,
        rule=rule,
        eps=0.05,
        activation=jax.nn.silu,
    )
    entry = KEY_HEADS, (channels + gates) // KEY_HEADS
    ring = np.full((SLOTS, rewind + TAPS - 1, *entry), np.nan, stored)
    cache = unused = Recurrence(  # As left by the slots' last owners.
        np.full((SLOTS, HEADS, key_dim, value_dim), np.nan, np.float32),
        np.full(SLOTS, 99, np.int32),
        ring.view(np.uint16) if stored == jnp.bfloat16 and kernels != "pallas" else ring,
    )
    run = jax.jit(functools.partial(gated_delta_rule, dtype=jnp.float32, kernels=kernels))
    size = channels + HEADS * value_dim
    texts, faults = [normal(0, size + gates)] * SLOTS, 0
    for turn, sequences in enumerate(blocks(width, rewind)):
        inputs = np.full((ROWS, width, size + gates), np.nan, np.float32)
        rows, expected = [(SLOTS, 0, 0, 0, 0)], np.zeros((ROWS, width, HEADS * value_dim))
        for slot, start, count in sequences:
            new = normal(count, size + gates)
            if (turn, slot) == (0, 0):  # One key over and over, with no decay, is the worst case.
                new[:], new[:, size:] = new[0], np.repeat([4.6, -30], [b_size, a_size])
            if (turn, slot) == (0, 1) and rule is KIMI:  # As fast as it can decay, for a whole row.
                new[:width, -a_size:] = 300
            if (turn, slot) == (1, 0):
                new[-1, 5] = 1e6 if stored == np.float16 else np.inf
            if (turn, slot) == (3, 1):
                new[count // 2, -1] = np.nan
            texts[slot] = np.vstack([texts[slot][:start], new])
            whole = token_by_token(*np.split(texts[slot], [size], 1), weights, key_dim, stored)
            for at in range(0, count, width):
                piece = slice(at, at + width)
                inputs[len(rows), : count - at] = new[piece]
                expected[len(rows), : count - at] = whole[start:][piece]
                rows.append((slot, start + at, len(new[piece]), start, start + count))
        spans = Spans(*np.int32(rows + rows[:1] * (ROWS - len(rows))).T)
        outputs, cache = run(*np.split(inputs, [size], 2), weights, cache, spans)
        np.testing.assert_allclose(outputs, expected, atol=2e-5)
        faults += np.isnan(expected).all(2).sum()
    assert faults == 2
    for after, before in zip(cache[:3], unused[:3], strict=True):
        assert np.asarray(after[-1]).tobytes() == before[-1].tobytes()


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param("interpret", marks=pytest.mark.slow),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
)
def test_the_other_candidates_match_the_reference(kernels):
    problem = DeltaRule(kernels, "float32", 1, 2, 16, 80, rows=2, tokens=16)
    inputs, (_, *others) = jax.jit(problem.example)(jax.random.key(0)), problem.candidates()
    expected, *results = (
        jax.tree.leaves(jax.jit(functools.partial(problem.run, candidate))(*inputs))
        for candidate in (XLA, *others)
    )
    for result in results:
        for actual, wanted in zip(result, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-5, equal_nan=False)
