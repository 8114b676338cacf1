"""DeepSeek-V4: compressed attention, hyper-connections, and experts that may go by token id."""

import re

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.layers import Block, HyperHead, LayerOutput, Linear, Placement
from jspec.layers.hyper_connections import Streams
from jspec.models._deepseek_v4_layers import (
    UNREAD,
    make_attention,
    make_layer,
    make_manifold,
    make_norm,
    published_name,
)
from jspec.models._model import ALL_STREAMS, Config, Model
from jspec.models._mtp import MTPHead
from jspec.models._stored import Source

_IN_TRANSFORMERS = {  # In order. It saves most tensors under their published names.
    r"^embed\.": "embed_tokens.",
    r"^hc_head_": "hc_head.hc_",
    r"^head\.": "lm_head.",
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"\.attn_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"indexer\.(compressor\.)?": "compressor.indexer.",
    r"weights_proj": "scorer.weights_proj",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.norm\.": ".kv_norm.",
    r"q_norm": "q_a_norm",
    r"attn_sink": "sinks",
    r"\.ape": ".position_bias",
    r"gate\.bias": "gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class DeepSeekV4Head(MTPHead):
    """It reads and gives all the streams. The next token's embedding is added to each."""

    checkpoint_prefix = "mtp.0."
    renamed = {
        "embedding_norm": "enorm",
        "hidden_norm": "hnorm",
        "output_norm": "norm",
        "projection": "h_proj",
        "decoder.": "",
    }

    def __init__(self, config: Config, place: Placement) -> None:
        embed, decoder = config.hidden_size, make_attention(config, place, "sliding_attention")
        super().__init__(
            make_layer(config, place, decoder), lambda: make_norm(config, place), embed, place
        )
        self.e_proj, self.projection = (
            Linear((embed, embed), (None, "embed"), place) for _ in range(2)
        )
        self.hc_head = HyperHead(make_manifold(config), place)
        self.hidden_size = config.hc_mult * embed

    @property
    def taps(self) -> tuple[int, ...]:
        return (ALL_STREAMS,)

    def tensor_name(self, parameter: str) -> str:
        return super().tensor_name(published_name(parameter))

    def owns(self, tensor: str) -> bool:
        return super().owns(tensor) and not UNREAD.search(tensor)

    def __call__(
        self,
        embedded: Float[Array, "rows width embed"],
        hidden: Streams,
        block: Block,
        cache: PyTree,
    ) -> LayerOutput:
        x = self.projection(self.hidden_norm(self.hc_head.manifold.apart(hidden)), jnp.float32)
        x += self.e_proj(self.embedding_norm(embedded), jnp.float32)[:, :, None]
        return self.decoder(x.reshape(hidden.shape), block, cache)

    def leave(self, x: Streams) -> Float[Array, "rows embed"]:
        return self.output_norm(self.hc_head(x))


class DeepSeekV4(Model):
    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
        self.layers = nnx.List(
            make_layer(config, place, make_attention(config, place, kind), hashed=mlp == "hash_moe")
            for kind, mlp in kinds
        )
        self.hc_head, self.norm = HyperHead(make_manifold(config), place), make_norm(config, place)
        self.streams = config.hc_mult
        # A checkpoint with a vision tower has corrections in every layer, used or not.
        hashed = (i for i, kind in enumerate(config.mlp_layer_types) if kind == "hash_moe")
        self.unused = tuple(f"layers.{index}.ffn.gate.bias" for index in hashed)

    def leave(self, x: Streams) -> Float[Array, "rows width embed"]:
        return super().leave(self.hc_head(x))

    def make_mtp_head(self, config: Config, place: Placement) -> DeepSeekV4Head:
        return DeepSeekV4Head(config, place)

    def tensor_name(self, parameter: str) -> str:
        return published_name(parameter)

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """As published, as transformers holds them, and as it saves one that it renames wrongly."""
        published, *fused = super().sources(parameter, outputs)
        name, (held, *fused) = published.name, map(_in_transformers, [published, *fused])
        return [published, held, *fused, Source(name.replace("attn.kv_norm", "attn.norm"))]

    def owns(self, tensor: str) -> bool:
        return not ("mtp." in tensor or UNREAD.search(tensor) or tensor.endswith(self.unused))


def _in_transformers(source: Source) -> Source:
    name = source.name
    for published, theirs in _IN_TRANSFORMERS.items():
        name = re.sub(published, theirs, name)
    return source._replace(name=name)


ARCHITECTURE = DeepSeekV4
