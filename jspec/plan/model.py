"""One model's part of the plan: its config, its modules without values, and their tensors."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from convert import Checkpoint, Repository, Tensor, open_checkpoint
from jspec.errors import SetupError
from jspec.layers import Placement, Weight
from jspec.models import Model, Source, find_architecture
from jspec.plan.hf import parse_config

_LEARNED_DRAFTER_KEYS = {"speculators_model_type", "draft_vocab_size", "dflash_config"}
_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_IN_A_LAYER = re.compile(r"\.\d+\.")


class Stored(NamedTuple):
    tensor: Tensor
    source: Source


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    by_parameter: dict[str, Stored]

    def fetch(self) -> None:
        """Download them, and make the one check that headers cannot."""
        self.checkpoint.fetch()
        head = self.checkpoint.tensors.get(_HEAD)
        if head is None or _HEAD in self.by_parameter:
            return
        table = self.by_parameter[_EMBEDDING].tensor
        if not np.array_equal(head.view()[::16], table.view()[::16]):
            raise SetupError(
                f"{self.checkpoint.repository.name} ties its head to its embedding, yet stores a "
                f"different {_HEAD}. Set tie_word_embeddings to false in its config.json."
            )


def read_config(repository: Repository) -> dict[str, Any]:
    config = repository.read_json("config.json")
    if config is None:
        raise SetupError(
            f"{repository.name} has no config.json. Name a model in Hugging Face's format, as "
            "written by save_pretrained."
        )
    if "quantization_config" in config or repository.has("hf_quant_config.json"):
        raise SetupError(
            f"{repository.name} is quantised (quantization_config), which is not supported. "
            "Use the float32, bfloat16 or float16 checkpoint."
        )
    if learned := sorted(_LEARNED_DRAFTER_KEYS & config.keys()):
        raise SetupError(
            f"{repository.name} is a drafter that reads its target's hidden states (its config "
            f"has {learned[0]}), which is not supported. Use a draft model, or method 'ngram'."
        )
    return config


def build_model(name: str, config: dict[str, Any], place: Placement) -> Model:
    """The model's modules, with shapes in place of values."""
    try:
        return find_architecture(config.get("model_type"))(parse_config(config), place)
    except SetupError as error:
        raise SetupError(f"{name}: {error}") from error
    except Exception as error:  # transformers has no one error for a config that it rejects.
        reason = " ".join(str(error).split())
        raise SetupError(f"{name} has a bad config.json ({reason}). Correct it.") from error


def parameters(module: nnx.Module) -> dict[str, Weight]:
    """The module's weights by dotted name."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, Weight)
    }


def match_weights(model: Model, repository: Repository, load_format: str) -> Weights | None:
    """Find every parameter in the checkpoint, from headers alone. None stands for random ones."""
    if load_format == "dummy":
        return None
    checkpoint = open_checkpoint(repository, load_format)
    names = {name.removeprefix(model.checkpoint_prefix): name for name in checkpoint.tensors}
    found, used, missing, misfits = {}, set(), [], []
    for parameter, weight in parameters(model).items():
        source = model.source(parameter)
        name = names.get(source.name.removeprefix(model.checkpoint_prefix))
        if name is None and parameter == _EMBEDDING and model.lm_head is None:
            name = names.get(_HEAD)  # Of a tied pair, either may be the one saved.
        if name is None:
            missing.append(source.name)
            continue
        tensor, expected = checkpoint.tensors[name], _stored_shape(weight.get_value(), source)
        if tensor.shape != expected:
            misfits.append(f"{name} is {list(tensor.shape)}, not {list(expected)}")
        elif not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
            misfits.append(f"{name} is {tensor.dtype}, not a 16- or 32-bit float")
        found[parameter] = Stored(tensor, source)
        used.add(name)
    unused = [
        name
        for name in checkpoint.tensors
        if name not in used and _IN_A_LAYER.search(name) and not _BUFFERS.search(name)
    ]

    remedy = "Use a complete checkpoint, with the config.json that it was saved with."
    if problems := [
        f"{repository.name} {fault}: {_some(examples)}. {remedy}"
        for fault, examples in (
            ("lacks tensors", missing),
            ("has tensors that do not fit its config", misfits),
            ("has layer tensors that its config has no place for", unused),
        )
        if examples
    ]:
        raise SetupError(*problems)
    return Weights(checkpoint, found)


def _stored_shape(value: jax.ShapeDtypeStruct, source: Source) -> tuple[int, ...]:
    shape = (value.shape[0] * source.parts, *value.shape[1:])
    return shape[::-1] if source.transposed else shape


def _some(examples: list[str], shown: int = 3) -> str:
    examples = list(dict.fromkeys(examples))
    rest = f"; and {len(examples) - shown} more" if len(examples) > shown else ""
    return "; ".join(examples[:shown]) + rest
