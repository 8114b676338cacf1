"""The controller alone, against made-up costs and acceptance."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec.api.config import EngineConfig
from jspec.engine.draft_control import Budget, Conditions, DraftControl
from jspec.engine.round_costs import RoundCosts
from jspec.plan import make_plan

LENGTHS = (0, 2, 4)
SAVE = RoundCosts.save  # Before tests turn it off.
CHAINS = tuple(map(Budget, LENGTHS))


class Machine:
    """A round takes `1 + slope * drafts` tenths of a second, give or take 10%."""

    def __init__(self, slope, rows=1, seed=0, unread=0, ratios=None):
        self.slope, self.rows, self.unread = slope, rows, unread
        self.control, self.rng = DraftControl(4, 0.15, ratios), np.random.default_rng(seed)

    def cost(self, drafts):
        return 0.1 * (1 + self.slope * drafts)

    def speeds(self, rate):
        return [sum(rate**i for i in range(k + 1)) / self.cost(k) for k in LENGTHS]

    def run(self, rate, rounds):
        """Tokens per row and second, and each round's length."""
        tokens, seconds, lengths = 0, 0, []
        for _ in range(rounds):
            choice = self.control.choose(Conditions(self.rows), CHAINS, 1.0, self.unread)
            counts = np.minimum(self.rng.geometric(1 - rate, (1, self.rows)), choice.drafts + 1)
            taken = self.cost(choice.drafts) * self.rng.uniform(0.9, 1.1)
            reading = 0.0005 * self.unread * bool(choice.drafts)
            self.unread *= not choice.drafts
            self.control.count(choice.budget, counts, counts > 0)
            self.control.time(choice, counts, taken, reading)
            tokens, seconds = tokens + counts.mean(), seconds + taken + reading
            lengths.append(choice.drafts)
        return tokens / seconds, lengths


@settings(max_examples=25)
@given(st.floats(0, 0.95), st.floats(0.02, 1.2), st.sampled_from([1, 32]), st.integers(0, 99))
def test_it_is_never_much_slower_than_plain_or_than_the_best_length(rate, slope, rows, seed):
    machine = Machine(slope, rows, seed=seed)
    speed, _ = machine.run(rate, 1500)
    assert speed > 0.95 * machine.speeds(rate)[0]
    assert speed > 0.9 * max(machine.speeds(rate))


@pytest.mark.parametrize("rows", [1, 32])
def test_it_falls_to_zero_and_comes_back(rows):
    machine = Machine(0.25, rows)
    for rate, best in ((0.9, 4), (0, 0), (0.9, 4)):
        _, lengths = machine.run(rate, 400)
        assert lengths[200:].count(best) > 180


def test_a_new_drafter_starts_at_its_longest_only_where_width_is_free():
    assert DraftControl(128, 0.15).likely(16, CHAINS).drafts == 4
    assert [Machine(0.25, rows).run(0.9, 1)[1] for rows in (1, 4, 16)] == [[2], [2], [0]]


@pytest.mark.parametrize(
    ("rows", "most", "predicted"), [(1, 16, False), (4, 32, False), (4, 5, True), (16, 5, True)]
)
def test_a_small_batch_or_a_prediction_is_tried_however_long_its_drafts(rows, most, predicted):
    budgets = Budget(0), Budget(most)
    choice = DraftControl(4, 0.15).choose(Conditions(rows), budgets, 1.0, predicted=predicted)
    assert choice.drafts == most


@pytest.mark.parametrize("rounds", [60, 120, 500])
def test_a_short_job_does_not_pay_for_the_drafter_to_read_its_prompts(rounds):
    machine = Machine(0.8, rows=16, unread=1500)
    assert machine.run(0.5, rounds)[0] > 0.97 * machine.speeds(0.5)[0]


def test_a_long_job_wakes_the_drafter_all_the_same():
    assert Machine(0.25, rows=16, unread=1500).run(0.9, 1000)[1][-100:].count(4) > 90


def test_a_drafter_that_costs_more_than_it_could_gain_is_dropped_after_one_round():
    lengths = Machine(2).run(0.95, 40)[1]
    assert lengths[0] == 2 and lengths[1:].count(0) > 36


