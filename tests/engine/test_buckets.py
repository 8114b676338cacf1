"""Which programs are chosen, with nothing compiled."""

from types import SimpleNamespace

import numpy as np
import pytest

from jspec.api.config import EngineConfig
from jspec.decode.prefill import prefill
from jspec.engine.buckets import Buckets
from jspec.engine.request import make_sequences
from jspec.plan import make_plan
from jspec.scheduler.scheduler import Scheduler
from jspec.text.prompts import Prompt
from tests import tiny

pytestmark = [pytest.mark.adaptive, pytest.mark.as_shipped]


@pytest.fixture
def make(target, sibling):
    def make(price=0, seed=0, **keys):
        keys = {"model": sibling, "num_speculative_tokens": 4, **keys}
        plan = make_plan(
            EngineConfig.from_keywords({"model": target, "seed": seed, "speculative_config": keys})
        )
        started = {}
        compiler = SimpleNamespace(started=started, price=lambda p: price * (p not in started))
        return plan, Buckets(plan, compiler), started

    return make


def batch(plan, size, length=5, **options):
    prompt, params = Prompt(None, [3] * length), tiny.params(2, n=size, **options)
    return make_sequences(prompt, params, plan, np.random.default_rng(0))


def lengths(plan, shapes, size, **options):
    programs = shapes.all_programs(batch(plan, 1, **options), [size])
    return [p.settings.num_drafts for p in programs if p.function.__name__ == "burst"]


@pytest.mark.parametrize(
    ("keys", "size", "options", "expected"),
    [
        ({}, 1, {"temperature": 1}, [0, 2, 4]),
        ({"adaptive": False}, 1, {}, [4]),
        ({}, 1, {"speculate": False}, [0]),
        ({"disable_by_batch_size": 8}, 7, {}, [0, 2, 4]),
        ({"disable_by_batch_size": 8}, 8, {}, [0]),
        ({"num_speculative_tokens_per_batch_size": [[3, 9, 1]], "adaptive": False}, 9, {}, [1]),
        # A named rule is kept, and the text that the engine's seed gives must still repeat.
        ({"rejection_sample_method": "block"}, 1, {"temperature": 1}, [4]),
        ({"rejection_sample_method": "block", "seed": None}, 1, {"temperature": 1}, [0, 2, 4]),
    ],
)
def test_the_lengths_to_choose_from(make, keys, size, options, expected):
    plan, shapes, _ = make(**keys)
    assert lengths(plan, shapes, size, **options) == expected


def test_a_draining_batch_keeps_its_program_until_another_would_have_paid(make):
    plan, shapes, started = make(price=6)
    started[shapes.for_burst([batch(plan, 7)]).program] = None
    rows = []
    for _ in range(10):
        shape = shapes.for_burst([batch(plan, 2)]).shape
        shapes.record(shape, 1)
        rows.append(shape.program.rows)
    assert rows == [8] * 8 + [2] * 2
    assert shapes.for_burst([batch(plan, 9)]).program.rows == 16


@pytest.mark.parametrize("seed", range(20))
def test_under_a_quarter_of_prefill_is_padding(make, seed):
    (plan, shapes, _), rng = make(), np.random.default_rng(seed)
    memory = plan.memory
    scheduler = Scheduler(memory.layout, memory.max_prefill_tokens, 4, 0, 0, memory.chunk_width)
    for length in rng.integers(10, 120, rng.integers(8, 33)):
        scheduler.waiting += batch(plan, 1, length)
    scheduler.admit()
    real = computed = 0
    while count := scheduler.count_chunks():
        rows = shapes.for_pass(prefill, count).program.rows
        computed += rows * memory.chunk_width
        for sequence, _, size in scheduler.next_chunks(rows):
            sequence.num_computed_tokens, real = sequence.num_computed_tokens + size, real + size
    assert real > 0.75 * computed
