"""Looked-up drafts, alone and mixed with sampled ones, against exact probabilities."""

import functools

import jax
import pytest

from jspec import SamplingParams
from jspec.drafters import takeover
from tests import tiny
from tests.decode import test_distribution as distribution
from tests.decode.test_distribution import LEVEL, exact, p_value, sabotage  # noqa: F401

MIXED = {"prompt_lookup_min": 2, "prompt_lookup_max": 3}


@pytest.fixture
def predict(monkeypatch):
    params = functools.partial(SamplingParams, prediction=[3, 1, 4, 2, 2, 1, 3])
    return functools.partial(monkeypatch.setattr, distribution, "SamplingParams", params)


@pytest.mark.parametrize(
    ("options", "predicted"),
    [
        pytest.param(MIXED, True, id="prediction-ngram-and-model"),
        pytest.param({"model": "suffix"}, False, id="suffix", marks=pytest.mark.slow),
        tiny.slow({"model": "ngram"}, True),
        tiny.slow(MIXED | {"rejection_sample_method": "standard"}, False),
    ],
)
def test_sequences_follow_the_targets_distribution(p_value, predict, options, predicted):  # noqa: F811
    if predicted:
        predict()
    assert p_value(**options) > LEVEL


@pytest.mark.slow
def test_it_notices_looked_up_drafts_that_are_not_taken_as_certain(p_value, sabotage):  # noqa: F811
    one_hot = jax.nn.one_hot
    sabotage(takeover.jax.nn, "one_hot", lambda *a, **k: 0.5 * one_hot(*a, **k) + 0.1)
    assert p_value(**MIXED) < LEVEL**2
