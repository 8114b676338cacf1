"""Qwen3.5's language model: a dense Qwen3-Next, with a tensor for each input projection."""

from jspec.layers import GatedDeltaNet
from jspec.models._model import Config
from jspec.models._stored import Source
from jspec.models.qwen3_next import Qwen3Next, by_key_head


class Qwen35(Qwen3Next):
    checkpoint_prefix = "model.language_model."

    def has_experts(self, config: Config, index: int) -> bool:
        return False

    def delta_source(self, net: GatedDeltaNet, prefix: str, name: str) -> Source:
        if name == "in_proj_qkv.weight":
            return Source(prefix + name, rows=by_key_head(net), total=net.channels)
        return Source(prefix + name)


ARCHITECTURE = Qwen35
