"""Muse Glimmer's language model: Gemma 2's layers, with gated attention, and rope in only some."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.layers import (
    Attention,
    Fusion,
    GatedMLP,
    Linear,
    Placement,
    RMSNorm,
    Rope,
    TransformerLayer,
)
from jspec.layers.norm import unit_rms
from jspec.models._model import Config
from jspec.models.gemma2 import SandwichLayer
from jspec.models.llama import Llama
from jspec.pallas_kernels import soft_cap


class MuseAttention(Attention):
    """Its gates have a projection of their own, and its queries and keys a norm with no gain."""

    def __init__(
        self, place: Placement, *, embed: int, heads: int, eps: float, **options: Any
    ) -> None:
        super().__init__(place, embed=embed, heads=heads, **options)
        self.gate_proj = Linear((heads * self.head_dim, embed), ("heads", "embed"), self.place)
        self.projections = Fusion("q_proj", "gate_proj", "k_proj", "v_proj")
        self.gated, self.eps = True, eps

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        parts = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in self.projections(self, x))
        queries, gates, keys, values = parts
        pairs = jnp.concatenate([unit_rms(queries, self.eps), gates], -1)
        flat = [y.reshape(*x.shape[:2], -1) for y in (pairs, unit_rms(keys, self.eps), values)]
        return jnp.concatenate(flat, -1)


class MuseGlimmer(Llama):
    checkpoint_prefix = "model.language_model."
    attention = MuseAttention

    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.eps, self.logit_gain = config.rms_norm_eps, config.output_multiplier
        self.logit_cap = config.final_logit_softcapping

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        embed = config.hidden_size
        layer = SandwichLayer(
            self.make_mixer(config, place, index),
            GatedMLP(embed, config.intermediate_size, config.hidden_activation, place, bias=False),
            functools.partial(RMSNorm, embed, config.rms_norm_eps, place, offset=1.0),
        )
        for norm in layer.post_attention_layernorm, layer.post_feedforward_layernorm:
            norm.eps = config.post_norm_eps
        return layer

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        return (
            super().make_rope(config, head_dim, index) if config.layer_rope_theta[index] else None
        )

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        own = {"scale": config.qk_scale_factor * config.head_dim**-0.5, "eps": config.rms_norm_eps}
        return super().attention_options(config, place, index) | own

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return unit_rms(super().embed(tokens), self.eps)

    def finish_logits(self, raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return soft_cap(raw * self.logit_gain, self.logit_cap)


ARCHITECTURE = MuseGlimmer
