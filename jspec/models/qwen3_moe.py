"""Qwen3 with a mixture of experts. Its successors add a shared expert, behind a gate."""

from typing import Any

from jspec.layers import Activation, Experts, FeedForward, GatedMLP, Linear, MoE, Placement, Router
from jspec.models._model import Config
from jspec.models.qwen3 import Qwen3


class Qwen3MoE(Qwen3):
    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        window = getattr(config, "sliding_window", None)
        return super().attention_options(config, place, index) | {"window": window}

    def has_experts(self, config: Config, index: int) -> bool:
        in_turn = (index + 1) % config.decoder_sparse_step == 0
        return config.num_experts > 0 and in_turn and index not in config.mlp_only_layers

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        if not self.has_experts(config, index):
            return super().make_mlp(config, place, index)
        embed, count, activation = config.hidden_size, config.num_experts, config.hidden_act
        router = Router(
            place,
            embed=embed,
            experts=count,
            choices=config.num_experts_per_tok,
            normalise=getattr(config, "norm_topk_prob", True),
        )
        experts = Experts(
            place,
            count=count,
            embed=embed,
            hidden=config.moe_intermediate_size,
            activation=Activation(activation),
        )
        if not (hidden := getattr(config, "shared_expert_intermediate_size", 0)):
            return MoE(router, experts)
        gate = Linear((1, embed), (None, "embed"), place, packable=False)
        return MoE(router, experts, GatedMLP(embed, hidden, activation, place, bias=False), gate)


ARCHITECTURE = Qwen3MoE
