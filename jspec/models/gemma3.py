"""Gemma 3's language model: sliding windows in most layers, and a norm on each side of a block."""

import functools
import re
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float, Int, PyTree

from jspec.layers import (
    AnyBlock,
    FeedForward,
    GatedMLP,
    LayerOutput,
    Mixer,
    Placement,
    RMSNorm,
    Rope,
    TransformerLayer,
)
from jspec.layers.norm import for_kernels
from jspec.layers.transformer_layer import Stream
from jspec.models._model import Config
from jspec.models.qwen3 import Qwen3
from jspec.pallas_kernels import add_and_norm
from jspec.utils.errors import SetupError

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class SandwichLayer(TransformerLayer):
    def __init__(self, mixer: Mixer, mlp: FeedForward, norm: Callable[[], RMSNorm]) -> None:
        super().__init__(mixer, mlp, norm)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        x, normed = add_and_norm(x, update, for_kernels(self.input_layernorm), block.kernels)
        mixed = self.self_attn(normed, block, cache)
        update = self.post_attention_layernorm(mixed.x)
        x, normed = add_and_norm(
            x, update, for_kernels(self.pre_feedforward_layernorm), block.kernels
        )
        return x, mixed._replace(x=self.post_feedforward_layernorm(self.mlp(normed, block)))


class Gemma3(Qwen3):
    norm_offset = 1.0

    def __init__(self, config: Config, place: Placement) -> None:
        if used := [key for key in _UNSUPPORTED if getattr(config, key, None)]:
            raise SetupError(f"{used[0]} is not supported. Use a checkpoint without it.")
        super().__init__(config, place)
        self.embed_gain = float(place.dtype.type(config.hidden_size**0.5))  # Rounded, as trained.

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        sizes = config.hidden_size, config.intermediate_size
        return SandwichLayer(
            self.make_mixer(config, place, index),
            GatedMLP(*sizes, config.hidden_activation, place, bias=False),
            functools.partial(self.make_norm, config, place),
        )

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope:
        return Rope.from_parameters(config.rope_parameters[config.layer_types[index]], head_dim)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        scale = config.query_pre_attn_scalar**-0.5
        return super().attention_options(config, place, index) | {"scale": scale}

    def owns(self, tensor: str) -> bool:
        return not re.search(r"(^|\.)(vision_tower|multi_modal_projector)\.", tensor)

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return super().embed(tokens) * self.embed_gain


ARCHITECTURE = Gemma3
