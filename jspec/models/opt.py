"""OPT. The 350M model normalises after each block, and has embeddings narrower than its layers."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.layers import (
    MLP,
    AnyBlock,
    Attention,
    Embedding,
    LayerNorm,
    Linear,
    Placement,
    TransformerLayer,
)
from jspec.models._model import Config, Model

_POSITION_OFFSET = 2  # The table's first two rows are unused.


class OPT(Model):
    renamed = {
        "input_layernorm": "self_attn_layer_norm",
        "post_attention_layernorm": "final_layer_norm",
        "decoder.norm": "decoder.final_layer_norm",
        "o_proj": "out_proj",
        "mlp.up_proj": "fc1",
        "mlp.down_proj": "fc2",
    }

    def __init__(self, config: Config, place: Placement) -> None:
        embed, narrow = config.hidden_size, config.word_embed_proj_dim
        super().__init__(config, place, narrow)
        heads, bias, pre_norm = (
            config.num_attention_heads,
            config.enable_bias,
            config.do_layer_norm_before,
        )
        norm = functools.partial(LayerNorm, embed, 1e-5, place)

        def layer() -> TransformerLayer:
            attention = Attention(
                place,
                embed=embed,
                heads=heads,
                kv_heads=heads,
                head_dim=embed // heads,
                qkv_bias=bias,
                output_bias=bias,
            )
            mlp = MLP(embed, config.ffn_dim, config.activation_function, place, bias=bias)
            return TransformerLayer(attention, mlp, norm, pre_norm=pre_norm)

        positions = config.max_position_embeddings + _POSITION_OFFSET
        self.embed_positions = Embedding((positions, embed), ("positions", "embed"), place)
        self.layers = nnx.List(layer() for _ in range(config.num_hidden_layers))
        self.norm = norm() if pre_norm and not config._remove_final_layer_norm else None
        projected = narrow != embed
        self.project_in = Linear((embed, narrow), ("embed", None), place) if projected else None
        self.project_out = Linear((narrow, embed), (None, "embed"), place) if projected else None

    def tensor_name(self, parameter: str) -> str:
        in_decoder = not parameter.startswith("lm_head.")
        return super().tensor_name(f"decoder.{parameter}" if in_decoder else parameter)

    def enter(self, block: AnyBlock) -> Float[Array, "rows width embed"]:
        x = self.embed(block.tokens)
        if self.project_in is not None:
            x = self.project_in(x, jnp.float32)
        return x + self.embed_positions(block.positions + _POSITION_OFFSET)

    def leave(self, x: Float[Array, "rows width embed"]) -> Float[Array, "rows width narrow"]:
        x = super().leave(x)
        return x if self.project_out is None else self.project_out(x, jnp.float32)


ARCHITECTURE = OPT
