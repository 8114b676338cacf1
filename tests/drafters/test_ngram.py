import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jspec import DraftContext
from jspec.drafters.ngram import NgramDrafter
from tests import tiny


def look_up(text, shortest, longest):
    for size in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return list(itertools.islice(itertools.cycle(text[end:]), 4))
    return []


@functools.partial(jax.jit, static_argnums=(2, 3))
def propose(history, lengths, shortest, longest):
    known = {"num_drafts": 4, "slots": np.array([1, 0]), "lengths": lengths, "_history": history}
    context = DraftContext(target=None, limits=None, _sampler=None, _pages=None, **known)
    return NgramDrafter(shortest, longest).propose(None, context)[0]


@pytest.mark.parametrize(("limit", "shortest", "longest"), [(12, 1, 3), (5000, 2, 6)])
@given(seed=st.integers(0, 999), vocab=st.integers(2, 60))
def test_matches_a_plain_search(limit, shortest, longest, seed, vocab):
    rng = np.random.default_rng(seed)
    history, lengths = rng.integers(0, vocab, (2, limit)), rng.integers(1, limit + 1, 2)
    proposal = propose(history, lengths, shortest, longest)
    for row, slot in enumerate([1, 0]):
        expected = look_up(history[slot, : lengths[row]].tolist(), shortest, longest)
        assert proposal.tokens[row, : proposal.lengths[row]].tolist() == expected


def test_repetition_is_drafted_and_accepted(make_llm, plain):
    params = tiny.params(40, logit_bias={5: 20, 6: 20})
    llm = make_llm("ngram", speculative={"prompt_lookup_min": 1, "prompt_lookup_max": 3})
    output = tiny.run_one(llm, [9, 5, 6], params)
    assert output.token_ids == tiny.run_one(plain, [9, 5, 6], params).token_ids
    assert output.speculation.accepted > 5
