"""DFlash2: DFlash with short convolutions along the block, and drafts chosen as a path."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.dflash import DFlash, Slot
from jspec.drafters.learned import Blueprint
from jspec.layers import AnyBlock, Embedding, LayerOutput, TransformerLayer
from jspec.models import Source


class Convolutions(nnx.Module):
    """Two causal ones, before and after a sublayer, whose kernels depend on its input."""

    def __init__(self, blueprint: Blueprint, size: int, group: int) -> None:
        embed = blueprint.config.hidden_size
        self.base_kernel = blueprint.place.weight((2, size, embed), (None, None, None))
        self.kernel_projection = blueprint.linear(2 * size * (embed // group), embed)
        self.size, self.group = size, group

    def __call__(self, x: Float[Array, "rows width embed"]) -> tuple[Array, Any]:
        """The sublayer's input, and the function to apply to its output."""
        dynamic = self.kernel_projection(x, jnp.float32).reshape(*x.shape[:2], 2, self.size, -1)
        kernels = dynamic.repeat(self.group, -1) + self.base_kernel.get_value()[None, None]
        return _convolve(kernels[:, :, 0], x), functools.partial(_convolve, kernels[:, :, 1])


def _convolve(
    kernels: Float[Array, "rows width size embed"], x: Float[Array, "rows width embed"]
) -> Float[Array, "rows width embed"]:
    earlier = [jnp.pad(x, ((0, 0), (back, 0), (0, 0))) for back in range(kernels.shape[2])]
    return (kernels * jnp.stack([each[:, : x.shape[1]] for each in earlier], 2)).sum(2)


class ConvolvedLayer(TransformerLayer):
    def __init__(self, blueprint: Blueprint, mixer: Any, size: int, group: int) -> None:
        super().__init__(mixer, blueprint.mlp(), blueprint.norm)
        self.attention_conv, self.mlp_conv = (Convolutions(blueprint, size, group) for _ in "am")

    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: PyTree
    ) -> LayerOutput:
        inner, finish = self.attention_conv(self.input_layernorm(x))
        x = x + finish(self.self_attn(inner, block, cache).x)
        inner, finish = self.mlp_conv(self.post_attention_layernorm(x))
        return LayerOutput(x + finish(self.mlp(inner, block)), cache)


class Selector(nnx.Module):
    """Scores how well a token follows the one before it."""

    def __init__(self, blueprint: Blueprint, rank: int) -> None:
        table = (blueprint.config.vocab_size, rank), ("whole_vocab", None), blueprint.place
        self.predecessor_codebook, self.successor_codebook = Embedding(*table), Embedding(*table)
        self.hidden_projection = blueprint.linear(rank, blueprint.config.hidden_size)

    def __call__(
        self,
        hidden: Float[Array, "rows embed"],
        previous: Int[Array, " rows"],
        candidates: Int[Array, "rows k"],
    ) -> Float[Array, "rows k"]:
        wanted = self.predecessor_codebook(previous) * self.hidden_projection(hidden, jnp.float32)
        return (wanted[:, None] * self.successor_codebook(candidates)).sum(-1)


class DFlash2(DFlash):
    def __init__(
        self,
        blueprint: Blueprint,
        *,
        conv_kernel_size: int,
        conv_group_size: int,
        selector_rank: int,
        selector_top_k: int,
        **options: Any,
    ) -> None:
        self.convolution = conv_kernel_size, conv_group_size
        super().__init__(blueprint, **options)
        self.candidate_selector = Selector(blueprint, selector_rank)
        self.candidates = min(selector_top_k, self.draft_vocab_size)

    def make_layer(self, blueprint: Blueprint, mixer: Any) -> TransformerLayer:
        return ConvolvedLayer(blueprint, mixer, *self.convolution)

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        bare = [Source(parameter.removesuffix(".weight"))] * ("_codebook" in parameter)
        return bare + super().sources(parameter, outputs)

    def refine(
        self,
        logits: Float[Array, "rows draft_vocab"],
        hidden: Float[Array, "rows embed"],
        previous: Int[Array, " rows"],
        memory: Array | None,
    ) -> Slot:
        best, candidates = lax.top_k(logits, self.candidates)
        scores = best + self.candidate_selector(hidden, previous, self.token_ids[candidates])
        rows = jnp.arange(len(logits))[:, None]
        return Slot(jnp.full_like(logits, -jnp.inf).at[rows, candidates].set(scores))
