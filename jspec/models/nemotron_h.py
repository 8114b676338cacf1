"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

import functools
import re
from typing import Any

import numpy as np

from jspec.layers import (
    MLP,
    Activation,
    Experts,
    FeedForward,
    FeedForwardLayer,
    LatentMoE,
    Mamba2,
    Mixer,
    MixerLayer,
    MoE,
    Placement,
    RMSNorm,
    TransformerLayer,
)
from jspec.models._model import Config
from jspec.models._mtp import MTPHead
from jspec.models._stored import EXPERT, Source
from jspec.models.deepseek_v3 import grouped_router
from jspec.models.llama import Llama
from jspec.utils.errors import SetupError

_HEAD_LAYERS = ["full_attention", "moe"]
_ELSEWHERE = re.compile(r"(^|\.)(mtp|mlp1|(vision|sound)_\w+)\.")  # The head, images and sound.


class NemotronHead(MTPHead):
    """It is stored as a layer of attention and a layer of experts."""

    checkpoint_prefix, stride = "mtp.", 2
    renamed = {
        "embedding_norm": "layers.0.enorm",
        "hidden_norm": "layers.0.hnorm",
        "projection": "layers.0.eh_proj",
        "decoder.input_layernorm": "layers.0.norm",
        "decoder.self_attn": "layers.0.mixer",
        "decoder.post_attention_layernorm": "layers.1.norm",
        "decoder.mlp": "layers.1.mixer",
        "decoder.": "layers.0.",
        "output_norm": "layers.1.final_layernorm",
        "shared_expert": "shared_experts",
    }

    def owns(self, tensor: str) -> bool:
        layers = self.tensor_name("decoder."), self.tensor_name("decoder.mlp").removesuffix("mixer")
        return tensor.startswith(layers)


class NemotronH(Llama):
    checkpoint_prefix = "backbone."
    renamed = {
        "embed_tokens": "embeddings",
        "input_layernorm": "norm",
        ".self_attn.": ".mixer.",
        ".mlp.": ".mixer.",
        "shared_expert": "shared_experts",
        "conv1d": "conv1d.weight",
        "conv_bias": "conv1d.bias",
        "gains": "norm.weight",
    }

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        kind, norm = config.layers_block_type[index], self.make_norm(config, place)
        if kind == "linear_attention":
            return MixerLayer(self.make_mamba(config, place), norm)
        if kind == "full_attention":
            return MixerLayer(self.make_mixer(config, place, index), norm)
        if kind == "moe":
            return FeedForwardLayer(self.make_experts(config, place), norm)
        return FeedForwardLayer(_mlp(config, place, config.intermediate_size), norm)

    def make_norm(self, config: Config, place: Placement, size: int | None = None) -> RMSNorm:
        return RMSNorm(config.hidden_size, config.layer_norm_epsilon, place)

    def make_rope(self, config: Config, head_dim: int, index: int) -> None:
        return None

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return {"qkv_bias": False, "output_bias": False}

    def make_mamba(self, config: Config, place: Placement) -> Mixer:
        return Mamba2(
            place,
            embed=config.hidden_size,
            key_heads=config.n_groups,
            heads=config.mamba_num_heads,
            key_dim=config.ssm_state_size,
            value_dim=config.mamba_head_dim,
            taps=config.conv_kernel,
            steps=tuple(config.time_step_limit),
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            activation=config.mamba_hidden_act,
            eps=config.layer_norm_epsilon,
        )

    def make_experts(self, config: Config, place: Placement) -> FeedForward:
        embed, latent = config.hidden_size, config.moe_latent_size
        experts = Experts(
            place,
            count=config.n_routed_experts,
            embed=latent or embed,
            hidden=config.moe_intermediate_size,
            activation=Activation(config.mlp_hidden_act),
            gated=False,
        )
        shared = _mlp(config, place, config.moe_shared_expert_intermediate_size)
        if not latent:
            return MoE(grouped_router(config, place), experts, shared)
        if config.mlp_bias:
            raise SetupError("mlp_bias is not supported with moe_latent_size. Correct config.json.")
        return LatentMoE(grouped_router(config, place), experts, shared, embed=embed, latent=latent)

    def make_mtp_head(self, config: Config, place: Placement) -> MTPHead | None:
        if not config.num_nextn_predict_layers or config.mtp_layers_block_type != _HEAD_LAYERS:
            return None
        norm = functools.partial(self.make_norm, config, place)
        mixer = self.make_mixer(config, place, config.num_hidden_layers)
        layer = TransformerLayer(mixer, self.make_experts(config, place), norm)
        return NemotronHead(layer, norm, config.hidden_size, place)

    def owns(self, tensor: str) -> bool:
        return super().owns(tensor) and not _ELSEWHERE.search(tensor)

    def tensor_name(self, parameter: str) -> str:
        return super().tensor_name(re.sub(r"^norm\.", "norm_f.", parameter))

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        name = self.tensor_name(parameter)
        if match := re.fullmatch(r"(.*\.experts)\.(\w+)\.weight", name):
            return [
                Source(f"{match[1]}.{EXPERT}.{match[2]}.weight"),
                Source(f"{match[1]}.{match[2]}"),
            ]
        if not (match := re.match(r"layers\.(\d+)\.self_attn\.(in_proj_[a-z]+|conv)", parameter)):
            return [Source(name)]
        mamba = self.layers[int(match[1])].self_attn
        channels, values = _by_group(mamba), mamba.heads * mamba.value_dim
        if match[2] == "conv":
            return [Source(name, rows=channels, total=outputs)]
        # One tensor holds z, then the channels, then the steps.
        steps = values + mamba.channels
        rows: dict[str, slice | np.ndarray] = {
            "in_proj_z": slice(values),
            "in_proj_qkv": values + channels,
            "in_proj_dt": slice(steps, None),
        }
        name = name.replace(match[2], "in_proj")
        return [Source(name, rows=rows[match[2]], total=steps + mamba.heads)]


def _mlp(config: Config, place: Placement, hidden: int) -> MLP:
    return MLP(config.hidden_size, hidden, config.mlp_hidden_act, place, bias=config.mlp_bias)


def _by_group(mamba: Mamba2) -> np.ndarray:
    """Where the layer's channels lie in a tensor of all values, then all keys, then all queries."""
    values, keys = mamba.heads * mamba.value_dim, mamba.key_heads * mamba.key_dim
    parts = np.split(np.arange(mamba.channels), [values, values + keys])
    return np.hstack([part.reshape(mamba.key_heads, -1) for part in reversed(parts)]).ravel()


ARCHITECTURE = NemotronH
