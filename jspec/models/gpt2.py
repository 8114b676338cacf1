"""GPT-2. Its checkpoints store matrices as [inputs, outputs], with q, k and v in one."""

import functools
import re

from flax import nnx
from jaxtyping import Array, Float

from jspec.layers import MLP, AnyBlock, Attention, Embedding, LayerNorm, Placement, TransformerLayer
from jspec.models._model import Config, Model
from jspec.models._stored import Source


class GPT2(Model):
    checkpoint_prefix = "transformer."
    renamed = {
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "norm": "ln_f",
        "self_attn": "attn",
        **{f"{part}_proj": "c_attn" for part in "qkv"},
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    }

    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        embed, heads = config.n_embd, config.n_head
        norm = functools.partial(LayerNorm, embed, config.layer_norm_epsilon, place)
        scale = (embed // heads) ** -0.5 if config.scale_attn_weights else 1.0

        def layer(depth: int) -> TransformerLayer:
            attention = Attention(
                place,
                embed=embed,
                heads=heads,
                kv_heads=heads,
                head_dim=embed // heads,
                qkv_bias=True,
                output_bias=True,
                scale=scale / depth if config.scale_attn_by_inverse_layer_idx else scale,
            )
            hidden = config.n_inner or 4 * embed
            mlp = MLP(embed, hidden, config.activation_function, place, bias=True)
            return TransformerLayer(attention, mlp, norm)

        self.embed_positions = Embedding((config.n_positions, embed), ("positions", "embed"), place)
        self.layers = nnx.List(layer(index + 1) for index in range(config.n_layer))
        self.norm = norm()

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        source = Source(self.tensor_name(parameter), parameter.endswith("_proj.weight"))
        if fused := re.search(r"\.([qkv])_proj\.", parameter):
            return [source.part("qkv".index(fused[1]), 3, outputs)]
        return [source]

    def enter(self, block: AnyBlock) -> Float[Array, "rows width embed"]:
        return self.embed(block.tokens) + self.embed_positions(block.positions)


ARCHITECTURE = GPT2