def test_rounds_that_shared_the_cpu_with_the_compiler_are_not_held_against_a_length():
    machine, busy, counts = Machine(0.25), Conditions(1, compiling=True), np.full((1, 1), 4)
    for _ in range(3):
        machine.control.time(machine.control.choose(busy, CHAINS[-1:], 1.0), counts, 100, 0)
    assert machine.run(0.99, 30)[1][10:].count(4) > 17


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("node_cost", "second_choices"), [(0.002, 0.6), (0.002, 0), (0.1, 0.6)])
def test_trees_run_only_where_they_are_faster(node_cost, second_choices, seed):
    """A tree saves that share of the drafts that a chain would miss, or half of it if small."""
    rng, control = np.random.default_rng(seed), DraftControl(128, 0.15)
    budgets, tokens, seconds, trees = (*CHAINS, Budget(4, 15), Budget(4, 31)), 0, 0, 0

    def rate(budget):
        return 0.6 + 0.4 * second_choices * budget.nodes / 31

    def cost(budget):
        return 0.1 * (1 + 0.05 * budget.drafts + node_cost * budget.size)

    def speed(budget):
        return sum(rate(budget) ** i for i in range(budget.drafts + 1)) / cost(budget)

    for _ in range(2000):
        choice, luck = control.choose(Conditions(1), budgets, 1.0), rng.random((1, 1, 4))
        budget = choice.budget
        first, accepted = (
            np.cumprod(luck[..., : budget.drafts] < p, -1).sum(-1) for p in (0.6, rate(budget))
        )
        trunks = np.stack([first, first * 0 + 4]) if budget.nodes else None
        control.count(budget, accepted + 1, accepted >= 0, trunks)
        control.time(choice, accepted + 1, cost(budget), 0)
        tokens, seconds = tokens + accepted.item() + 1, seconds + cost(budget)
        trees += bool(budget.nodes)
    assert tokens / seconds > max(0.95 * max(map(speed, CHAINS)), 0.9 * max(map(speed, budgets)))
    assert (trees > 1000) == (max(budgets, key=speed).nodes > 0)


@pytest.mark.parametrize(("slope", "first"), [(0.1, 4), (2, 0)])
def test_the_next_process_starts_from_what_rounds_cost(target, tmp_path, monkeypatch, slope, first):
    monkeypatch.setattr("jspec.engine.round_costs.cache_folder", lambda: str(tmp_path))
    plan = make_plan(EngineConfig.from_keywords({"model": target}))
    costs = RoundCosts(plan, "set-up")
    assert set(Machine(slope, ratios=costs.ratios).run(0.9, 20)[1]) >= {0, 4}
    SAVE(costs)
    costs._writer.join()
    assert not RoundCosts(plan, "another").ratios

    later = Machine(slope, ratios=RoundCosts(plan, "set-up").ratios)
    assert later.control.may_pay(1, Budget(4)) == bool(first)
    assert later.run(0.9, 8)[1] == [first] * 8
    later.slope = 0.1  # A stale guess is put right.
    assert later.run(0.9, 1500)[1][-100:].count(4) > 90
    assert later.control.may_pay(1, Budget(4))

    for damaged in "", "[[1, 4, 0, NaN]]", '{"rows": 1}':
        Path(costs.url).write_text(damaged)
        assert not RoundCosts(plan, "set-up").ratios


def test_a_new_drafter_is_tried_at_once_though_plain_decoding_was_ready_first():
    control, one = DraftControl(4, 0.5), np.ones((1, 1), int)
    control.time(control.choose(Conditions(1), CHAINS[:1], 1.0), one, 0.1, 0)
    trial = control.choose(Conditions(1), CHAINS, 1.0)
    assert (trial.drafts, trial.probe_rounds) == (2, 1)
    control.time(trial, one, 0.9, 0)
    assert control.choose(Conditions(1), CHAINS, 1.0).drafts == 0


def test_a_drafter_that_would_lose_even_if_always_right_is_seldom_tried_again():
    hopeless, unlucky = Machine(2), Machine(0.5)
    tries = [np.count_nonzero(m.run(0, 4000)[1][1000:]) for m in (hopeless, unlucky)]
    assert 0 < tries[0] < 8 and tries[1] > 25


@pytest.mark.parametrize(("rate", "pays"), [(0.6, False), (0.98, True)])
def test_a_longer_chain_is_worth_compiling_once_the_shorter_shows_that_it_would_win(rate, pays):
    control, rng = DraftControl(4, 0.15, ratios := {}), np.random.default_rng(0)
    assert not control.may_pay(1, Budget(4), Budget(2))
    ratios[1, Budget(2)] = 1.4
    counts = np.minimum(rng.geometric(1 - rate, (16, 16)), 3)
    control.count(Budget(2), counts, counts > 0)
    assert control.may_pay(1, Budget(4), Budget(2)) == pays
