"""A first pass over the input, before any weight is read. It keeps 16 bytes for each row."""

import hashlib
from dataclasses import dataclass

import numpy as np

from jspec.api.config.options import suggest
from jspec.batch.rows import FIELDS, PROMPT_KEYS, Row
from jspec.batch.source import Source
from jspec.utils.console import notice, progress
from jspec.utils.errors import RequestError, SetupError

_MOST_NOTICES = 8


@dataclass(frozen=True)
class Survey:
    rows: int
    is_openai: bool
    has_ids: bool
    repeats: np.ndarray
    """For each row, whether an earlier one has its id."""


def survey(source: Source) -> Survey:
    ids, unknown, is_openai, first = bytearray(), set[str](), None, None
    has_ids = False
    for row in progress("Reading", iterable=source.rows(), unit=" rows"):
        first = first or row
        if isinstance(row.content, RequestError):  # Its id is unknown, and so repeats no other.
            ids += row.number.to_bytes(16)
            continue
        ids += hashlib.blake2b(ascii(str(row.id)).encode(), digest_size=16).digest()
        has_ids |= bool(row.content.keys() & {"id", "custom_id"})
        if is_openai is None and row.content.keys() & {"body", *PROMPT_KEYS}:
            is_openai = not row.content.keys() & set(PROMPT_KEYS) and "custom_id" in row.content
        if len(unknown) < _MOST_NOTICES:
            unknown |= row.content.keys() - FIELDS
    if first is None:
        raise SetupError(f"{source.name} has no rows. Check what wrote it.")
    if is_openai is None:
        raise SetupError(
            f"No row of {source.name} has a prompt, read as {source.format} (see --input-format). "
            f"Line {first.line}: {_problem(first)}"
        )
    for key in sorted(unknown)[:_MOST_NOTICES]:
        hint = suggest(key[:80], FIELDS)
        notice(f"The field {key!r:.80} is ignored. {hint if hint.endswith('?') else ''}".strip())
    repeats = np.ones(len(ids) // 16, bool)
    repeats[np.unique(np.frombuffer(ids, "S16"), return_index=True)[1]] = False
    return Survey(len(repeats), is_openai, has_ids, repeats)


def _problem(row: Row) -> str:
    if isinstance(row.content, RequestError):
        return str(row.content)
    return f"It has {list(row.content)!r:.80}. Give it a prompt or messages."
