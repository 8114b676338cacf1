"""Page accounting under random arrivals, cancellations and preemptions, with no device."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jspec.engine.scheduler import Scheduler
from jspec.engine.sequence import Sequence
from jspec.layers import CacheLayout
from jspec.plan.memory import window_pages


def simulate(seed, page_size, num_slots, num_drafts, budget, window=0):
    rng = np.random.default_rng(seed)
    windows = num_slots * window_pages(window, num_drafts, page_size) + -(-budget // page_size)
    layout = CacheLayout(-(-60 // page_size), page_size, num_slots, windows if window else 0)
    scheduler, everyone = Scheduler(layout, budget, num_drafts, window), []
    written = {}  # What each place in each pool holds.
    pools = {"pages": 60, **({"window_pages": window} if window else {})}  # And how far it sees.

    def place(pool, sequence, position):
        page = getattr(sequence, pool)[position // page_size]
        assert page >= 0
        return pool, page, position % page_size

    def write(sequence, start, count):
        for pool, reach in pools.items():
            for p in range(max(start - reach, 0), start):
                assert written[place(pool, sequence, p)] == (sequence, p)
            written.update(
                {place(pool, sequence, p): (sequence, p) for p in range(start, start + count)}
            )

    def launch(rows, rounds):
        """The device goes on from where it is, which the host learns later."""
        counts = {}
        for sequence in rows:
            start = length = lengths[sequence] if sequence.ahead else len(sequence.tokens)
            for _ in range(rounds):
                if width := min(num_drafts + 1, sequence.max_length - length):
                    write(sequence, length - 1, width)
                    length += int(rng.integers(1, width + 1))
            lengths[sequence], counts[sequence] = length, length - start
            sequence.ahead += rounds * (num_drafts + 1)
        return counts

    lengths, events = {}, Counter()
    for step in range(5000):
        if step < 40 and rng.random() < 0.5:
            length = int(rng.integers(1, 40))
            limit = int(rng.integers(length + 1, 61))
            everyone.append(Sequence(tokens=[0] * length, prompt_length=length, max_length=limit))
            scheduler.waiting.append(everyone[-1])
        scheduler.admit()
        pieces = scheduler.next_pieces(budget // scheduler.piece_width)
        assert sum(piece.size for piece in pieces) <= budget
        for sequence, start, size in pieces:
            assert start == sequence.cached
            write(sequence, start, size)
            sequence.cached += size

        rows, rounds = scheduler.reserve_burst(int(rng.integers(1, 17)))
        flights = [launch(rows, rounds)]
        while flights:
            if rows == scheduler.running and rng.random() < 0.6 and scheduler.reserve_ahead(rounds):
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
            scheduler.sweep()
            scheduler.check()
            rows = [sequence for sequence in rows if not sequence.finished]
        if step >= 40 and all(sequence.finished for sequence in everyone):
            assert len(scheduler.pool.free) == layout.num_pages
            assert not scheduler.waiting
            return scheduler.preemptions, events["overlaps"]
    raise AssertionError("The scheduler stopped making progress.")


@given(
    st.integers(0, 9999),
    st.integers(1, 17),
    st.integers(1, 6),
    st.integers(0, 7),
    st.integers(1, 99),
    st.integers(0, 20),
)
def test_no_page_is_lost_shared_or_missing(seed, page_size, num_slots, num_drafts, budget, window):
    simulate(seed, page_size, num_slots, num_drafts, budget, window)


def test_the_simulation_does_preempt_and_overlap():
    assert min(simulate(0, 4, 6, 4, 64)) > 0
