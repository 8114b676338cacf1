"""Looked-up drafts, alone and mixed with sampled ones, against exact probabilities."""

import functools

import pytest

from jspec import SamplingParams
from tests.decode import test_distribution as distribution
from tests.decode.test_distribution import LEVEL, exact, p_value  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.extended
def test_suffix_drafts_keep_the_distribution(p_value):  # noqa: F811
    keys = {"suffix_decoding_max_tree_depth": 3, "suffix_decoding_corpus_tokens": 500}
    assert p_value(model="suffix", **keys) > LEVEL


def test_predicted_looked_up_and_sampled_drafts_in_one_batch(p_value, monkeypatch):  # noqa: F811
    params = functools.partial(SamplingParams, prediction=[3, 1, 4, 2, 2, 1, 3])
    monkeypatch.setattr(distribution, "SamplingParams", params)
    assert p_value(prompt_lookup_min=2, prompt_lookup_max=3) > LEVEL
