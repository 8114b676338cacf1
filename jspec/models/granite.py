"""Granite 3: Llama with constant gains on embeddings, scores, each block's output and logits."""

import functools
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float, Int, PyTree

from jspec.layers import (
    AnyBlock,
    FeedForward,
    LayerOutput,
    Mixer,
    Placement,
    RMSNorm,
    TransformerLayer,
)
from jspec.layers.norm import for_kernels
from jspec.layers.transformer_layer import Stream
from jspec.models._model import Config
from jspec.models.llama import Llama
from jspec.pallas_kernels import add_and_norm


class GraniteLayer(TransformerLayer):
    def __init__(
        self, mixer: Mixer, mlp: FeedForward, norm: Callable[[], RMSNorm], gain: float
    ) -> None:
        super().__init__(mixer, mlp, norm)
        self.gain = gain

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        x, normed = add_and_norm(x, update, for_kernels(self.input_layernorm), block.kernels)
        mixed, norm = self.self_attn(normed, block, cache), self.post_attention_layernorm
        x, normed = add_and_norm(x, mixed.x * self.gain, for_kernels(norm), block.kernels)
        return x, mixed._replace(x=self.mlp(normed, block) * self.gain)


class Granite(Llama):
    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.embed_gain = float(config.embedding_multiplier)
        self.logit_gain = 1 / float(config.logits_scaling)

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        norm = functools.partial(self.make_norm, config, place)
        return GraniteLayer(mixer, mlp, norm, config.residual_multiplier)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        scale = config.attention_multiplier
        return super().attention_options(config, place, index) | {"scale": scale}

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return super().embed(tokens) * self.embed_gain

    def finish_logits(self, raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return raw * self.logit_gain


ARCHITECTURE = Granite
