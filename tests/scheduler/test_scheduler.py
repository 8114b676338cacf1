"""Page accounting under random arrivals, cancellations and preemptions, with no device."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jspec.layers import CacheLayout
from jspec.plan.memory import window_pages
from jspec.scheduler.batch import Capacity
from jspec.scheduler.scheduler import Scheduler
from jspec.scheduler.sequence import Sequence


def prefill_ends(batch):
    for sequence in batch.rows[len(batch.decoding) :]:
        sequence.num_computed_tokens -= 1
        sequence.append(1)


def simulate(seed, page_size, num_slots, num_drafts, budget, window=0, reuse=None):
    rng = np.random.default_rng(seed)
    windows = num_slots * window_pages(window, num_drafts, page_size) + -(-budget // page_size)
    layout = CacheLayout(-(-60 // page_size), page_size, num_slots, windows if window else 0)
    reuse = "snapshots" if reuse and window else reuse
    scheduler, everyone = Scheduler(layout, budget, num_drafts, window, reuse=reuse), []
    written = {}  # For each place in each pool, the text that its content depends on.
    states = {}  # Likewise for each slot's recurrent state.
    pools = {"pages": 60, **({"window_pages": window} if window else {})}  # And how far it sees.

    def place(pool, sequence, position):
        page = getattr(sequence, pool)[position // page_size]
        assert page >= 0
        return pool, page, position % page_size

    def text(sequence, length):
        return (sequence.tokens + [1] * length)[:length]

    def write(sequence, start, count, kept):
        for pool, reach in pools.items():
            for p in range(max(start - reach, 0), start):
                assert written[place(pool, sequence, p)] == text(sequence, p + 2)
            for p in range(start, start + count):
                right = p < start + kept
                written[place(pool, sequence, p)] = right and text(sequence, p + 2)
        if start and reuse != "pages":
            assert states[sequence.slot] == text(sequence, start)
        states[sequence.slot] = text(sequence, start + kept)

    def copy_slots():
        while scheduler.copies:
            source, slot = scheduler.copies.pop(0)
            states[slot] = states[source]

    def launch(rows, rounds):
        """The device goes on from where it is, which the host learns later."""
        counts = {}
        for sequence in rows:
            start = length = lengths[sequence] if sequence.ahead else len(sequence.tokens)
            for _ in range(rounds):
                if width := min(num_drafts + 1, sequence.max_length - length):
                    kept = int(rng.integers(1, width + 1))
                    write(sequence, length - 1, width, kept)
                    length += kept
            lengths[sequence], counts[sequence] = length, length - start
            sequence.ahead += rounds * (num_drafts + 1)
        return counts

    lengths, events = {}, Counter()
    for step in range(5000):
        if step < 40 and rng.random() < 0.5:
            length = int(rng.integers(1, 40))
            limit = int(rng.integers(length + 1, 61))
            tokens = (rng.random(length) > 0.04).astype(int).tolist()  # Many begin alike.
            everyone.append(Sequence(tokens=tokens, prompt_length=length, max_length=limit))
            scheduler.waiting.append(everyone[-1])
        scheduler.admit()
        copy_slots()
        # Any program may be the one that is ready: with too few rows or tokens, or no prefill.
        tokens, width = int(rng.integers(0, 2 * budget + 1)), int(rng.integers(1, 33))
        capacity = Capacity(int(rng.integers(1, num_slots + 1)), num_drafts, tokens, 4, width)
        batch, rounds = scheduler.schedule(scheduler.decoding(), capacity, int(rng.integers(1, 17)))
        rows, prefilled = batch.decoding, sum(chunk.size for chunk in batch.chunks)
        assert len(batch.rows) <= capacity.rows and len(batch.chunks) <= 4 and prefilled <= budget
        assert not tokens or prefilled + len(rows) * (num_drafts + 1) <= tokens
        events["packed"] += bool(rows and prefilled)
        flights = [launch(rows, rounds)]
        for sequence, start, size in batch.chunks:
            assert start == sequence.num_computed_tokens and rounds == 1
            write(sequence, start, size, size)
            sequence.num_computed_tokens += size
        prefill_ends(batch)
        scheduler.make_snapshots()
        copy_slots()
        while flights:
            rows = scheduler.most_overdue(scheduler.decoding(), capacity)
            if not prefilled and rng.random() < 0.6 and scheduler.reserve_ahead(rows, rounds):
                flights.append(launch(rows, rounds))
                events["overlaps"] += bool(rows)
            scheduler.check()
            if everyone and rng.random() < 0.1:  # While bursts are in flight.
                everyone[rng.integers(len(everyone))].finish("abort")
            for sequence, count in flights.pop(0).items():
                for _ in range(count):
                    if not sequence.finished:
                        sequence.append(1)
                sequence.ahead -= rounds * (num_drafts + 1)
            scheduler.free_finished()
            scheduler.check()
        if step >= 40 and all(sequence.finished for sequence in everyone):
            assert len(scheduler.pool.free) == layout.num_pages
            assert not scheduler.waiting
            reused = sum(sequence.reused for sequence in everyone)
            return scheduler.preemptions, events["overlaps"], events["packed"], reused
    raise AssertionError("The scheduler stopped making progress.")


@given(
    st.integers(0, 9999),
    st.integers(1, 17),
    st.integers(1, 9),
    st.integers(0, 7),
    st.integers(1, 99),
    st.sampled_from([0, 0, 1, 7, 20]),
    st.sampled_from([None, "pages", "snapshots"]),
)
def test_no_page_is_lost_or_read_with_the_wrong_content(
    seed, page, slots, k, budget, window, reuse
):
    simulate(seed, page, slots, k, budget, window, reuse)


@pytest.mark.parametrize(("window", "reuse"), [(0, "pages"), (0, "snapshots"), (7, "snapshots")])
def test_the_simulation_does_preempt_overlap_and_reuse(window, reuse):
    counts = [simulate(seed, 2, 6, 4, 8, window, reuse) for seed in range(20)]
    assert np.sum(counts, axis=0).min() > 0


def test_a_full_queue_keeps_the_snapshot_that_it_shares():
    scheduler = Scheduler(CacheLayout(400, 4, 8), 512, 0, reuse="snapshots")
    prompts = [[0] * 50 + [n] * 20 for n in range(1, 101)]
    everyone = [Sequence(tokens=prompt, prompt_length=70, max_length=72) for prompt in prompts]
    scheduler.waiting += everyone
    while scheduler.admit() or scheduler.running:
        batch, _ = scheduler.schedule([], Capacity(8, 0, 512, 16, 32), 1)
        for sequence, _, size in batch.chunks:
            sequence.num_computed_tokens += size
        prefill_ends(batch)
        scheduler.make_snapshots()
        if not scheduler.can_admit() and (ready := [s for s in scheduler.running if s.prefilled]):
            ready[0].append(1)
        scheduler.free_finished()
        scheduler.check()
    assert [sequence.reused for sequence in everyone] == [0, 0] + [48] * 98


def test_a_sequence_starts_again_if_the_one_that_promised_its_pages_leaves():
    scheduler = Scheduler(CacheLayout(20, 4, 2), 8, 0, reuse="pages")
    first, second = (Sequence(tokens=[*range(19)], prompt_length=19, max_length=30) for _ in "ab")
    scheduler.waiting += first, second
    scheduler.admit()
    assert (second.num_computed_tokens, second.pages[:4]) == (16, first.pages[:4])
    first.num_computed_tokens += (
        scheduler.schedule([], Capacity(2, 0, 8, 1, 8), 1)[0].chunks[0].size
    )
    first.abort()
    scheduler.free_finished()
    assert (scheduler.admit(), second.num_computed_tokens, second.reused) == ([second], 8, 8)
