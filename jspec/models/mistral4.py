"""Mistral Small 4: DeepSeek-V3 with a softmax router, and the queries of Ministral 3."""

from dataclasses import replace
from typing import Any, ClassVar

from jaxtyping import Array

from jspec.layers import Block, LatentAttention, Placement, Router
from jspec.models._model import Config
from jspec.models.deepseek_v3 import DeepSeekV3
from jspec.models.ministral3 import Sharpening
from jspec.pallas_kernels import KVPages, Selection


class SharpenedLatentAttention(LatentAttention):
    def __init__(self, place: Placement, *, sharpening: Sharpening, **options: Any) -> None:
        super().__init__(place, **options)
        self.sharpening = sharpening

    def _attend(
        self,
        block: Block,
        pages: KVPages,
        both: tuple[Array, Array],
        new: tuple[Array, Array],
        selection: Selection | None,
    ) -> tuple[Array, KVPages]:
        rotary, plain = (self.sharpening(part, block.positions) for part in both)
        return super()._attend(block, pages, (rotary, plain), new, selection)


class Mistral4(DeepSeekV3):
    latent_attention = SharpenedLatentAttention
    routing: ClassVar[dict[str, Any]] = {}
    has_head = False

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        own = {"sharpening": Sharpening.of(config)}
        return super().attention_options(config, place, index) | own

    def make_router(self, config: Config, place: Placement) -> Router:
        rule = super().make_router(config, place).rule
        embed, experts = config.hidden_size, config.n_routed_experts
        router = Router(place, embed=embed, experts=experts, choices=rule.choices)
        router.rule = replace(rule, scoring="softmax")
        return router


ARCHITECTURE = Mistral4
