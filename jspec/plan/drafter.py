"""The drafter's part of the plan."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from convert import (
    CheckpointError,
    DrafterFormat,
    Repository,
    is_drafter,
    named_target,
    open_repository,
    read_drafter,
)
from jspec.config import EngineConfig, SpeculativeConfig
from jspec.config.speculative import LEARNED, MAX_DRAFTS, NEEDS_DRAFTS, DefaultDrafts
from jspec.console import notice
from jspec.drafters import Drafter
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.learned import LearnedDrafter
from jspec.drafters.mtp import MTPDrafter
from jspec.drafters.none import NoDrafter
from jspec.drafters.translated import TranslatedDraftModel
from jspec.errors import SetupError
from jspec.layers import Indivisible, Placement
from jspec.models import Model, MTPHead, StoredModule
from jspec.plan import mtp
from jspec.plan.learned import apply_options, build_learned
from jspec.plan.model import build_head, build_model, read_config
from jspec.plan.problems import Problems
from jspec.plan.text import Tokenizer, load_tokenizer
from jspec.plan.vocabulary import Translation, first_difference, translate
from jspec.plan.weights import Weights, plan_weights

_CHAINED_DRAFTS = 3  # For EAGLE's checkpoints that name no number.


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
    num_drafts: int | None = None
    """The default: what it was made for, if its checkpoint or its method says."""
    suspects: str | None = None
    """Why hardly any of its drafts might be accepted. None where that is no fault, as in lookup."""

    @property
    def window(self) -> int:
        return self.module.window if self.module else 0


def plan_drafter(
    config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    """Without a `target`, what can be checked is, and the result may be None."""
    speculative = config.speculative_config
    if speculative is None:
        return DrafterPlan("none", NoDrafter())
    if isinstance(speculative.model, Drafter):
        name, suspects = (
            type(speculative.model).__name__,
            "it has a fault, or does not suit this text",
        )
        return DrafterPlan(name, speculative.model, suspects=suspects)
    if speculative.model is None and speculative.method != "mtp":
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
    asked = speculative.method if speculative.method in LEARNED else None
    if target is None and (asked or is_drafter(repository.read_json("config.json") or {})):
        return None
    if target and (not own or asked):
        if stored := read_drafter(repository, config.load_format, target.model.num_layers, asked):
            return _plan_learned(stored, repository, speculative, config, place, target)
        if asked:
            raise SetupError(
                f"{repository.name} is no drafter for method {asked!r}: it is an ordinary model. "
                "Name such a drafter, or leave method out."
            )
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
    _refuse_inapplicable(speculative, "draft_model")
    if own and config.revision:  # A draft model's revision is its own.
        repository = _open(speculative, config)
    return _plan_draft_model(repository, speculative, config, place, target)


def _refuse_inapplicable(speculative: SpeculativeConfig, method: str) -> None:
    if problems := speculative.inapplicable(method):
        raise SetupError(*problems)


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
    _refuse_inapplicable(speculative, "mtp")
    mtp.locate_head(repository, head, config.load_format)
    inherited = config.quantization if repository is target.repository else None
    quantization = speculative.quantization or inherited
    weights = plan_weights(head, repository, config.load_format, quantization, place)
    drafter = MTPDrafter(head, speculative.max_model_len or target.model.max_positions)
    suspects = "the head comes from another model, or was not fine-tuned or quantised with this one"
    return DrafterPlan(
        f"the MTP head in {repository.name}", drafter, head, weights, suspects=suspects
    )


def _plan_learned(
    stored: DrafterFormat,
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target,
) -> DrafterPlan:
    name, method = repository.name, "dflash" if stored.method == "dflash2" else stored.method
    # DeepSpec's DFlash drafters are stored as DSpark without its heads.
    headless = method == "dspark" and not stored.options["markov_rank"]
    if speculative.method not in (None, method, "dflash" if headless else None):
        raise SetupError(
            f"{name} is a drafter for method {method!r}, not {speculative.method!r}. "
            "Leave method out."
        )
    _refuse_inapplicable(speculative, method)
    drafter = build_learned(name, stored, place, target.model, speculative.max_model_len)
    apply_options(drafter, name, speculative)
    weights = plan_weights(drafter, repository, config.load_format, speculative.quantization, place)
    made_for = named_target(repository.read_json("config.json") or {})
    states = f"the inputs of layers {list(stored.taps)}" if stored.taps else "the last hidden state"
    suspects = (
        f"it was trained for {made_for or 'a model'} and {config.model} has other weights; it "
        f"should read other states than {states}; or the prompts lack the chat template that it "
        "was trained with"
    )
    description = f"{name}, {type(drafter).__name__} in {stored.layout} layout, on {states}"
    num_drafts = min(
        stored.num_drafts or _CHAINED_DRAFTS, drafter.most_drafts or MAX_DRAFTS, MAX_DRAFTS
    )
    return DrafterPlan(description, drafter, drafter, weights, num_drafts, suspects)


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
    limit = min(model.max_positions, speculative.max_model_len or model.max_positions)
    drafter = DraftModel(model, limit)
    with problems.collect():
        if target is not None and target.tokenizer is not None:
            own = load_tokenizer(repository, model_config, config.trust_remote_code)
            if own is not None and (difference := first_difference(target.tokenizer, own, name)):
                sizes = target.model.vocab_size, model.vocab_size
                translation = translate(target.tokenizer, own, sizes)
                _check_translation(
                    translation, f"{name} has another tokenizer", difference, speculative
                )
                drafter = TranslatedDraftModel(model, limit, *translation)
        elif target is not None and speculative.use_heterogeneous_vocab:
            raise SetupError("use_heterogeneous_vocab needs the target's tokenizer. Load it.")
    with problems.collect():
        weights = plan_weights(
            model, repository, config.load_format, speculative.quantization, place
        )
    problems.refuse_if_any()
    suspects = "it is of another family than the target, or uses another tokenizer or chat template"
    return DrafterPlan(name, drafter, model, weights, suspects=suspects)


def _check_translation(
    translation: Translation, subject: str, difference: str, speculative: SpeculativeConfig
) -> None:
    if speculative.use_heterogeneous_vocab is False:
        raise SetupError(
            f"The drafter {subject} than the target: {difference}. Use a draft model of the "
            "target's family, or leave out use_heterogeneous_vocab=False."
        )
    if speculative.use_heterogeneous_vocab is None:
        notice(
            f"The drafter {subject} than the target: {difference}. It will draft the "
            f"{translation.shared.sum():,} tokens that they share. Output is unaffected."
        )


def count_drafts(speculative: SpeculativeConfig | None, drafting: DrafterPlan) -> int:
    if speculative is None:
        return 0
    asked = speculative.num_speculative_tokens
    if asked is None or isinstance(asked, DefaultDrafts):
        asked = drafting.num_drafts or asked
    if asked is None:
        raise SetupError(NEEDS_DRAFTS)
    most = drafting.module.most_drafts if isinstance(drafting.module, LearnedDrafter) else None
    if most is not None and asked > most:
        raise SetupError(
            f"num_speculative_tokens={asked} is more than the {most} drafts that "
            f"{speculative.model} can make. Lower it, or leave it out."
        )
    return int(asked)


def check_taps(drafter: Drafter, target: Model) -> None:
    if not all(tap in range(target.num_layers + 1) for tap in drafter.taps):
        raise SetupError(
            f"The drafter taps layers {list(drafter.taps)}, but the target has "
            f"{target.num_layers}. Use taps from 0 to {target.num_layers}."
        )
