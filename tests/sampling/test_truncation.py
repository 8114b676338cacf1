import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from jspec import SamplingParams
from jspec.sampling.state import SamplingTensors
from jspec.sampling.truncation import truncate
from tests.decode.exact import next_probs

_truncate = jax.jit(truncate)


def truncated(logits, *rows):
    columns = (
        np.array([getattr(row, name) for row in rows], dtype)
        for name, dtype in [("temperature", "f"), ("top_k", "i"), ("top_p", "f"), ("min_p", "f")]
    )
    return softmax(_truncate(logits[:, None], SamplingTensors(*columns, None, None))[:, 0], -1)


OPTIONS = st.builds(
    lambda temperature, top_k, top_p, min_p: SamplingParams(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
    ),
    st.floats(0.3, 3),
    st.integers(-1, 60),
    st.sampled_from([1e-9, 0.3, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)


@given(st.integers(0, 999), OPTIONS, OPTIONS)
def test_each_row_matches_a_sort(seed, first, second):
    logits = 3 * np.random.default_rng(seed).normal(size=(2, 50)).astype(np.float32)
    logits[:, 7] = -np.inf
    expected = [next_probs(logits[0], [], [], first), next_probs(logits[1], [], [], second)]
    np.testing.assert_allclose(truncated(logits, first, second), expected, atol=1e-5)


def test_ties_with_the_last_kept_token_stay():
    probs = truncated(np.float32([[2, 1, 1, 0]]), SamplingParams(top_k=2))
    assert (probs[0] > 0).tolist() == [True, True, True, False]
