import numpy as np
import pytest

from jspec.sampling.logprobs import logprobs_of
from jspec.sampling.state import MAX_LOGPROBS


@pytest.mark.parametrize("vocab", [300, 4096, 5003])
def test_the_best_are_those_of_a_stable_sort(vocab):
    logits = np.random.default_rng(vocab).integers(500, size=(2, 3, vocab)).astype(np.float32)
    logits[0, 0, -30:] = 600 + np.arange(30)  # All in the last block, which may be short.
    *_, top_tokens = logprobs_of(np.zeros((2, 3), np.int32), logits)
    expected = np.argsort(-logits, kind="stable")[..., :MAX_LOGPROBS]
    np.testing.assert_array_equal(top_tokens, expected)
