"""The drafters to compare, each checked before any weight is read."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jspec.api.config import EngineConfig
from jspec.api.config.speculative import MAX_DRAFTS, MAX_NODES, DefaultDrafts, gather_keys
from jspec.drafters import Drafter
from jspec.plan import Plan, make_plan
from jspec.plan.hardware import Hardware
from jspec.utils.errors import SetupError
from jspec.utils.problems import Problems

Named = str | os.PathLike[str] | Drafter | Mapping[str, Any]
"""A `speculative_config`, or just its `model`, or "mtp"."""
_DRAFTS, _NODES = "num_speculative_tokens", "num_tree_nodes"


class Candidate(NamedTuple):
    name: str
    configs: list[dict[str, Any]]
    """Its `speculative_config`, with each number of drafts to try, and then each tree."""
    max_model_len: int
    """What fits beside it."""


def check_candidates(
    keywords: Mapping[str, Any],
    hardware: Hardware,
    drafters: Named | Sequence[Named],
    lengths: int | Sequence[int],
    trees: int | Sequence[int],
) -> list[Candidate]:
    """Raises one `SetupError` with the problems of them all."""
    lengths = _listed(lengths)
    if not lengths or not all(type(k) is int and 1 <= k <= MAX_DRAFTS for k in lengths):
        raise SetupError(f"{_DRAFTS} is {lengths}. Give whole numbers from 1 to {MAX_DRAFTS}.")
    if not all(type(n) is int and 1 <= n <= MAX_NODES for n in _listed(trees)):
        raise SetupError(f"{_NODES} is {trees}. Give whole numbers from 1 to {MAX_NODES}, or [].")
    if not (given := list(map(_keys, _listed(drafters)))):
        raise SetupError('There is no drafter to compare. Name some, such as ["ngram", NAME].')

    problems, candidates = Problems(), []
    for name, keys in zip(_names(given), given, strict=True):
        with problems.collect(prefix=f"{name}: "):
            own, wanted = keys.get(_DRAFTS), max(lengths)
            drafts = DefaultDrafts(wanted) if own is None else own
            plan = plan_trial(keywords, hardware, keys | {_DRAFTS: drafts})
            most = plan.drafting.most_drafts or wanted
            tried = [own] if own else sorted({min(k, most) for k in lengths})
            configs = [keys | {_DRAFTS: drafts} for drafts in tried]
            speculative = plan.config.speculative_config
            if speculative and speculative.leaves_trees_open and plan.drafting.drafter.branches:
                configs += [configs[-1] | {_NODES: nodes} for nodes in _listed(trees)]
            if plan.settings.num_drafts != tried[-1] or len(configs) > len(tried):
                plan = plan_trial(keywords, hardware, configs[-1])
            candidates.append(Candidate(name, configs, plan.memory.max_model_len))
    problems.refuse_if_any()
    return candidates


def plan_trial(keywords: Mapping[str, Any], hardware: Hardware, keys: dict[str, Any]) -> Plan:
    fixed = {**keywords, "speculative_config": keys | {"adaptive": False}}
    return make_plan(EngineConfig.from_keywords(fixed), hardware)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def _keys(drafter: Any) -> dict[str, Any]:
    if isinstance(drafter, Mapping) or (isinstance(drafter, str) and drafter.startswith("{")):
        return gather_keys(drafter, {})
    is_method = isinstance(drafter, str) and drafter in ("mtp", "ngram", "suffix")
    return {"method" if is_method else "model": drafter}


def _names(given: list[dict[str, Any]]) -> Iterator[str]:
    """Those that would share a name are numbered."""
    sources = [keys.get("model") or keys.get("method") for keys in given]
    names = [type(s).__name__ if isinstance(s, Drafter) else str(s) for s in sources]
    for index, name in enumerate(names):
        yield name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
