"""Llama 1 to 3, and models in its format such as SmolLM2."""

import functools
from typing import Any

from flax import nnx

from jspec.layers import Attention, GatedMLP, Placement, RMSNorm, Rope, TransformerLayer
from jspec.models._model import Config, Model


class Llama(Model):
    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        embed, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or embed // heads
        rope = config.rope_parameters
        attention = functools.partial(
            Attention,
            place,
            embed=embed,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            rope=Rope.from_parameters(rope, head_dim),
            **self.attention_options(config),
        )
        mlp = functools.partial(GatedMLP, embed, config.intermediate_size, config.hidden_act)
        mlp_bias = getattr(config, "mlp_bias", False)
        norm = functools.partial(RMSNorm, embed, config.rms_norm_eps, place)
        self.layers = nnx.List(
            TransformerLayer(attention(), mlp(place, bias=mlp_bias), norm)
            for _ in range(config.num_hidden_layers)
        )
        self.norm = norm()

        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            self.window = config.sliding_window
        if rope.get("rope_type") == "yarn":
            stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
            self.max_positions = max(self.max_positions, stretched)

    def attention_options(self, config: Config) -> dict[str, Any]:
        return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


ARCHITECTURE = Llama
