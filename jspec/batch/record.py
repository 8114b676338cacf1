"""A job's record, kept beside its output: all that the text of a row depends on."""

import json
from typing import Any

from jspec.plan.identity import CHANGES, WEIGHTS
from jspec.utils.errors import SetupError

FORMAT_VERSION = 2
AFRESH = "Name another --output, or add --overwrite to discard it."
NAMES = "model", "tokenizer", "revision"
"""Only for people to read, where there are fingerprints."""
Record = dict[str, Any]


def new_record(**fields: Any) -> Record:
    """With each value as it will be read back."""
    return dict(json.loads(json.dumps({"format_version": FORMAT_VERSION, **fields})))


def carry_on(output: str, before: Record, now: Record) -> Record:
    """`now`, with the seed and the context of `before`. Refuses if they are not one job."""
    if (version := before.get("format_version")) not in (1, FORMAT_VERSION):
        raise SetupError(f"{output} is in a format of a later jspec. Upgrade to resume it.")
    if before.get("input_sha256") != now["input_sha256"]:
        raise SetupError(f"{output} answers another input. {AFRESH}")
    # Version 1 knew a model by its names alone, and left out the seed when it was 0.
    before, unbound = {"seed": 0, **before}, CHANGES if version == 1 else NAMES
    now = {key: before[key] for key in before.keys() & {"seed", "context"}} | now
    keys = sorted({*before, *now} - {"format_version", *unbound})
    differing = [key for key in keys if before.get(key) != now.get(key)]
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
