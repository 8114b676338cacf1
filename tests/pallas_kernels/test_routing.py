import functools

import jax
import numpy as np
import pytest

from jspec.pallas_kernels import Ballot, RoutingRule, route
from jspec.pallas_kernels.routing import reference

KERNELS = ["reference", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
GROUPED = RoutingRule(3, "sigmoid", groups=5, kept_groups=2, gain=2.5)


def best(merits, count):
    return np.argsort(-merits, kind="stable")[:count]


def one_token(logits, corrections, rule):
    """Its experts and their shares, in float64."""
    scores = np.exp(logits.astype(float))
    scores /= scores.sum() if rule.scoring == "softmax" else 1 + scores
    merits = (scores if corrections is None else scores + corrections).reshape(rule.groups, -1)
    kept = best(np.sort(merits)[:, -2:].sum(1), rule.kept_groups)
    merits = np.where(np.isin(range(rule.groups), kept)[:, None], merits, -np.inf)
    experts = best(merits.ravel(), rule.choices)
    return experts, rule.gain * scores[experts] / (scores[experts].sum() if rule.normalise else 1)


def assert_grouped(chosen, groups, held):
    """Tiles hold each expert's choices in order, and only an expert's last tile has padding."""
    members, experts, used = map(np.asarray, groups)
    tile, expected = members.shape[1], []
    for expert in range(held):
        own = np.flatnonzero(chosen == expert)
        own = np.pad(own, (0, -len(own) % tile), constant_values=chosen.size)
        expected += [(expert, list(part)) for part in own.reshape(-1, tile)]
    assert used == len(expected)
    assert list(zip(experts[:used], members[:used].tolist(), strict=True)) == expected
    assert ((experts >= 0) & (experts < held)).all()


@pytest.mark.parametrize(
    ("tokens", "experts", "rule", "first", "held"),
    [
        (1, 8, RoutingRule(2), 0, 8),
        (13, 15, GROUPED, 5, 5),
        (5, 12, RoutingRule(5, "sigmoid", normalise=False), 0, 12),
        (150, 6, RoutingRule(3, normalise=False), 3, 3),  # Each expert fills several tiles.
        (40, 30, GROUPED, 0, 30),
        (520, 4, RoutingRule(1), 2, 2),
    ],
)
@pytest.mark.parametrize("kernels", KERNELS)
def test_routes_are_those_of_each_token_alone(
    monkeypatch, kernels, tokens, experts, rule, first, held
):
    if kernels != "reference":
        monkeypatch.delattr(reference, "choose")
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(tokens, experts)).astype(np.float32)
    logits[1::4] = logits[1::4].round()  # Ties.
    corrections = None
    if rule.scoring == "sigmoid":  # Negative merits must still beat a group that was left out.
        corrections = np.float32(rng.normal(size=experts) / 4 - 1)
    real, sound = np.arange(tokens) % 5 != 3, np.arange(tokens) % 7 != 4
    alone = [one_token(row, corrections, rule) for row in logits]
    expected, expected_shares = map(np.array, zip(*alone, strict=True))
    logits[~sound] = np.nan

    run = jax.jit(functools.partial(route, rule=rule, held=held, kernels=kernels))
    chosen, shares, groups = run(Ballot(logits, corrections, real, np.int32(first)))
    chosen, shares, expected = np.asarray(chosen), np.asarray(shares), expected - first
    expected[~real[:, None] | (expected < 0) | (expected >= held)] = held
    np.testing.assert_array_equal(chosen[sound], expected[sound])
    np.testing.assert_allclose(shares[sound], expected_shares[sound], rtol=1e-5)
    assert np.isnan(shares[~sound]).all()
    assert_grouped(chosen, groups, held)
