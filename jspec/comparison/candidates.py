"""The drafters to compare, each checked and planned before any weight is read."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jspec.config import EngineConfig
from jspec.config.speculative import MAX_DRAFTS, DefaultDrafts, gather_keys
from jspec.drafters import Drafter
from jspec.errors import SetupError
from jspec.plan import Plan, make_plan
from jspec.plan.problems import Problems

Named = str | os.PathLike[str] | Drafter | Mapping[str, Any]
"""A `speculative_config`, or just its `model`, or "mtp"."""
_DRAFTS = "num_speculative_tokens"


class Candidate(NamedTuple):
    name: str
    keys: dict[str, Any]
    """Its `speculative_config`."""
    plan: Plan
    lengths: list[int]
    """The numbers of drafts to try."""


def plan_candidates(
    plain: Plan,
    keywords: Mapping[str, Any],
    drafters: Named | Sequence[Named],
    lengths: int | Sequence[int],
) -> list[Candidate]:
    """Each borrows the target of `plain`. Raises one `SetupError` with the problems of all."""
    lengths = list(lengths) if isinstance(lengths, Sequence) else [lengths]
    if not lengths or not all(type(k) is int and 1 <= k <= MAX_DRAFTS for k in lengths):
        raise SetupError(f"{_DRAFTS} is {lengths}. Give whole numbers from 1 to {MAX_DRAFTS}.")
    several = isinstance(drafters, Sequence) and not isinstance(drafters, str)
    given = [_keys(drafter) for drafter in (drafters if several else [drafters])]  # type: ignore[union-attr]
    if not given:
        raise SetupError('There is no drafter to compare. Name some, such as ["ngram", NAME].')

    problems, candidates = Problems(), []
    for name, keys in zip(_names(given), given, strict=True):
        with problems.collect(prefix=f"{name}: "):
            plan = _plan(keywords, keys, max(lengths))
            most = plan.settings.num_drafts
            tried = [most] if keys.get(_DRAFTS) else sorted({min(k, most) for k in lengths})
            plan = replace(plan, target=plain.target, borrows_target=True)
            candidates.append(Candidate(name, keys, plan, tried))
    problems.refuse_if_any()
    return candidates


def _keys(drafter: Any) -> dict[str, Any]:
    if isinstance(drafter, Mapping) or (isinstance(drafter, str) and drafter.startswith("{")):
        return gather_keys(drafter, {})
    is_method = isinstance(drafter, str) and drafter in ("mtp", "ngram", "suffix")
    return {"method" if is_method else "model": drafter}


def _plan(keywords: Mapping[str, Any], keys: dict[str, Any], wanted: int) -> Plan:
    """With `wanted` drafts, unless `keys` has a number, or the drafter cannot make so many."""

    def plan_with(drafts: int) -> Plan:
        speculative = keys | {_DRAFTS: keys.get(_DRAFTS) or drafts}
        return make_plan(
            EngineConfig.from_keywords({**keywords, "speculative_config": speculative})
        )

    plan = plan_with(DefaultDrafts(wanted))
    possible = min(wanted, plan.drafting.most_drafts or wanted)
    return (
        plan if keys.get(_DRAFTS) or plan.settings.num_drafts == possible else plan_with(possible)
    )


def _names(given: list[dict[str, Any]]) -> Iterator[str]:
    """Those that would share a name are numbered."""
    sources = [keys.get("model") or keys.get("method") for keys in given]
    names = [type(s).__name__ if isinstance(s, Drafter) else str(s) for s in sources]
    for index, name in enumerate(names):
        yield name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
