"""Llama 1 to 3, and models in its format such as SmolLM2.

Most other architectures are this one with some of the `make_` methods replaced.
"""

import functools
import re
from typing import Any, ClassVar

from flax import nnx

from jspec.layers import (
    Activation,
    Attention,
    FeedForward,
    GatedMLP,
    Mixer,
    Placement,
    RMSNorm,
    Rope,
    TransformerLayer,
)
from jspec.models._model import Config, Model

_NOT_TEXT = re.compile(  # The other parts of multimodal checkpoints.
    r"(^|\.)((vision|audio)_tower|(multi_modal|mm)_projector|embed_(vision|audio)|visual)\."
)


class Llama(Model):
    norm_offset = 0.0
    attention: ClassVar[type[Attention]] = Attention

    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.layers = nnx.List(
            self.make_layer(config, place, index) for index in range(config.num_hidden_layers)
        )
        self.norm = self.make_norm(config, place)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("linear", "yarn"):
            trained = rope.get("original_max_position_embeddings") or self.max_positions
            self.max_positions = max(self.max_positions, int(trained * rope["factor"]))

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        return TransformerLayer(mixer, mlp, functools.partial(self.make_norm, config, place))

    def make_norm(self, config: Config, place: Placement, size: int | None = None) -> RMSNorm:
        return RMSNorm(size or config.hidden_size, config.rms_norm_eps, place, self.norm_offset)

    def make_mixer(self, config: Config, place: Placement, index: int) -> Mixer:
        embed, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or embed // heads
        return self.attention(
            place,
            embed=embed,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            rope=self.make_rope(config, head_dim, index),
            **self.attention_options(config, place, index),
        )

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        return Rope.from_parameters(config.rope_parameters, head_dim)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        kinds, bias = getattr(config, "layer_types", None), getattr(config, "attention_bias", False)
        slides = kinds and kinds[index : index + 1] == ["sliding_attention"]
        # transformers gives Llama itself no window, whatever its config holds.
        window = config.sliding_window if slides and type(self) is not Llama else None
        return {"qkv_bias": bias, "output_bias": bias, "window": window}

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        sizes, bias = (
            (config.hidden_size, config.intermediate_size),
            getattr(config, "mlp_bias", False),
        )
        return GatedMLP(*sizes, self.make_activation(config), place, bias=bias)

    def make_activation(self, config: Config) -> Activation:
        return Activation(config.hidden_act)

    def owns(self, tensor: str) -> bool:
        return not _NOT_TEXT.search(tensor)


ARCHITECTURE = Llama
