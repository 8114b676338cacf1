"""Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

import functools
import re
from typing import Any

import numpy as np

from jspec.layers import GatedDeltaNet, Mixer, Placement, Rope
from jspec.layers.rope import rotated_size
from jspec.models._model import Config
from jspec.models._mtp import MTPHead
from jspec.models._stored import Source
from jspec.models.qwen3_moe import Qwen3MoE


class QwenHead(MTPHead):
    checkpoint_prefix = "mtp."
    renamed = {
        "embedding_norm": "pre_fc_norm_embedding",
        "hidden_norm": "pre_fc_norm_hidden",
        "output_norm": "norm",
        "projection": "fc",
        "decoder": "layers.0",
    }


class Qwen3Next(Qwen3MoE):
    norm_offset = 1.0

    def make_mixer(self, config: Config, place: Placement, index: int) -> Mixer:
        if config.layer_types[index : index + 1] != ["linear_attention"]:
            return super().make_mixer(config, place, index)
        return GatedDeltaNet(
            place,
            embed=config.hidden_size,
            key_heads=config.linear_num_key_heads,
            heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            activation=config.hidden_act,
            eps=config.rms_norm_eps,
            gate=self.delta_gate(config),
        )

    def delta_gate(self, config: Config) -> str:
        return "silu"

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        return super().make_rope(config, rotated_size(config.rope_parameters, head_dim), index)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return super().attention_options(config, place, index) | {"gated": True, "window": None}

    def make_mtp_head(self, config: Config, place: Placement) -> MTPHead:
        layer = self.make_layer(config, place, config.num_hidden_layers)
        norm = functools.partial(self.make_norm, config, place)
        return QwenHead(layer, norm, config.hidden_size, place)

    def owns(self, tensor: str) -> bool:
        return super().owns(tensor) and not re.search(r"(^|\.)mtp\.", tensor)

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        match = re.fullmatch(r"layers\.(\d+)\.self_attn\.(.*)", parameter)
        net = self.layers[int(match[1])].self_attn if match else None
        if not match or not isinstance(net, GatedDeltaNet):
            return super().sources(parameter, outputs)
        prefix, name = self.tensor_name(f"layers.{match[1]}.linear_attn."), match[2]
        if name == "conv1d":
            return [Source(f"{prefix}conv1d.weight", rows=by_key_head(net), total=outputs)]
        return [self.delta_source(net, prefix, name)]

    def delta_source(self, net: GatedDeltaNet, prefix: str, name: str) -> Source:
        """Two tensors hold the four input projections, key head by key head."""
        group = net.heads // net.key_heads
        qkvz = "qkvz", [2 * net.key_dim + group * net.value_dim, group * net.value_dim]
        ba = "ba", [group, group]
        parts = {"qkv": (*qkvz, 0), "z": (*qkvz, 1), "b": (*ba, 0), "a": (*ba, 1)}
        if not (match := re.fullmatch(r"in_proj_(\w+)\.weight", name)):
            return Source(prefix + name)
        tensor, sizes, run = parts[match[1]]
        return Source(f"{prefix}in_proj_{tensor}.weight").interleaved(sizes, run, net.key_heads)


def by_key_head(net: GatedDeltaNet) -> np.ndarray:
    """Where the layer's channels lie in a tensor of all queries, then all keys, then all values."""
    keys = net.key_heads * net.key_dim
    parts = np.split(np.arange(net.channels), [keys, 2 * keys])
    return np.hstack([part.reshape(net.key_heads, -1) for part in parts]).ravel()


ARCHITECTURE = Qwen3Next
