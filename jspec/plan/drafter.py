"""The drafter's part of the plan."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from convert import CheckpointError, Repository, open_repository
from jspec.config import EngineConfig, SpeculativeConfig
from jspec.drafters import Drafter
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.mtp import MTPDrafter
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.none import NoDrafter
from jspec.errors import SetupError
from jspec.layers import Indivisible, Placement
from jspec.models import Model, MTPHead, StoredModule
from jspec.plan import mtp
from jspec.plan.model import build_head, build_model, read_config
from jspec.plan.problems import Problems
from jspec.plan.text import Tokenizer, check_same_tokens, load_tokenizer
from jspec.plan.weights import Weights, plan_weights


@dataclass(frozen=True)
class Target:
    """What a drafter may have to fit."""

    repository: Repository
    config: dict[str, Any]
    model: Model
    tokenizer: Tokenizer | None = None


@dataclass(frozen=True)
class DrafterPlan:
    description: str
    drafter: Drafter
    module: StoredModule | None = None
    """The part of `drafter` that has to be loaded."""
    weights: Weights | None = None

    @property
    def window(self) -> int:
        return self.module.window if isinstance(self.module, Model) else 0


def plan_drafter(
    config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    """Without a `target`, what can be checked is, and the result may be None."""
    speculative = config.speculative_config
    if speculative is None:
        return DrafterPlan("none", NoDrafter())
    if isinstance(speculative.model, Drafter):
        return DrafterPlan(type(speculative.model).__name__, speculative.model)
    if speculative.method == "ngram":
        shortest, longest = speculative.ngram_range
        description = f"n-gram lookup of {shortest} to {longest} tokens"
        return DrafterPlan(description, NgramDrafter(shortest, longest))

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
    if speculative.method != "draft_model" and target is not None:
        sharing = {"index_share_for_mtp_iteration": speculative.index_share_for_mtp_iteration}
        settings = target.config | {k: v for k, v in sharing.items() if v is not None}
        head = build_head(target.model, config.model, settings, place)
        if head is None and speculative.method == "mtp":
            raise SetupError(
                f"Models of type {target.config['model_type']!r} have no MTP head. Use a draft "
                "model, or method 'ngram'."
            )
        chosen = own or speculative.method == "mtp"
        if head and (chosen or mtp.holds_head(repository, head, target.config, config.load_format)):
            return _plan_mtp(head, repository, speculative, config, place, target)
    if speculative.method == "mtp":
        return None
    if speculative.index_share_for_mtp_iteration is not None:
        raise SetupError("index_share_for_mtp_iteration applies only to an MTP head. Leave it out.")
    if own and config.revision:  # A draft model's revision is its own.
        repository = _open(speculative, config)
    return _plan_draft_model(repository, speculative, config, place, target)


def _open(speculative: SpeculativeConfig, config: EngineConfig) -> Repository:
    name = str(speculative.model or config.model)
    try:
        return open_repository(name, speculative.revision, config.download_dir)
    except CheckpointError as error:
        mtp.check_name(name, error)
        raise


def _plan_mtp(
    head: MTPHead,
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target,
) -> DrafterPlan:
    mtp.locate_head(repository, head, config.load_format)
    inherited = config.quantization if repository is target.repository else None
    quantization = speculative.quantization or inherited
    weights = plan_weights(head, repository, config.load_format, quantization, place)
    drafter = MTPDrafter(head, speculative.max_model_len or target.model.max_positions)
    return DrafterPlan(f"the MTP head in {repository.name}", drafter, head, weights)


def _plan_draft_model(
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target | None,
) -> DrafterPlan:
    name, model_config = repository.name, read_config(repository)
    model = build_model(name, model_config, place)
    problems = Problems()
    with problems.collect():
        if target is not None and target.tokenizer is not None:
            own = load_tokenizer(repository, model_config, config.trust_remote_code)
            if own is not None:
                check_same_tokens(target.tokenizer, own, name)
    with problems.collect():
        weights = plan_weights(
            model, repository, config.load_format, speculative.quantization, place
        )
    problems.refuse_if_any()
    limit = min(model.max_positions, speculative.max_model_len or model.max_positions)
    return DrafterPlan(name, DraftModel(model, limit), model, weights)


def check_taps(drafter: Drafter, target: Model) -> None:
    if not all(tap in range(target.num_layers + 1) for tap in drafter.taps):
        raise SetupError(
            f"The drafter taps layers {list(drafter.taps)}, but the target has "
            f"{target.num_layers}. Use taps from 0 to {target.num_layers}."
        )
