"""Olmo 3: a norm after each block and none before it, and sliding windows in most layers."""

import functools
from collections.abc import Callable
from typing import Any

from jaxtyping import PyTree

from jspec.layers import (
    AnyBlock,
    FeedForward,
    JointNormAttention,
    LayerOutput,
    Mixer,
    Placement,
    RMSNorm,
    Rope,
    TransformerLayer,
)
from jspec.layers.transformer_layer import Stream
from jspec.models._model import Config
from jspec.models.llama import Llama


class OlmoLayer(TransformerLayer):
    def __init__(self, mixer: Mixer, mlp: FeedForward, norm: Callable[[], RMSNorm]) -> None:
        super().__init__(mixer, mlp, norm)
        del self.input_layernorm
        self.post_feedforward_layernorm = norm()

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        x = x if update is None else x + update
        mixed = self.self_attn(x, block, cache)
        x += self.post_attention_layernorm(mixed.x)
        return x, mixed._replace(x=self.post_feedforward_layernorm(self.mlp(x, block)))


class Olmo3(Llama):
    attention = JointNormAttention
    renamed = JointNormAttention.renamed

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        return OlmoLayer(mixer, mlp, functools.partial(self.make_norm, config, place))

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope:
        return Rope.from_parameters(config.rope_parameters[config.layer_types[index]], head_dim)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return super().attention_options(config, place, index) | {"eps": config.rms_norm_eps}


ARCHITECTURE = Olmo3
