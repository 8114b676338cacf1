"""What every architecture offers, and the forward pass that they share."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jspec.layers import Block, CacheLayout, Embedding, Linear, Placement, RMSNorm

Config = Any  # A transformers config.


class Output(NamedTuple):
    hidden: Float[Array, "rows width embed"]
    """After the final norm: what the head reads."""
    taps: tuple[Float[Array, "rows width embed"], ...]
    cache: PyTree


class Source(NamedTuple):
    """Where a checkpoint keeps a parameter."""

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    """The tensor holds this many parameters of one size, stacked along their output axis."""


class Model(nnx.Module):
    """A decoder-only language model. Subclasses set `layers` and `norm`."""

    checkpoint_prefix: ClassVar[str] = "model."
    """Leads every tensor's name but the head's. Some checkpoints leave it out."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """Parts of parameter names that the checkpoint spells otherwise."""

    layers: nnx.List[Any]
    norm: RMSNorm | None

    def __init__(self, config: Config, place: Placement, embed: int | None = None) -> None:
        table = (config.vocab_size, embed or config.hidden_size), ("vocab", "embed"), place
        self.embed_tokens = Embedding(*table)
        self.lm_head = None if config.tie_word_embeddings else Linear(*table)
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self.window: int | None = None  # The model is right only up to its sliding window.

    def source(self, parameter: str) -> Source:
        if parameter.startswith("lm_head."):
            return Source(parameter)
        for ours, theirs in self.renamed.items():
            parameter = parameter.replace(ours, theirs)
        return Source(self.checkpoint_prefix + parameter)

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return [layer.init_cache(layout) for layer in self.layers]

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return self.embed_tokens(tokens)

    @jax.named_scope("head")
    def logits(self, hidden: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        if self.lm_head is None:
            return self.embed_tokens.attend(hidden)
        return self.lm_head(hidden, jnp.float32)

    def enter(self, block: Block) -> Float[Array, "rows width embed"]:
        """The residual stream before the first layer."""
        return self.embed(block.tokens)

    def leave(self, x: Float[Array, "rows width embed"]) -> Float[Array, "rows width embed"]:
        """The residual stream after the last layer, made ready for the head."""
        return x if self.norm is None else self.norm(x)

    def __call__(self, block: Block, cache: PyTree, taps: tuple[int, ...] = ()) -> Output:
        """Run and cache a block. Tap `i` is the residual stream as it enters layer `i`."""
        streams, new_cache = [self.enter(block)], []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = _run_layer(layer, streams[-1], block, layer_cache)
            streams.append(x)
            new_cache.append(layer_cache)
        return Output(self.leave(streams[-1]), tuple(streams[tap] for tap in taps), new_cache)


@jax.jit
def _run_layer(layer: Any, x: Array, block: Block, cache: PyTree) -> tuple[Array, PyTree]:
    """Jitted so that equal layers are traced once. XLA inlines the calls."""
    x, cache = layer(x, block, cache)
    return x, cache
