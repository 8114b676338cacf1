import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jspec.learning.rows import lay_out, pack


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 68)), max_size=30))
def test_every_turn_is_in_one_row_whole(sizes):
    turns = [(np.full(p, 2 * i + 1), np.full(r, 2 * i + 2)) for i, (p, r) in enumerate(sizes)]
    found = []
    for row in (lay_out(own, 128) for own in pack(turns, 128)):
        for first, end in set(zip(row.first[row.end > 0], row.end[row.end > 0], strict=True)):
            found.append(row.tokens[first:end].tolist())
        assert (row.tokens[1:][row.anchors[:-1]] % 2 == 0).all()  # Only responses are drafted.
    assert sorted(found) == [np.concatenate(turn).tolist() for turn in turns]
