"""MiniMax-M2: Mixtral with DeepSeek's router, and one norm over all heads of queries or keys."""

from typing import Any

from jspec.layers import GroupedRouter, JointNormAttention, Placement, Rope, Router
from jspec.layers.rope import rotated_size
from jspec.models._model import Config
from jspec.models.mixtral import Mixtral


class MiniMaxM2(Mixtral):
    attention = JointNormAttention
    renamed = Mixtral.renamed | JointNormAttention.renamed | {"gate.e_score": "e_score"}

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        return super().make_rope(config, rotated_size(config.rope_parameters, head_dim), index)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return {"qkv_bias": False, "output_bias": False, "eps": config.rms_norm_eps}

    def make_router(self, config: Config, place: Placement) -> Router:
        return GroupedRouter(
            place,
            embed=config.hidden_size,
            experts=config.num_local_experts,
            choices=config.num_experts_per_tok,
            normalise=True,
            groups=1,
            kept_groups=1,
            gain=1.0,
        )


ARCHITECTURE = MiniMaxM2
