"""The DSpark drafter within a DeepSeek-V4 checkpoint, whose layers are of its target's kind."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jspec.drafters.dspark import DSpark
from jspec.drafters.learned import Blueprint
from jspec.layers import Block, HyperHead, HyperLayer
from jspec.layers.compressed_attention import BlockWindowAttention
from jspec.models import Model
from jspec.models import _deepseek_v4_layers as v4

_WITH_THE_FIRST_LAYER = {"fc": "main_proj", "hidden_norm": "main_norm"}


class DeepSeekDSpark(DSpark):
    def __init__(self, blueprint: Blueprint, **options: Any) -> None:
        super().__init__(blueprint, **options)
        self.hc_head = HyperHead(v4.make_manifold(blueprint.config), blueprint.place)
        if self.confidence_head is not None:
            self.confidence_head = blueprint.linear(1, self.confidence_inputs)

    def make_mixer(self, blueprint: Blueprint, index: int, **_: Any) -> BlockWindowAttention:
        return BlockWindowAttention(blueprint.place, **v4.window_options(blueprint.config))

    def make_layer(self, blueprint: Blueprint, mixer: Any) -> HyperLayer:
        return v4.make_layer(blueprint.config, blueprint.place, mixer)

    def fill(
        self, target: Model, block: Block, cache: PyTree, drafts: int
    ) -> tuple[Float[Array, "drafts rows vocab"], Float[Array, "drafts rows embed"], None]:
        """Its confidence head reads the states before their norm."""
        x = jnp.tile(self.embed(target, block.tokens), self.hc_head.manifold.streams)
        for layer, held in zip(self.layers, cache, strict=True):
            x = layer(x, block, held).x
        hidden = self.hc_head(x.swapaxes(0, 1)[:drafts])
        return self.head(target, self.norm(hidden)), hidden, None

    def tensor_name(self, parameter: str) -> str:
        """Layer i is `mtp.i`. What comes before or after them all is with the first or the last."""
        module, _, rest = parameter.partition(".")
        if module == "layers":
            return f"mtp.{v4.published_name(rest)}"
        if module in _WITH_THE_FIRST_LAYER:
            return f"mtp.0.{_WITH_THE_FIRST_LAYER[module]}.{rest}"
        return f"mtp.{len(self.layers) - 1}.{super().tensor_name(v4.published_name(parameter))}"

    def owns(self, tensor: str) -> bool:
        return "mtp." in tensor and not v4.UNREAD.search(tensor)
