"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from jspec.layers import Activation, Experts, FeedForward, MoE, Placement, Router
from jspec.models._model import Config
from jspec.models._stored import Source
from jspec.models.mistral import Mistral


class Mixtral(Mistral):
    renamed = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """In memory, transformers calls the block `mlp`."""
        saved = super().sources(parameter, outputs)
        held = saved[-1].name.replace("block_sparse_moe", "mlp")
        return [*saved, saved[-1]._replace(name=held)]

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        """Its window is in every layer or none, whatever `layer_types` says."""
        return {"qkv_bias": False, "output_bias": False, "window": config.sliding_window}

    def make_router(self, config: Config, place: Placement) -> Router:
        experts, choices = config.num_local_experts, config.num_experts_per_tok
        return Router(place, embed=config.hidden_size, experts=experts, choices=choices)

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        embed, count = config.hidden_size, config.num_local_experts
        return MoE(
            self.make_router(config, place),
            Experts(
                place,
                count=count,
                embed=embed,
                hidden=config.intermediate_size,
                activation=Activation(config.hidden_act),
            ),
        )


ARCHITECTURE = Mixtral
