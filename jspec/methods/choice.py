"""Finds out which kind of drafter is meant, and how far it can be divided."""

import contextlib
from dataclasses import replace

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.api.config.methods import AUTO, LEARNED, LOOKUPS
from jspec.api.config.speculative import DefaultDrafts
from jspec.convert import (
    CheckpointError,
    DrafterFormat,
    Repository,
    is_drafter,
    read_drafter,
)
from jspec.convert.drafters.built_in import read_built_in
from jspec.drafters import Drafter
from jspec.drafters.combined import Combined
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.none import NoDrafter
from jspec.layers import Indivisible, Placement
from jspec.loader.model import build_head, is_assistant
from jspec.loader.overrides import updated
from jspec.methods import mtp
from jspec.methods.assistant import plan_assistant
from jspec.methods.base import DrafterPlan, Target, refuse_inapplicable
from jspec.methods.draft_model import plan_draft_model
from jspec.methods.learned import plan_learned
from jspec.methods.lookup import plan_lookup
from jspec.utils.errors import SetupError

_SUFFIX_DRAFTS = 8


def plan_drafting(
    config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    """With the lookup that the keys ask for, alone or beside a drafter."""
    speculative = config.speculative_config
    if speculative and speculative.model == AUTO:  # Without a target, nothing could be chosen.
        return None
    if speculative is None or speculative.lookup is None:
        return _plan_without_lookup(config, place, target)
    description, lookup = plan_lookup(speculative)
    if speculative.method in LOOKUPS:
        drafts = min(_SUFFIX_DRAFTS, lookup.longest) if speculative.method == "suffix" else None
        return DrafterPlan(description, lookup, num_drafts=drafts)
    if (inner := _plan_without_lookup(config, place, target)) is None:
        return None
    description = f"{inner.description}, with {description}"
    return replace(inner, description=description, drafter=Combined(lookup, inner.drafter))


def can_lag(drafter: Drafter, has_window_pool: bool) -> bool:
    """A draft model can catch up from tokens alone, unless its old pages have been given back."""
    inner = drafter.inner if isinstance(drafter, Combined) else drafter
    return isinstance(inner, DraftModel) and not (has_window_pool and inner.model.window)


def _plan_without_lookup(
    config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    """Without a `target`, what can be checked is, and the result may be None."""
    speculative = config.speculative_config
    if speculative is None:
        return DrafterPlan("none", NoDrafter())
    if isinstance(speculative.model, Drafter):
        suspects = "it has a fault, or does not suit this text"
        return DrafterPlan(type(speculative.model).__name__, speculative.model, suspects=suspects)
    if speculative.model is None and speculative.method not in ("mtp", "dspark"):
        raise SetupError(
            "Speculation needs a drafter. Name a model, or use method 'mtp', 'ngram' or 'suffix'."
        )

    ways, chosen = config.tensor_parallel_size, speculative.draft_tensor_parallel_size
    if chosen == 1:  # A whole copy on every device, which needs no communication.
        place = replace(place, split=replace(place.split, pooled=()))
    *wider, least = [chosen] if chosen else [n for n in range(ways, 0, -1) if ways % n == 0]
    for size in wider:  # Left to choose, take the widest split that the drafter allows.
        with contextlib.suppress(Indivisible):
            return _plan_loaded(speculative, config, _narrowed(place, size), target)
    return _plan_loaded(speculative, config, _narrowed(place, least), target)


def _narrowed(place: Placement, ways: int) -> Placement:
    return replace(place, split=place.split.narrowed(ways))


def _plan_loaded(
    speculative: SpeculativeConfig, config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    own = speculative.model in (None, config.model) and speculative.revision is None
    if own and target is None:
        return None
    repository = target.repository if own and target else _open(speculative, config)
    if not own and is_assistant(repository.read_json("config.json") or {}):
        return plan_assistant(repository, speculative, config, place, target) if target else None
    asked = speculative.method if speculative.method in LEARNED else None
    if target is None and (asked or is_drafter(repository.read_json("config.json") or {})):
        return None
    if target and (built_in := _built_in(repository, speculative)):
        return plan_learned(built_in, repository, speculative, config, place, target)
    if target and (not own or asked):
        if stored := read_drafter(repository, config.load_format, target.model.num_layers, asked):
            return plan_learned(stored, repository, speculative, config, place, target)
        if asked:
            raise SetupError(
                f"{repository.name} is no drafter for method {asked!r}: it is an ordinary model. "
                "Name such a drafter, or leave method out."
            )
    if speculative.method != "draft_model" and target is not None:
        sharing = {"index_share_for_mtp_iteration": speculative.index_share_for_mtp_iteration}
        settings = updated(target.config, {k: v for k, v in sharing.items() if v is not None})
        head = build_head(target.model, config.model, settings, place)
        if head is None and speculative.method == "mtp":
            raise SetupError(
                f"Models of type {target.config['model_type']!r} have no MTP head. Use a draft "
                "model, or method 'ngram'."
            )
        chosen = own or speculative.method == "mtp"
        if head and (chosen or mtp.holds_head(repository, head, target.config, config.load_format)):
            return mtp.plan_mtp(head, repository, speculative, config, place, target)
    if speculative.method == "mtp":
        return None
    refuse_inapplicable(speculative, "draft_model")
    if own and config.revision:  # A draft model's revision is its own.
        repository = _open(speculative, config)
    return plan_draft_model(repository, speculative, config, place, target)


def _built_in(repository: Repository, speculative: SpeculativeConfig) -> DrafterFormat | None:
    asked, method = speculative.num_speculative_tokens or 0, speculative.method
    if method == "draft_model":
        return None
    stored = read_built_in(repository, 0 if isinstance(asked, DefaultDrafts) else asked)
    if stored and method not in (None, "dspark"):
        raise SetupError(
            f"{repository.name} holds a DSpark drafter, and nothing for method {method!r}. Use "
            "method 'dspark'."
        )
    return stored


def _open(speculative: SpeculativeConfig, config: EngineConfig) -> Repository:
    name = str(speculative.model or config.model)
    try:
        return config.open(name, speculative.revision)
    except CheckpointError as error:
        mtp.check_name(name, error)
        raise
