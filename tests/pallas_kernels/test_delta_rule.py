import functools

import jax
import numpy as np
import pytest

from jspec.pallas_kernels import DeltaInputs, delta_rule


def token_by_token(state, inputs, kept):
    """One row in float64."""
    queries, keys, values, log_decays, strengths = (part.astype(float) for part in inputs)
    queries, keys = (part.repeat(len(values) // len(keys), 0) for part in (queries, keys))
    outputs, states = [], [state]
    for t in range(values.shape[1]):
        state = np.exp(log_decays[:, t, None, None]) * state
        error = strengths[:, t, None] * (values[:, t] - np.einsum("hk,hkv->hv", keys[:, t], state))
        state = state + keys[:, t, :, None] * error[:, None]
        outputs.append(np.einsum("hk,hkv->hv", queries[:, t], state))
        states.append(state)
    return np.stack(outputs, 1), states[kept]


@pytest.mark.parametrize(("tokens", "key_dim", "value_dim"), [(1, 16, 16), (39, 24, 40)])
@pytest.mark.parametrize(
    "kernels", ["reference", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
)
def test_matches_the_recurrence(kernels, tokens, key_dim, value_dim):
    rng = np.random.default_rng(0)
    slots, fresh = np.int32([2, 2, 0, 3, 1, 4]), np.array([1, 0, 0, 0, 0, 0], bool)
    kept = np.int32([tokens, -(-tokens // 2), 1, 0, tokens, 0])
    queries, keys = rng.normal(size=(2, 6, 2, tokens, key_dim))
    keys[4] = keys[4, :, :1]  # One key over and over, with no decay, is the worst conditioned.
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    decays, strengths = -rng.exponential(size=(6, 4, tokens)), rng.random((6, 4, tokens))
    decays[4], strengths[4] = 0, 0.99
    values = rng.normal(size=(6, 4, tokens, value_dim))
    inputs = DeltaInputs(*map(np.float32, (queries / 4, keys, values, decays, strengths)))
    states = rng.normal(size=(4, 4, key_dim, value_dim)).astype(np.float32)
    states[2] = np.nan  # Left by the slot's last owner.

    run = jax.jit(functools.partial(delta_rule, kernels=kernels))
    outputs, new_states = run(states, inputs, slots, fresh, kept)
    expected = states.astype(float)
    for row in np.flatnonzero(kept):
        before = np.zeros_like(expected[0]) if fresh[row] else expected[slots[row]]
        output, expected[slots[row]] = token_by_token(before, [x[row] for x in inputs], kept[row])
        np.testing.assert_allclose(outputs[row], output, atol=2e-5)
    np.testing.assert_allclose(new_states, expected, atol=2e-5)
