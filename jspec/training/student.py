"""The drafter being trained: its shape for a target, its first values, and its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jspec.convert.drafters import speculators
from jspec.convert.drafters.description import DrafterConfig, eagle3_taps, spread_taps
from jspec.drafters.eagle3 import Eagle3
from jspec.layers import Placement
from jspec.loader.weight_mapping import EMBEDDING, HEAD, parameters
from jspec.methods.learned import FROZEN, build_learned, training_dtype
from jspec.models import Model
from jspec.plan import Plan
from jspec.sharding import Sharding, make_mesh
from jspec.training.options import TrainConfig
from jspec.training.teacher import values_of
from jspec.utils.errors import SetupError

Values = dict[str, Any]
"""Arrays by parameter name."""

_FIRST_LOGITS = 2  # Their standard deviation, before training.


class _Head(NamedTuple):
    """Stands in for the target, with the student's copy of its head."""

    logits: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Student:
    config: dict[str, Any]
    """Its config.json."""
    drafter: Any
    """Without values."""
    drafts: int
    dtype: np.dtype
    """Of its arithmetic. The values that it learns are float32."""
    finish_logits: Callable[[Array], Array]
    """The target's."""

    @classmethod
    def design(cls, plan: Plan, options: TrainConfig) -> Self:
        drafts = options.drafts or (3 if options.method == "eagle3" else 7)
        name, checkpoint = plan.config.model, plan.weights.checkpoint
        stored = checkpoint and checkpoint.repository.read_json("config.json")
        config = speculators.envelope(
            options.method,
            str(Path(name).expanduser().resolve()) if Path(name).expanduser().is_dir() else name,
            (stored or {}).get("architectures") or [],
            drafts,
            _keys(plan.target, options, drafts) | {"dtype": plan.place.dtype.name},
        )
        described = speculators.describe(
            DrafterConfig("to train", config), {}, plan.target.num_layers
        )
        if (lent := plan.target.embed_tokens.weight.stored_shape[1]) != plan.target.hidden_size:
            raise SetupError(
                f"{name} has an embedding of width {lent} and layers of {plan.target.hidden_size}. "
                "Training needs a target in which they are equal."
            )
        described = replace(described, own_embedding=True, own_head=True)
        dtype = training_dtype(plan.place)
        place = Placement(Sharding.over(make_mesh(None)), plan.hardware.platform, dtype)
        drafter = build_learned("to train", described, place, plan.target)
        return cls(config, drafter, drafts, dtype, plan.target.finish_logits)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the values that it learns."""
        weights = parameters(self.drafter).items()
        return {name: weight.stored_shape for name, weight in weights if name not in FROZEN}

    def frozen(self, target: Model, counts: np.ndarray) -> Values:
        """The target's embedding, and its head for the tokens with the highest `counts`."""
        kept = np.sort(np.argsort(-counts, kind="stable")[: self.drafter.draft_vocab_size])
        values = {
            EMBEDDING: values_of(target.embed_tokens.weight).astype(self.dtype),
            HEAD: values_of((target.lm_head or target.embed_tokens).weight)[kept].astype(
                self.dtype
            ),
        }
        offsets = (kept - np.arange(len(kept))).astype(np.int32)
        return values if self.drafter.d2t is None else values | {"d2t": offsets}

    def initial(self, frozen: Values, random: np.random.Generator) -> Values:
        values = {}
        for name, shape in self.shapes.items():
            if name.endswith((".bias", "markov_w2.weight")):
                values[name] = np.zeros(shape, np.float32)
            elif len(shape) == 1:
                values[name] = np.ones(shape, np.float32)
            else:
                spread = 1 if "markov_w1" in name else (2 * shape[1]) ** -0.5
                values[name] = random.standard_normal(shape, np.float32) * np.float32(spread)
        # Heads differ greatly in scale, and this one is frozen.
        variance = frozen[HEAD][:4096].astype(np.float32).var(0).sum()
        gain = float(jax.grad(self.finish_logits)(0.0)) if self.drafter.d2t is None else 1
        values["norm.weight"] *= _FIRST_LOGITS / np.sqrt(variance) / gain
        return values

    def holding(self, values: dict[str, Array]) -> tuple[Any, _Head]:
        """The drafter, and its target. With a whole vocabulary it borrows, as in decoding."""
        drafter = nnx.clone(self.drafter)
        for name, weight in parameters(drafter).items():
            weight.set_value(values[name])
        head = drafter.lm_head
        if drafter.d2t is None:
            drafter.lm_head = None
        return drafter, _Head(lambda hidden: self.finish_logits(drafter.through(head, hidden)))

    def tensors(self, learned: Values, frozen: Values) -> dict[str, np.ndarray]:
        """What its checkpoint holds."""
        dtype, reduced = jnp.dtype(self.config["dtype"]), "d2t" in frozen
        # The `speculators` library takes the target's tables for every method but EAGLE-3.
        copies = [EMBEDDING, HEAD] if isinstance(self.drafter, Eagle3) else [HEAD] * reduced
        tensors = {
            self.drafter.tensor_name(name): np.asarray(value).astype(dtype)
            for name, value in (learned | {name: frozen[name] for name in copies}).items()
        }
        if reduced:
            offsets = tensors["d2t"] = np.asarray(frozen["d2t"], np.int64)
            kept = offsets + np.arange(len(offsets))
            tensors["t2d"] = np.isin(np.arange(self.drafter.vocab_size), kept)
        return tensors


def _keys(target: Model, options: TrainConfig, drafts: int) -> dict[str, Any]:
    chained, size, depth = options.method == "eagle3", target.hidden_size, target.num_layers
    usual = eagle3_taps(depth) if chained else spread_taps(5, depth)
    taps = list(options.taps or sorted({min(max(tap, 1), depth) for tap in usual}))
    if len(set(taps)) < len(taps) or not all(0 <= tap <= depth for tap in taps):
        raise SetupError(f"--taps are {taps}. Give distinct layers from 0 to {depth}.")
    head_dim = math.gcd(size, 128 if size >= 2048 else 64 if size >= 256 else 8)
    heads = size // head_dim
    keys = {
        "draft_vocab_size": min(options.draft_vocab_size, target.vocab_size),
        "transformer_layer_config": {
            "model_type": "llama" if chained else "qwen3",
            "vocab_size": target.vocab_size,
            "hidden_size": size,
            "intermediate_size": 3 * size,
            "num_hidden_layers": options.layers or (1 if chained else 3),
            "num_attention_heads": heads,
            "num_key_value_heads": max(n for n in range(1, 9) if heads % n == 0),
            "head_dim": head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": target.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
    }
    if chained:
        norms = {"norm_before_residual": True, "fc_norm": True, "norm_output": True}
        return keys | norms | {"eagle_aux_hidden_state_layer_ids": taps}
    from_anchor = options.method == "dspark"
    keys |= {
        "aux_hidden_state_layer_ids": taps,
        "block_size": drafts + (not from_anchor),
        "sample_from_anchor": from_anchor,
        "mask_token_id": target.vocab_size - 1,  # Reserved or rare, in every vocabulary.
        "sliding_window_non_causal": True,  # vLLM reads this as the mask of every layer.
    }
    heads_keys = {
        "markov_rank": min(256, size),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    return keys | heads_keys if from_anchor else keys
