"""A job's record, kept beside its output: all but a row that its text depends on."""

import json
from collections.abc import Iterable
from typing import Any

from jspec.data.source import Source
from jspec.plan.identity import CHANGES, GENERATION, WEIGHTS
from jspec.utils.errors import SetupError

FORMAT_VERSION = 3
AFRESH = "Name another --output, or add --overwrite to discard it."
NAMES = "model", "tokenizer", "revision"
"""Only for people to read, where there are fingerprints."""
IGNORED = "ignored_fields"
_OF_THE_FILES = IGNORED, "format_version", "input_format", "input_sha256", "output_format"
Record = dict[str, Any]


def new_record(**fields: Any) -> Record:
    """With each value as it will be read back."""
    return dict(json.loads(json.dumps({"format_version": FORMAT_VERSION, **fields})))


def has_keys(record: Record) -> bool:
    """Before version 3, results knew their rows by number, and the record had the input's hash."""
    return record.get("format_version") not in (1, 2)


def check_input(output: str, before: Record, source: Source) -> None:
    if before.get("format_version") not in (1, 2, FORMAT_VERSION):
        raise SetupError(f"{output} is in a format of a later jspec. Upgrade to resume it.")
    known = before.get("input_sha256"), before.get("input_format")
    if not has_keys(before) and known != (source.digest(), source.format):
        raise SetupError(
            f"{output} answers another input, and an earlier jspec wrote it. Run it once with that "
            f"input, and from then on it can grow. Or else: {AFRESH}"
        )


def differences(before: Record, now: Record, unbound: Iterable[str] = ()) -> list[str]:
    """A job that has not run knows no context.

    Version 1 knew a model by its name alone, and jspec 0.3 knew a generation config so.
    """
    keys, both = {*before, *now}, before.keys() & now.keys()
    keys -= {*_OF_THE_FILES, *unbound, *(NAMES if WEIGHTS in both else CHANGES)}
    keys -= {"context", GENERATION} - both
    return sorted(key for key in keys if before.get(key) != now.get(key))


def carry_on(output: str, before: Record, now: Record) -> Record:
    """`now`, with the seed and the context of `before`. Refuses if they are not one job."""
    before = {"seed": 0, **before}  # Version 1 left that out.
    now = {key: before[key] for key in before.keys() & {"seed", "context"}} | now
    differing = differences(before, now)
    if settings := [key for key in differing if key not in CHANGES]:
        changes = (f"{k} was {before.get(k)!r:.80}, and is {now.get(k)!r:.80}" for k in settings)
        raise SetupError(f"{output} has other settings: {'; '.join(changes)}. {AFRESH}")
    if differing:
        raise SetupError(
            f"{output} was made with {' and '.join(CHANGES[key] for key in differing)}. Name the "
            f"model that it was begun with, then {before.get('model')} at {before.get(WEIGHTS)}: "
            f"on the Hub, that is its --revision. Or else: {AFRESH}"
        )
    return now


def with_context(output: str, record: Record, length: int) -> Record:
    """It cuts texts short. It can depend on the machine, so only the plan knows it."""
    if (before := record.get("context", length)) != length:
        raise SetupError(
            f"{output} was made with a context of {before:,} tokens, not {length:,}. "
            f"Set --max-model-len {before}. Or else: {AFRESH}"
        )
    return record | {"context": length}
