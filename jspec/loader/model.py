"""A model's config, and its modules without values."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.convert import Checkpoint, Repository, is_drafter, open_checkpoint, read_drafter
from jspec.layers import Indivisible, Placement
from jspec.loader.hf import parse_config
from jspec.loader.weights import plan_weights
from jspec.models import Model, MTPHead, find_architecture, language_model
from jspec.sharding import DATA, Sharding, make_mesh
from jspec.utils.errors import SetupError


def read_config(repository: Repository) -> dict[str, Any]:
    config = repository.read_json("config.json")
    if config is None:
        raise SetupError(
            f"{repository.name} has no config.json. Name a model in Hugging Face's format, as "
            "written by save_pretrained."
        )
    if is_drafter(config) or is_assistant(config):
        raise SetupError(
            f"{repository.name} is a drafter, which cannot run without its target. Name that as "
            """the model, and this in speculative_config={"model": ...}."""
        )
    return config


def is_assistant(config: dict[str, Any]) -> bool:
    """Whether it is the drafter that comes with a Gemma 4."""
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def text_setting(config: dict[str, Any], *keys: str) -> Any:
    """The first of `keys` that is set. A multimodal config may keep it in `text_config`."""
    parts = config, config.get("text_config"), language_model(config)
    sections = [part for part in parts if isinstance(part, dict)]
    return next((part[k] for part in sections for k in keys if part.get(k) is not None), None)


def build_model(name: str, config: dict[str, Any], place: Placement) -> Model:
    """The model's modules, with shapes in place of values."""
    with blaming(name):
        architecture = find_architecture(language_model(config).get("model_type"))
        build = functools.partial(architecture, _text_config(config))
        try:
            return build(place)
        except Indivisible as error:
            sizes = ", ".join(str(ways) for ways in range(1, 129) if _divides(build, place, ways))
            remedy = f"Use a tensor parallel size of: {sizes}." if sizes else "Use fewer replicas."
            raise Indivisible(f"{error} {remedy}") from error


def _divides(build: Callable[[Placement], Model], place: Placement, ways: int) -> bool:
    mesh = make_mesh(None, ways=ways, replicas=place.split.mesh.shape[DATA])
    split = Sharding.over(mesh, whole_experts=place.split.whole_experts)
    try:
        build(replace(place, split=split))
    except Indivisible:
        return False
    return True


def build_head(model: Model, name: str, config: dict[str, Any], place: Placement) -> MTPHead | None:
    with blaming(name):
        return model.make_mtp_head(_text_config(config), place)


def check_checkpoint(repository: Repository, load_format: str) -> Checkpoint:
    """All of a checkpoint, once its headers show that jspec can run it."""
    if read_drafter(repository, load_format, 0):
        raise SetupError(
            f"{repository.name} is a drafter that reads its target's states. Only whole models can "
            "be converted: use it as it is."
        )
    place = Placement(Sharding.over(make_mesh(None)), "cpu", np.dtype(np.float32))
    model = build_model(repository.name, read_config(repository), place)
    plan_weights(model, repository, load_format, None, place)
    return open_checkpoint(repository, load_format)


def _text_config(config: dict[str, Any]) -> Any:
    inner = language_model(config)
    kind = find_architecture(inner["model_type"]).config_type or inner["model_type"]
    parsed = parse_config(inner | {"model_type": kind}).get_text_config()
    for key in "tie_word_embeddings", "index_share_for_mtp_iteration":
        if config.get(key) is not None:  # Beside `text_config`, which it overrides.
            setattr(parsed, key, config[key])
    return parsed


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise type(error)(f"{name}: {error}") from error
    except Exception as error:  # transformers has no one error for a config that it rejects.
        reason = " ".join(str(error).split())
        raise SetupError(f"{name} has a bad config.json ({reason}). Correct it.") from error
