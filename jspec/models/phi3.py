"""Phi-3 and Phi-4: Mistral with its projections stored together, and perhaps LongRoPE.

LongRoPE has one set of frequencies for the context that was trained on, and another for longer
ones. Cached keys cannot change sets, so `max_model_len` picks one for all requests, as in vLLM.
"""

import math
import re

import numpy as np

from jspec.layers import Placement, Rope
from jspec.layers.rope import rotated_size
from jspec.models._model import Config
from jspec.models._stored import Source
from jspec.models.mistral import Mistral


class Phi3(Mistral):
    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        attention, rope = self.layers[0].self_attn, config.rope_parameters
        self.heads = config.num_attention_heads, attention.kv_heads, attention.kv_heads
        self.head_dim = attention.head_dim
        self.stretched: tuple[int, Rope] | None = None
        if rope["rope_type"] == "longrope":
            self.stretched = self.max_positions, _long_rope(config, self.head_dim, "long_factor")
            self.max_positions = rope["original_max_position_embeddings"]

    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        if config.rope_parameters["rope_type"] == "longrope":
            return _long_rope(config, head_dim, "short_factor")
        return super().make_rope(config, rotated_size(config.rope_parameters, head_dim), index)

    def stretch(self, length: int) -> None:
        if self.stretched and length > self.max_positions:
            self.max_positions, rope = self.stretched
            for layer in self.layers:
                layer.self_attn.rope = rope

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        if not (match := re.fullmatch(r"(.*\.)(q|k|v|gate|up)_proj\.weight", parameter)):
            return super().sources(parameter, outputs)
        block, part = self.tensor_name(match[1]), match[2]
        if part in ("gate", "up"):
            return [Source(f"{block}gate_up_proj.weight").part(part == "up", 2, outputs)]
        first = sum(self.heads[: "qkv".index(part)]) * self.head_dim
        rows, total = slice(first, first + outputs), sum(self.heads) * self.head_dim
        return [Source(f"{block}qkv_proj.weight", rows=rows, total=total)]


def _long_rope(config: Config, head_dim: int, factors: str) -> Rope:
    given = config.rope_parameters
    plain = Rope.from_parameters(given | {"rope_type": "default"}, rotated_size(given, head_dim))
    trained = given["original_max_position_embeddings"]
    factor = given.get("factor") or config.max_position_embeddings / trained
    gain = given.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rope(tuple(np.divide(plain.frequencies, given[factors]).tolist()), gain)


ARCHITECTURE = Phi3
