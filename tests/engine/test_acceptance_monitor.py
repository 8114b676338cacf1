"""Acceptance by position, and the warning when it collapses."""

import pytest

from jspec import Speculation
from tests import tiny
from tests.scripted import Scripted

PROMPT = tiny.prompt(9)


def test_acceptance_by_position(make_llm, oracle, capsys, caplog):
    drafter = Scripted(PROMPT + oracle.greedy(PROMPT, 30), (3, -1, 0, 4, 1))
    output = tiny.run_one(make_llm(drafter, disable_log_stats=False), PROMPT, tiny.params(14))
    counted = output.speculation
    assert counted == Speculation(6, 13, 8)  # The first round has no drafts, and the last one.
    assert counted.drafted_by_position == (4, 3, 3, 3)
    assert counted.acceptance_by_position == pytest.approx((3 / 4, 2 / 3, 2 / 3, 1 / 3))
    assert "by position: 75% 67% 67% 33%" in capsys.readouterr().err
    assert not caplog.text


def test_a_collapse_after_a_good_start_gets_one_warning(make_llm, oracle, caplog):
    llm = make_llm(Scripted(PROMPT + oracle.greedy(PROMPT, 60), (1,)))
    tiny.run(llm, [PROMPT] * 8, tiny.params(60))
    assert not caplog.text
    tiny.run(llm, [tiny.prompt(8)] * 8, tiny.params(60))
    assert caplog.text.count("of the drafter's first drafts were accepted") == 1
    assert "Likely causes" in caplog.text


def test_lookup_that_finds_nothing_useful_is_no_fault(make_llm, caplog):
    llm = make_llm("ngram", speculative={"prompt_lookup_min": 1})
    outputs = tiny.run(llm, [tiny.prompt(60)] * 40, tiny.params(30, temperature=9))
    total = sum((output.speculation for output in outputs), Speculation())
    assert total.drafted_by_position[0] > 128 and total.acceptance_by_position[0] < 0.1
    assert not caplog.text
