"""`hf_overrides`: a user's changes to a model's config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jspec.api.config import EngineConfig
from jspec.convert import Repository
from jspec.loader.hf import parse_config
from jspec.loader.model import read_config
from jspec.utils.errors import SetupError

_ROPE = "rope_scaling", "rope_parameters"  # Its older name, and its newer.
_ROPE_BASICS = "rope_theta", "partial_rotary_factor"


def with_overrides(repository: Repository, config: EngineConfig) -> Repository:
    """Whatever reads the result's config.json finds the changes in it."""
    if not (overrides := config.hf_overrides):
        return repository
    stored = read_config(repository)
    try:
        if callable(overrides):
            changed = overrides(parse_config(stored)).to_dict()
        else:
            changed = updated(stored, overrides)
    except Exception as error:  # Users' code can raise anything.
        raise SetupError(
            f"Cannot apply hf_overrides ({error!r:.300}). Give a dict of config.json's keys, or a "
            "function that takes transformers' config and returns it."
        ) from error
    return replace(repository, replaced={"config.json": changed})


def updated(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model's `text_config` is updated key by key, and can be left unnamed."""
    section = "llm_config" if "llm_config" in config else "text_config"
    if isinstance(text := config.get(section), dict):
        own = {key: value for key, value in changes.items() if key in config}
        inner = {key: value for key, value in changes.items() if key in text or key not in own}
        inner |= inner.pop(section, {}) | own.pop(section, {})
        return config | own | {section: updated(text, inner)}
    if changes.keys().isdisjoint([*_ROPE, *_ROPE_BASICS]):
        return config | dict(changes)

    # The file and the changes may each have either name, and the base inside it or beside it.
    before = _rope(config)
    rope = before if changes.keys().isdisjoint(_ROPE) else _rope(changes)
    basics = _only(before, _ROPE_BASICS) | _only(changes, _ROPE_BASICS)
    rope = basics | rope | _only(changes, _ROPE_BASICS)
    rest = {key: value for key, value in (config | dict(changes)).items() if key not in _ROPE}
    return rest | {"rope_parameters" if "rope_parameters" in config else "rope_scaling": rope}


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(next(filter(None, map(config.get, _ROPE)), {}))


def _only(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: mapping[key] for key in keys if key in mapping}
