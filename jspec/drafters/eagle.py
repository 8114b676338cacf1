"""EAGLE (arXiv 2401.15077): a layer that extrapolates the target's last hidden state.

EAGLE-2 has the same weights. It differs only in how it grows its trees.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.drafters.chained import ChainedDrafter
from jspec.drafters.learned import Blueprint, LearnedDrafter
from jspec.layers import Block, CacheLayout, LayerOutput, Linear, TransformerLayer
from jspec.models import Model


class Eagle(LearnedDrafter, ChainedDrafter):
    def __init__(self, blueprint: Blueprint, *, fc_bias: bool, **attention: bool) -> None:
        super().__init__(blueprint)
        size = self.hidden_size
        self.fc = Linear((size, 2 * size), ("embed", None), blueprint.place, bias=fc_bias)
        self.layers = nnx.List(
            TransformerLayer(blueprint.attention(i, **attention), blueprint.mlp(), blueprint.norm)
            for i in range(blueprint.config.num_hidden_layers)
        )
        first: Any = self.layers[0]
        first.input_layernorm = nnx.Sequential()  # It has none.

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return [layer.init_cache(layout) for layer in self.layers]

    def step(
        self, target: Model, states: Float[Array, "rows width embed"], block: Block, cache: PyTree
    ) -> LayerOutput:
        x = self.fc(jnp.concatenate([self.embed(target, block.tokens), states], -1), jnp.float32)
        cache = list(cache)
        for index, layer in enumerate(self.layers):
            x, cache[index], _ = layer(x, block, cache[index])
        return LayerOutput(x, cache)

    def predict(
        self, target: Model, output: Float[Array, "rows embed"]
    ) -> Float[Array, "rows vocab"]:
        return self.by_target_id(self.head(target, output))
