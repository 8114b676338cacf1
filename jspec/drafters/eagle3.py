"""EAGLE-3 (arXiv 2503.01840): EAGLE's round, fed by several of the target's layers."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.drafters.chained import ChainedDrafter
from jspec.drafters.learned import Blueprint, LearnedDrafter
from jspec.layers import AnyBlock, Block, CacheLayout, LayerOutput, Linear, TransformerLayer
from jspec.models import Model


class FirstLayer(TransformerLayer):
    """Its attention reads the token's embedding beside the state."""

    def __init__(self, blueprint: Blueprint, norm_before_residual: bool, **attention: bool) -> None:
        mixer = blueprint.attention(0, inputs=2 * blueprint.config.hidden_size, **attention)
        super().__init__(mixer, blueprint.mlp(), blueprint.norm)
        self.hidden_norm, self.norm_before_residual = blueprint.norm(), norm_before_residual

    def __call__(
        self, x: Float[Array, "rows width 2*embed"], block: AnyBlock, cache: PyTree
    ) -> LayerOutput:
        embedded, states = jnp.split(x, 2, -1)
        normed = self.hidden_norm(states)
        both = jnp.concatenate([self.input_layernorm(embedded), normed], -1)
        mixed = self.self_attn(both, block, cache)
        x = (normed if self.norm_before_residual else states) + mixed.x
        return mixed._replace(x=x + self.mlp(self.post_attention_layernorm(x), block))


class Eagle3(LearnedDrafter, ChainedDrafter):
    """Without taps, it reads the target's last state as it is."""

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        norm_before_residual: bool,
        norm_before_fc: bool,
        fc_norm: bool,
        norm_output: bool,
        **attention: bool,
    ) -> None:
        super().__init__(blueprint)
        tapped = len(self.taps) * blueprint.target_size
        self.input_norm = blueprint.norm(tapped) if norm_before_fc and tapped else None
        self.fc_norm = nnx.List(blueprint.norm(blueprint.target_size) for _ in self.taps * fc_norm)
        shape = self.hidden_size, tapped
        self.fc = Linear(shape, ("embed", None), blueprint.place) if tapped else None
        later = (
            TransformerLayer(blueprint.attention(i, **attention), blueprint.mlp(), blueprint.norm)
            for i in range(1, blueprint.config.num_hidden_layers)
        )
        self.layers = nnx.List([FirstLayer(blueprint, norm_before_residual, **attention), *later])
        self.norm, self.norm_output = blueprint.norm(), norm_output

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return [layer.init_cache(layout) for layer in self.layers]

    def read(
        self, taps: tuple[Array, ...], hidden: Float[Array, "rows width embed"]
    ) -> Float[Array, "rows width embed"]:
        if self.fc is None:
            return hidden
        if self.fc_norm:
            taps = tuple(norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True))
        joined = jnp.concatenate(taps, -1)
        return self.fc(joined if self.input_norm is None else self.input_norm(joined), jnp.float32)

    def step(
        self, target: Model, states: Float[Array, "rows width embed"], block: Block, cache: PyTree
    ) -> LayerOutput:
        x, cache = jnp.concatenate([self.embed(target, block.tokens), states], -1), list(cache)
        for index, layer in enumerate(self.layers):
            x, cache[index], _ = layer(x, block, cache[index])
        return LayerOutput(self.norm(x) if self.norm_output else x, cache)

    def logits(
        self, target: Model, output: Float[Array, "rows embed"]
    ) -> Float[Array, "rows draft_vocab"]:
        return self.head(target, output if self.norm_output else self.norm(output))

    def predict(
        self, target: Model, output: Float[Array, "rows embed"]
    ) -> Float[Array, "rows vocab"]:
        return self.by_target_id(self.logits(target, output))
