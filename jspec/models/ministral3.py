"""Ministral 3 and Devstral 2: Mistral whose queries grow slowly with their position."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.layers import Attention, Block, Placement
from jspec.models._model import Config
from jspec.models.mistral import Mistral
from jspec.pallas_kernels import KVPages


@dataclass(frozen=True)
class Sharpening:
    """Keeps attention from spreading thin over a context longer than the one trained on."""

    strength: float
    period: int

    @classmethod
    def of(cls, config: Config) -> Self:
        rope = config.rope_parameters
        period = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return cls(rope.get("llama_4_scaling_beta") or 0, period)

    def __call__(
        self, queries: Float[Array, "rows width heads dim"], positions: Int[Array, "rows width"]
    ) -> Float[Array, "rows width heads dim"]:
        gain = 1 + self.strength * jnp.log1p((positions // self.period).astype(jnp.float32))
        return (queries * gain[..., None, None]).astype(queries.dtype)


class SharpenedAttention(Attention):
    def __init__(self, place: Placement, *, sharpening: Sharpening, **options: Any) -> None:
        super().__init__(place, **options)
        self.sharpening = sharpening

    def _read(self, queries: Array, block: Block, pages: KVPages) -> Array:
        return super()._read(self.sharpening(queries, block.positions), block, pages)


class Ministral3(Mistral):
    attention = SharpenedAttention

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        own = {"sharpening": Sharpening.of(config), "window": config.sliding_window}
        return super().attention_options(config, place, index) | own


ARCHITECTURE = Ministral3
