"""Builds a drafter that reads its target's states, and checks that it was made for this target."""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.api.config.methods import LEARNED, LOOKUPS
from jspec.api.config.speculative import MAX_DRAFTS
from jspec.convert import (
    CheckpointError,
    DrafterFormat,
    Repository,
    named_target,
)
from jspec.convert.drafters.built_in import BUILT_IN
from jspec.drafters.deepseek_dspark import DeepSeekDSpark
from jspec.drafters.dflash import DFlash
from jspec.drafters.dspark import DSpark
from jspec.drafters.eagle3 import Eagle3
from jspec.drafters.learned import Blueprint, LearnedDrafter
from jspec.layers import Placement
from jspec.loader.adapters import with_base
from jspec.loader.hf import parse_config
from jspec.loader.model import blaming
from jspec.loader.weight_mapping import EMBEDDING, HEAD
from jspec.loader.weights import plan_weights
from jspec.methods.base import DrafterPlan, Target, refuse_inapplicable
from jspec.models import Model
from jspec.utils.errors import SetupError

ENOUGH_TOKENS = 100_000  # The least data on which training has given a useful drafter.
FROZEN = (EMBEDDING, HEAD, "d2t")  # The parameters that are never trained.
_CHAINED_DRAFTS = 3  # For EAGLE's checkpoints that name no number.
_LEAST_SURVIVAL = 0.02  # A draft that is cut at this loses under a fiftieth of a token.


def open_target(config: EngineConfig) -> tuple[EngineConfig, Repository]:
    """If `model` is a drafter that names its target, the config has each put in its place."""
    config, repository = with_base(config, config.open(config.model, config.revision))
    target = named_target(repository.read_json("config.json") or {})
    speculative = config.speculative_config or SpeculativeConfig()
    if not target or speculative.model not in (None, config.model):
        return config, repository
    if speculative.method in LOOKUPS:
        raise SetupError(
            f"{config.model} is a drafter, and method {speculative.method!r} uses none. Name its "
            f"target, {target}, as the model, or leave method out."
        )
    try:
        repository = config.open(target)
    except CheckpointError as error:
        raise SetupError(
            f"{config.model} is a drafter, and its target cannot be opened: {error} Or name the "
            "target as the model, and the drafter in speculative_config."
        ) from error
    speculative = replace(speculative, model=config.model, revision=config.revision)
    return replace(config, model=target, revision=None, speculative_config=speculative), repository


def plan_learned(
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
    refuse_inapplicable(speculative, method)
    drafter = build_learned(name, stored, place, target.model, speculative.max_model_len)
    _apply_options(drafter, name, speculative)
    is_own = repository is target.repository
    quantization = speculative.quantization or (config.quantization if is_own else None)
    weights = plan_weights(drafter, repository, config.load_format, quantization, place)
    made_for = config.model if is_own else named_target(repository.read_json("config.json") or {})
    states = f"the inputs of layers {list(stored.taps)}" if stored.taps else "the last hidden state"
    suspects = "; ".join(_suspects(stored, made_for, config.model, states))
    description = f"{name}, {type(drafter).__name__} in {stored.layout} layout, on {states}"
    num_drafts = min(
        stored.num_drafts or _CHAINED_DRAFTS, drafter.most_drafts or MAX_DRAFTS, MAX_DRAFTS
    )
    student = None
    if speculative.learning_share and type(drafter) in (Eagle3, DFlash, DSpark):
        plain = replace(place, kernels="reference", dtype=training_dtype(place))
        student = build_learned(name, stored, plain, target.model)
    return DrafterPlan(description, drafter, drafter, weights, num_drafts, suspects, student)


def _suspects(
    stored: DrafterFormat, made_for: str | None, model: str, states: str
) -> Iterator[str]:
    """Why few of its drafts might be accepted, the likeliest first."""
    tokens = stored.trained_tokens
    if is_scant := tokens is not None and tokens < ENOUGH_TOKENS:
        yield f"it was trained on too little data, {tokens:,} tokens"
    if made_for is None:
        yield f"it was trained for another model than {model}"
    elif Path(made_for).expanduser().resolve() != Path(model).expanduser().resolve():
        yield f"it was trained for {made_for}, and {model} may have other weights"
    if stored.unread:
        yield f"it needs config keys that jspec does not know: {', '.join(stored.unread)}"
    if not is_scant:
        yield "it was trained on too little text, or on text of another kind"
    if tokens is None:
        yield f"it should read other states than {states}"
    yield "or the prompts lack the chat template that it was trained with"


def build_learned(
    name: str, stored: DrafterFormat, place: Placement, target: Model, max_length: int | None = None
) -> LearnedDrafter:
    if problems := list(_misfits(stored, target)):
        remedy = "Use a drafter that was trained for this target, or make one with `jspec train`."
        raise SetupError(*(f"The drafter {name} {problem}. {remedy}" for problem in problems))
    with blaming(name):
        blueprint = Blueprint(
            config=parse_config(stored.layers),
            place=place,
            taps=stored.taps,
            target_size=stored.target_size,
            draft_vocab_size=stored.draft_vocab_size,
            max_length=max_length or target.max_positions,
            own_embedding=stored.own_embedding,
            own_head=stored.own_head,
            renamed=stored.renamed,
        )
        if stored.layout == BUILT_IN:
            return DeepSeekDSpark(blueprint, **stored.options)
        return pkgutil.resolve_name(LEARNED[stored.method])(blueprint, **stored.options)


def training_dtype(place: Placement) -> np.dtype:
    half = place.platform != "cpu" and place.dtype == jnp.bfloat16
    return np.dtype(jnp.bfloat16 if half else np.float32)


def _apply_options(drafter: LearnedDrafter, name: str, speculative: SpeculativeConfig) -> None:
    asked, threshold = speculative.enable_adaptive_verification, speculative.confidence_threshold
    if isinstance(drafter, DSpark) and drafter.confidence_head is not None:
        least = _LEAST_SURVIVAL if threshold is None else threshold
        drafter.least_survival = 0.0 if asked is False else least
    elif asked or threshold is not None:
        key = "enable_adaptive_verification" if asked else "confidence_threshold"
        raise SetupError(f"{key} needs a confidence head, and {name} has none. Leave it out.")


def _misfits(stored: DrafterFormat, target: Model) -> Iterator[str]:
    layers, vocab = target.num_layers, stored.layers["vocab_size"]
    if stored.target_size != target.hidden_size:
        yield f"reads a hidden size of {stored.target_size}, not the target's {target.hidden_size}"
    elif not (stored.own_embedding and stored.own_head and stored.taps):
        size, lent = stored.layers["hidden_size"], target.embed_tokens.weight.stored_shape[1]
        if size != lent:
            yield f"has a hidden size of {size}, and the target's embedding and head have {lent}"
    if vocab != target.vocab_size:
        yield f"is for a vocabulary of {vocab:,} tokens, and the target has {target.vocab_size:,}"
    elif stored.options.get("mask_token_id", 0) >= vocab:
        yield f"masks with token {stored.options['mask_token_id']}, past the last, {vocab - 1}"
    if stored.target_layers not in (None, layers):
        yield f"is for a target of {stored.target_layers} layers, and this one has {layers}"
    elif not all(0 <= tap <= layers for tap in stored.taps):
        yield f"taps layers {list(stored.taps)}, and the target has {layers}"
