"""Gemma 2: a norm on each side of a block, sliding windows, and soft-capped scores and logits."""

import functools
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
    TransformerLayer,
)
from jspec.layers.norm import for_kernels
from jspec.layers.transformer_layer import Stream
from jspec.models._model import Config
from jspec.models.llama import Llama
from jspec.pallas_kernels import add_and_norm, soft_cap
from jspec.utils.errors import SetupError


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
        update = self.post_feedforward_layernorm(self.feed_forward(x, normed, block))
        return x, mixed._replace(x=update)

    def feed_forward(self, x: Stream, normed: Stream, block: AnyBlock) -> Stream:
        return self.mlp(normed, block)


class Gemma2(Llama):
    norm_offset = 1.0

    def __init__(self, config: Config, place: Placement) -> None:
        # Attention that is bidirectional within images alone does not concern text.
        if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
            raise SetupError(
                "use_bidirectional_attention is not supported. Use a checkpoint without it."
            )
        super().__init__(config, place)
        self.embed_gain = float(place.dtype.type(config.hidden_size**0.5))  # Rounded, as trained.
        self.logit_cap: float | None = config.final_logit_softcapping

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        return SandwichLayer(mixer, mlp, functools.partial(self.make_norm, config, place))

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        sizes = config.hidden_size, config.intermediate_size
        return GatedMLP(*sizes, config.hidden_activation, place, bias=False)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return super().attention_options(config, place, index) | self.scoring(config)

    def scoring(self, config: Config) -> dict[str, Any]:
        return {"scale": config.query_pre_attn_scalar**-0.5, "cap": config.attn_logit_softcapping}

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return super().embed(tokens) * self.embed_gain

    def finish_logits(self, raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return soft_cap(raw, self.logit_cap)


ARCHITECTURE = Gemma2
