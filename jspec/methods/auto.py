"""`speculative_config="auto"`: the checkpoint's own head, a published drafter, or else lookup."""

from dataclasses import replace
from typing import Any

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.api.config.methods import AUTO
from jspec.api.config.speculative import DEFAULT_DRAFTS
from jspec.convert import CheckpointError, tensor_names
from jspec.convert.drafters.built_in import read_built_in
from jspec.layers import Placement
from jspec.loader.model import build_head
from jspec.methods.base import Target
from jspec.utils.console import notice

PUBLISHED = {
    **{
        f"google/gemma-4-{size}-it": f"google/gemma-4-{size}-it-assistant"
        for size in ("E2B", "E4B", "26B-A4B", "31B")
    },
    **{f"Qwen/Qwen3-{n}B": f"deepseek-ai/dspark_qwen3_{n}b_block7" for n in (4, 8, 14)},
    "meta-models/Muse-Glimmer-30B": "meta-models/Muse-Glimmer-30B-assistant",
    "meta-llama/Llama-3.1-8B-Instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
}
"""Drafters from the makers of a model or of a method, by their targets' names on the Hub."""
_NGRAMS = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}


def choose_drafter(config: EngineConfig, place: Placement, target: Target) -> EngineConfig:
    """The config, with what "auto" stands for in its place. The user's other keys are kept."""
    given = config.speculative_config
    if given is None or given.model != AUTO:
        return config
    if _has_dspark(config, target):
        keys, choice = {"method": "dspark"}, "its own DSpark drafter"
    elif _has_head(config, place, target):
        keys, choice = {"method": "mtp"}, "its own MTP head"
    elif name := _published(config):
        keys, choice = {"model": name}, name
    else:
        keys, choice = _lookup(given), "lookup, since it has no MTP head or known drafter"
    notice(f"Drafting for {config.model} with {choice}.")
    usual = {"num_speculative_tokens": given.num_speculative_tokens or DEFAULT_DRAFTS}
    chosen = SpeculativeConfig.from_keys(vars(given) | {"model": None} | usual | keys)
    return replace(config, speculative_config=chosen)


def _has_dspark(config: EngineConfig, target: Target) -> bool:
    if read_built_in(target.repository) is None:
        return False
    return config.load_format == "dummy" or any(
        ".main_proj." in name for name in tensor_names(target.repository, config.load_format)
    )


def _has_head(config: EngineConfig, place: Placement, target: Target) -> bool:
    """Only its tensors can tell, since quantisers drop the head and leave the config as it was."""
    if (head := build_head(target.model, config.model, target.config, place)) is None:
        return False
    is_imagined = config.load_format == "dummy"
    return is_imagined or head.locate(tensor_names(target.repository, config.load_format))


def _published(config: EngineConfig) -> str | None:
    by_name = {target.lower(): drafter for target, drafter in PUBLISHED.items()}
    if (name := by_name.get(str(config.model).lower())) is None:
        return None
    try:
        config.open(name)
    except CheckpointError as error:
        notice(f"{name} drafts for {config.model}, but cannot be opened. {error}")
        return None
    return name


def _lookup(given: SpeculativeConfig) -> dict[str, Any]:
    return {"method": given.lookup} if given.lookup else {"method": "ngram", **_NGRAMS}
