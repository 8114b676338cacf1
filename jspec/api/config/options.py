"""Dataclass fields that document and check themselves, and the sorting of users' keys."""

import dataclasses
import difflib
import numbers
import os
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple

import numpy as np

from jspec.utils.console import notice

_MOST_PROBLEMS = 32


class Rule(NamedTuple):
    """A condition on a numeric option."""

    holds: Callable[[Any], bool]
    description: str


def at_least(low: int) -> Rule:
    return Rule(lambda value: value >= low, f"at least {low}")


def between(low: float, high: float) -> Rule:
    return Rule(lambda value: low <= value <= high, f"from {low} to {high}")


FRACTION = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")


def option(default: Any, help: str, rule: Rule | None = None, *, secret: bool = False) -> Any:
    return dataclasses.field(
        default=default, repr=not secret, metadata={"help": help, "rule": rule}
    )


def alternatives(annotation: Any) -> Iterator[Any]:
    """The classes and literal values that an annotation allows."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, UnionType):
        for member in typing.get_args(annotation):
            yield from alternatives(member)
    elif origin is Literal:
        yield from typing.get_args(annotation)
    else:
        yield origin or annotation


def check_fields(options: Any) -> Iterator[str]:
    """A message for each field whose value breaks its annotation or its rule."""
    for field in dataclasses.fields(options):
        value, allowed = getattr(options, field.name), list(alternatives(field.type))
        rule = field.metadata.get("rule")
        if not any(_matches(value, kind) for kind in allowed):
            names = [k.__name__ if isinstance(k, type) else repr(k) for k in allowed]
            expected = " or ".join(name for name in names if name != NoneType.__name__)
            yield f"{field.name} is {value!r:.80}, but must be {expected}."
        elif rule and isinstance(value, numbers.Real) and not rule.holds(value):
            yield f"{field.name} is {value!r}, but must be {rule.description}."


def _matches(value: Any, kind: Any) -> bool:
    if not isinstance(kind, type):
        return isinstance(value, type(kind)) and value == kind
    if kind in (int, float):
        number = numbers.Integral if kind is int else numbers.Real
        return isinstance(value, number) and not isinstance(value, bool)
    return isinstance(value, kind)


@dataclasses.dataclass(frozen=True)
class Keys:
    """Every key that is recognised in one place, and what becomes of it."""

    where: str
    honoured: frozenset[str]
    meaningless: frozenset[str] = frozenset()
    """Accepted with a notice."""
    unsupported: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """Refused, unless None or one of these values, which ask for what jspec does anyway."""
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For some of those, what to do instead."""

    @property
    def known(self) -> frozenset[str]:
        return self.honoured | self.meaningless | frozenset(self.unsupported)

    def sort(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The honoured keys, and a message for each refused one."""
        kept, problems = {}, list[str]()
        for key, value in given.items():
            if len(problems) == _MOST_PROBLEMS:  # Suggestions are slow, and a request can be huge.
                break
            if key in self.honoured:
                kept[key] = _plain(value)
            elif key in self.meaningless:
                notice(f"{key} has no meaning in jspec, and is ignored.")
            elif key not in self.unsupported:
                problems.append(
                    f"{self.where} has no option {key!r:.80}. {suggest(key, self.known)}"
                )
            elif value is not None and value not in (fine := self.unsupported[key]):
                remedy = f"Leave it out, or set it to {fine[0]!r}." if fine else "Leave it out."
                remedy = f"{remedy} {self.remedies.get(key, '')}".strip()
                problems.append(f"{key}={value!r:.80} is not supported. {remedy}")
        return kept, problems


def _plain(value: Any) -> Any:
    """Paths and NumPy's scalars as Python's own types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def field_names(cls: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls))


def suggest(word: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word)[:80], known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]!r}?" if close else "Leave it out; docs/options.md lists them."
