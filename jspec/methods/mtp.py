"""Finds a target's MTP head: in its own checkpoint, in another, or alone in a folder."""

import re
from typing import Any

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.convert import (
    CheckpointError,
    Repository,
    tensor_names,
)
from jspec.drafters.mtp import MTPDrafter
from jspec.layers import Placement
from jspec.loader.model import text_setting
from jspec.loader.weight_mapping import list_examples
from jspec.loader.weights import plan_weights
from jspec.methods.base import DrafterPlan, Target, refuse_inapplicable
from jspec.models import MTPHead
from jspec.utils.errors import SetupError

USE_MTP = """speculative_config={"method": "mtp", "num_speculative_tokens": K}"""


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
    inherited = config.quantization if repository is target.repository else None
    quantization = speculative.quantization or inherited
    weights = plan_weights(head, repository, config.load_format, quantization, place)
    drafter = MTPDrafter(head, speculative.max_model_len or target.model.max_positions)
    suspects = "the head comes from another model, or was not fine-tuned or quantised with this one"
    return DrafterPlan(
        f"the MTP head in {repository.name}", drafter, head, weights, suspects=suspects
    )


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
