"""A first pass over the input, before any weight is read. It keeps 16 bytes for each row."""

import hashlib
from dataclasses import dataclass

import numpy as np

from jspec.data.rows import FIELDS, MOST_NOTICES, PROMPT_KEYS, Row, name_unread
from jspec.data.source import Source
from jspec.utils.console import progress
from jspec.utils.errors import RequestError, SetupError

# Of OpenAI's requests. An answer that left one out would not be the one asked for.
_REQUEST_FIELDS = frozenset(
    """chat_template_kwargs max_completion_tokens reasoning_effort response_format tool_choice
    top_logprobs""".split()
)


@dataclass(frozen=True)
class Survey:
    rows: int
    is_openai: bool
    has_ids: bool
    repeats: np.ndarray
    """For each row, whether an earlier one has its id."""
    misplaced: frozenset[str]
    """Fields that belong in the body of a row of an OpenAI batch file."""


def survey(source: Source) -> Survey:
    ids, unknown, is_openai, first = bytearray(), set[str](), None, None
    has_ids, misplaced = False, frozenset[str]()
    for row in progress("Reading", iterable=source.rows(), unit=" rows"):
        first = first or row
        if isinstance(row.content, RequestError):  # Its id is unknown, and so repeats no other.
            ids += row.number.to_bytes(16)
            continue
        ids += hashlib.blake2b(ascii(str(row.id)).encode(), digest_size=16).digest()
        has_ids |= bool(row.content.keys() & {"id", "custom_id"})
        misplaced |= row.content.keys() & _REQUEST_FIELDS
        if is_openai is None and row.content.keys() & {"body", *PROMPT_KEYS}:
            is_openai = not row.content.keys() & set(PROMPT_KEYS) and "custom_id" in row.content
        if len(unknown) < MOST_NOTICES:
            unknown |= row.content.keys() - FIELDS
    if first is None:
        raise SetupError(f"{source.name} has no rows. Check what wrote it.")
    if is_openai is None:
        raise SetupError(
            f"No row of {source.name} has a prompt, read as {source.format} (see --input-format). "
            f"Line {first.line}: {_problem(first)}"
        )
    name_unread(unknown - misplaced, FIELDS)
    repeats = np.ones(len(ids) // 16, bool)
    repeats[np.unique(np.frombuffer(ids, "S16"), return_index=True)[1]] = False
    return Survey(len(repeats), is_openai, has_ids, repeats, misplaced)


def _problem(row: Row) -> str:
    if isinstance(row.content, RequestError):
        return str(row.content)
    return f"It has {list(row.content)!r:.80}. Give it a prompt or messages."
