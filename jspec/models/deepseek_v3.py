"""DeepSeek-V3 and R1: latent attention, and a mixture of experts after the first few layers."""

import functools
import re
from typing import Any, ClassVar

from jspec.layers import (
    Experts,
    FeedForward,
    GatedMLP,
    GroupedRouter,
    LatentAttention,
    Mixer,
    MoE,
    Placement,
    Rope,
    Router,
)
from jspec.layers.rope import yarn_gain
from jspec.models._model import Config
from jspec.models._mtp import MTPHead
from jspec.models._stored import Source, StoredModule
from jspec.models.llama import Llama
from jspec.utils.errors import SetupError


class _DeepSeekNames(StoredModule):
    """What the model's layers and its head's have in common."""

    query_name = "q_b_proj"

    def read_names(self, config: Config) -> None:
        self.kv_sizes = config.qk_nope_head_dim, config.v_head_dim
        self.query_name = "q_b_proj" if config.q_lora_rank else "q_proj"

    def tensor_name(self, parameter: str) -> str:
        parameter = re.sub(r"w_(keys|values)$", "kv_b_proj.weight", parameter)
        parameter = parameter.replace("shared_expert", "shared_experts")
        return super().tensor_name(parameter.replace("q_b_proj", self.query_name))

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        sources = super().sources(parameter, outputs)
        if not parameter.endswith(("w_keys", "w_values")):
            return sources
        run = int(parameter.endswith("w_values"))
        return [sources[0].interleaved(list(self.kv_sizes), run, outputs // self.kv_sizes[run])]


class DeepSeekHead(_DeepSeekNames, MTPHead):
    renamed = {
        "embedding_norm": "enorm",
        "hidden_norm": "hnorm",
        "output_norm": "shared_head.norm",
        "projection": "eh_proj",
        "decoder.": "",
    }


def grouped_router(config: Config, place: Placement) -> Router:
    return GroupedRouter(
        place,
        embed=config.hidden_size,
        experts=config.n_routed_experts,
        choices=config.num_experts_per_tok,
        normalise=config.norm_topk_prob,
        groups=config.n_group,
        kept_groups=config.topk_group,
        gain=config.routed_scaling_factor,
    )


class DeepSeekMoE(_DeepSeekNames, Llama):
    """Its experts and its MTP head, which other families pair with ordinary attention."""

    routing: ClassVar[dict[str, Any]] = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    has_head = True

    def __init__(self, config: Config, place: Placement) -> None:
        for key, value in self.routing.items():
            if getattr(config, key, value) != value:
                given = f"{key}={getattr(config, key)!r}"
                raise SetupError(f"{given} is not supported. Use a checkpoint with {value!r}.")
        super().__init__(config, place)
        self.mtp_layers = getattr(config, "num_nextn_predict_layers", None) or 1

    def has_experts(self, config: Config, index: int) -> bool:
        return bool(index >= config.first_k_dense_replace)

    def make_router(self, config: Config, place: Placement) -> Router:
        return grouped_router(config, place)

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        if not self.has_experts(config, index):
            return super().make_mlp(config, place, index)
        embed, hidden, count = (
            config.hidden_size,
            config.moe_intermediate_size,
            config.n_routed_experts,
        )
        activation, shared = self.make_activation(config), hidden * (config.n_shared_experts or 0)
        return MoE(
            self.make_router(config, place),
            Experts(place, count=count, embed=embed, hidden=hidden, activation=activation),
            GatedMLP(embed, shared, activation, place, bias=False) if shared else None,
        )

    def make_mtp_head(self, config: Config, place: Placement) -> DeepSeekHead | None:
        if not self.has_head:
            return None
        index, norm = config.num_hidden_layers, functools.partial(self.make_norm, config, place)
        head = DeepSeekHead(self.make_layer(config, place, index), norm, config.hidden_size, place)
        head.checkpoint_prefix = f"model.layers.{index}."
        return head

    def owns(self, tensor: str) -> bool:
        layer = re.search(r"layers\.(\d+)\.", tensor)
        is_head = layer and int(layer[1]) - len(self.layers) in range(self.mtp_layers)
        return super().owns(tensor) and not is_head


class DeepSeekV3(DeepSeekMoE):
    latent_attention: ClassVar[type[LatentAttention]] = LatentAttention

    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.read_names(config)

    def make_mixer(self, config: Config, place: Placement, index: int) -> Mixer:
        rope = getattr(config, "rope_parameters", None) or {}
        scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        return self.latent_attention(
            place,
            embed=config.hidden_size,
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            latent=config.kv_lora_rank,
            plain_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            value_dim=config.v_head_dim,
            rope=self.make_rope(config, config.qk_rope_head_dim, index),
            scale=scale * yarn_gain(rope, rope.get("mscale_all_dim") or 0) ** 2,
            **self.attention_options(config, place, index),
        )

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        interleaved = getattr(config, "rope_interleave", True)
        return Rope.from_parameters(config.rope_parameters, head_dim, interleaved=interleaved)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return {"bias": config.attention_bias}

    def make_mtp_head(self, config: Config, place: Placement) -> DeepSeekHead | None:
        if head := super().make_mtp_head(config, place):
            head.read_names(config)
        return head


ARCHITECTURE = DeepSeekV3
