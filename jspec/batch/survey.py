"""A first pass over the input, before any weight is read. It keeps 24 bytes for each row."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt64

from jspec.data.cells import ArrowCells, Cells, plain
from jspec.data.rows import FIELDS, MOST_NOTICES, PROMPT_KEYS, Row
from jspec.data.source import Source
from jspec.utils.console import progress
from jspec.utils.errors import RequestError, SetupError

MAX_COLUMNS = 16384  # A spreadsheet's.
# Of OpenAI's requests. An answer that left one out would not be the one asked for.
_REQUEST_FIELDS = frozenset(
    """chat_template_kwargs max_completion_tokens reasoning_effort response_format tool_choice
    top_logprobs""".split()
)


@dataclass(frozen=True)
class Survey:
    keys: UInt64[np.ndarray, " rows"]
    """A hash of what each row asks. Rows that ask the same are told apart by their order."""
    repeats: Bool[np.ndarray, " rows"]
    """Whether an earlier row has its id."""
    is_openai: bool | None
    """None if no row has a prompt."""
    fields: set[str]
    """Those that any row has, of the ones that a job reads."""
    unread: set[str]
    """The first few others."""
    misplaced: set[str]
    """Those that belong in the body of a row of an OpenAI batch file."""
    columns: dict[str, set[Any]]
    """In order, with the kinds of their values."""
    first: Row | None

    @property
    def has_ids(self) -> bool:
        return not self.fields.isdisjoint({"id", "custom_id"})


def survey(source: Source) -> Survey:
    found = survey_rows(progress("Reading", iterable=source.rows(), unit=" rows"))
    if (first := found.first) is None:
        raise SetupError(f"{source.name} has no rows. Check what wrote it.")
    if found.is_openai is None:
        problem = (
            first.content
            if isinstance(first.content, RequestError)
            else f"It has {list(first.cells)!r:.80}. Say where the prompt is, with --prompt-column "
            "or --prompt-template."
        )
        raise SetupError(
            f"No row of {source.name} has a prompt, read as {source.format} (see --input-format). "
            f"Line {first.line}: {problem}"
        )
    return found


def refuse_misplaced(name: str, fields: Iterable[str]) -> None:
    if misplaced := sorted(_REQUEST_FIELDS.intersection(fields)):
        raise SetupError(
            f"{name} has {', '.join(misplaced)}, which only the body of a row in OpenAI's batch "
            "format can have. Use that format, or remove the field."
        )


def survey_rows(rows: Iterable[Row]) -> Survey:
    ids, hashes, is_openai, first = bytearray(), bytearray(), None, None
    fields, unread, misplaced = set[str](), set[str](), set[str]()
    columns = dict[str, set[Any]]()
    for row in rows:
        first = first or row
        if len(columns) <= MAX_COLUMNS:
            _note_kinds(row.cells, columns)
        if isinstance(content := row.content, RequestError):
            ids += row.number.to_bytes(16)  # Its id is unknown, and so repeats no other.
            hashes += _hash(str(content), 8)
            continue
        ids += _hash(str(row.id), 16)
        hashes += _hash({key: content[key] for key in sorted(content.keys() & FIELDS)}, 8)
        fields |= content.keys() & FIELDS
        misplaced |= content.keys() & _REQUEST_FIELDS
        if is_openai is None and content.keys() & {"body", *PROMPT_KEYS}:
            is_openai = not content.keys() & set(PROMPT_KEYS) and "custom_id" in content
        if len(unread) < MOST_NOTICES:
            unread |= content.keys() - FIELDS - _REQUEST_FIELDS
    repeats = _occurrences(np.frombuffer(ids, "S16")) > 0
    asked = np.frombuffer(hashes, "<u8") ^ (repeats.astype(np.uint64) << 63)
    keys = asked + _occurrences(asked)
    return Survey(keys, repeats, is_openai, fields, unread, misplaced, columns, first)


def _hash(value: Any, size: int) -> bytes:
    """Outputs hold these, so it must not change."""
    return hashlib.blake2b(json.dumps(plain(value)).encode(), digest_size=size).digest()


def _occurrences(values: np.ndarray) -> UInt64[np.ndarray, " rows"]:
    """How many earlier values equal each: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = values.argsort(kind="stable")
    ordered, counts = values[order], np.empty(len(values), np.uint64)
    counts[order] = np.arange(len(values)) - ordered.searchsorted(ordered)
    return counts


def _note_kinds(cells: Cells, columns: dict[str, set[Any]]) -> None:
    if not isinstance(cells, ArrowCells):
        for name, value in cells.items():
            columns.setdefault(name, set()).add(kind_of(value))
    elif cells.index == 0:
        for name, array in cells.columns.items():
            columns.setdefault(name, set()).add(array.type)


def kind_of(value: Any) -> str:
    """A float cannot hold a "long" exactly, and nothing but text can hold a "huge"."""
    if type(value) is int and abs(value) > 2**53:
        return "long" if -(2**63) <= value < 2**63 else "huge"
    return type(value).__name__
