"""Packs prompts and their responses into rows of one length."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

Turn = tuple[np.ndarray, np.ndarray]
"""The token ids of a prompt, and of the response to it."""

PIECE = 32  # Each text starts at a multiple of this, which is how the target takes them.


class Row(NamedTuple):
    """Texts end to end. A prompt of 2 and a response of 3, at position 32, have:

    first    32 32 32 32 32  0
    end      37 37 37 37 37  0
    anchors   .  x  x  x  .  .
    """

    tokens: Int[Any, " length"]
    first: Int[Any, " length"]
    end: Int[Any, " length"]
    anchors: Bool[Any, " length"]
    """The positions at which a round could start."""


def pack(turns: Iterable[Turn], length: int) -> list[list[Turn]]:
    """Longest first, each into the fullest row that has room for it."""
    rows: list[list[Turn]] = []
    pieces = length // PIECE
    with_room: list[list[list[Turn]]] = [[] for _ in range(pieces + 1)]  # By their free pieces.
    for turn in sorted(turns, key=_pieces, reverse=True):
        room = next((n for n in range(_pieces(turn), pieces) if with_room[n]), pieces)
        if room == pieces:
            rows.append([])
        row = rows[-1] if room == pieces else with_room[room].pop()
        row.append(turn)
        with_room[room - _pieces(turn)].append(row)
    return rows


def lay_out(turns: list[Turn], length: int) -> Row:
    row, first = Row._make(np.zeros(length, kind) for kind in (*[np.int32] * 3, bool)), 0
    for prompt, response in turns:
        end = first + len(prompt) + len(response)
        row.tokens[first:end] = np.concatenate([prompt, response])
        row.first[first:end], row.end[first:end] = first, end
        row.anchors[first + max(len(prompt) - 1, 1) : end - 1] = True
        first += _pieces((prompt, response)) * PIECE
    return row


def _pieces(turn: Turn) -> int:
    return -(-sum(map(len, turn)) // PIECE)
