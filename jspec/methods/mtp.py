"""Finds a target's MTP head: in its own checkpoint, in another, or alone in a folder."""

import re
from typing import Any

from flax import nnx

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.api.config.speculative import DEFAULT_DRAFTS, MAX_DRAFTS, DefaultDrafts
from jspec.convert import (
    CheckpointError,
    Repository,
    tensor_names,
)
from jspec.drafters.mtp import MTPDrafter
from jspec.drafters.relay import Relay
from jspec.layers import Placement
from jspec.loader.model import text_setting
from jspec.loader.weight_mapping import list_examples
from jspec.loader.weights import plan_weights
from jspec.methods.base import DrafterPlan, Target, refuse_inapplicable
from jspec.models import MTPHead, MTPModules
from jspec.utils.errors import SetupError

USE_MTP = """speculative_config={"method": "mtp", "num_speculative_tokens": K}"""
_COUNTS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"


def plan_mtp(
    head: MTPHead,
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target,
) -> DrafterPlan:
    refuse_inapplicable(speculative, "mtp")
    _locate_head(repository, head, config.load_format)
    heads = _modules(head, repository, speculative, config.load_format, target)
    module = MTPModules(heads) if heads[1:] else head
    inherited = config.quantization if repository is target.repository else None
    quantization = speculative.quantization or inherited
    weights = plan_weights(module, repository, config.load_format, quantization, place)
    length = speculative.max_model_len or target.model.max_positions
    drafters = [MTPDrafter(each, length) for each in heads]
    suspects = "the head comes from another model, or was not fine-tuned or quantised with this one"
    drafts = int(max(len(heads), speculative.num_speculative_tokens or DEFAULT_DRAFTS))
    if not heads[1:]:
        description = f"the MTP head in {repository.name}"
        return DrafterPlan(description, drafters[0], module, weights, drafts, suspects)
    description = f"{len(heads)} MTP modules in {repository.name}"
    return DrafterPlan(description, Relay(drafters), module, weights, drafts, suspects)


def _modules(
    first: MTPHead,
    repository: Repository,
    speculative: SpeculativeConfig,
    load_format: str,
    target: Target,
) -> list[MTPHead]:
    """Those that the config counts, as far as they are stored and there are drafts for them."""
    counted = text_setting(target.config, *_COUNTS)
    first.modules = count = min(max(counted, 1), MAX_DRAFTS) if type(counted) is int else 1
    if count > 1 and load_format != "dummy":
        names = tensor_names(repository, load_format)
        prefixes = map(first.layer_prefix, range(count))
        count = [*(any(n.startswith(prefix) for n in names) for prefix in prefixes), 0].index(0)
    if first.selected:  # Later drafts reuse its selection, and so must be its own.
        count = 1
    elif not isinstance(asked := speculative.num_speculative_tokens, DefaultDrafts | None):
        count = min(count, asked)
    heads = [first]
    for number in range(1, count):
        heads.append(head := nnx.clone(first))
        head.number = number
    return heads


def check_name(name: str, error: CheckpointError) -> None:
    """Users guess a class's name, such as DeepSeekV3MTP, for the head."""
    if re.fullmatch(r"\w*(mtp|nextn)\w*", name, re.IGNORECASE):
        raise SetupError(
            f"There is no model {name}: an MTP head is part of its target's checkpoint. Leave the "
            f"name out, and use {USE_MTP}."
        ) from error


def holds_head(
    repository: Repository, head: MTPHead, target_config: dict[str, Any], load_format: str
) -> bool:
    """Whether a drafter's repository is there for its head, and not as a draft model."""
    config = repository.read_json("config.json") or target_config
    alike = all(
        str(text_setting(config, key)).removesuffix("_text")
        == str(text_setting(target_config, key)).removesuffix("_text")
        for key in ("model_type", "hidden_size")
    )
    return alike and (load_format == "dummy" or head.locate(tensor_names(repository, load_format)))


def _locate_head(repository: Repository, head: MTPHead, load_format: str) -> None:
    if load_format == "dummy" or head.locate(tensor_names(repository, load_format)):
        return
    names = ["embedding_norm", "hidden_norm", "projection"]
    expected = list_examples([head.tensor_name(f"{name}.weight") for name in names])
    raise SetupError(
        f"{repository.name} has no MTP head: it lacks {expected}, and the rest of "
        f"{head.checkpoint_prefix}*. Quantisers often drop it. Take it from the original "
        'checkpoint by adding "model": NAME to speculative_config (only the files that hold it '
        "are fetched), or use method 'ngram'."
    )
