"""What every architecture offers, and the forward pass that they share."""

import functools
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.layers import AnyBlock, Block, CacheLayout, Embedding, Linear, Placement, RMSNorm
from jspec.layers.delta_net import map_recurrences
from jspec.layers.transformer_layer import run_deferring
from jspec.models._mtp import MTPHead
from jspec.models._pipeline import Pipeline
from jspec.models._stored import StoredModule

Config = Any  # A transformers config.
ALL_STREAMS = -1
"""The tap of the last layer's output, with its streams end to end."""


class Output(NamedTuple):
    hidden: Float[Array, "rows width embed"]
    """After the final norm: what the head reads."""
    taps: tuple[Float[Array, "rows width embed"], ...]
    cache: PyTree


class Model(StoredModule):
    """A decoder-only language model. Subclasses set `layers` and `norm`."""

    config_type: ClassVar[str | None] = None
    """If transformers does not know this `model_type`: one whose config has the same keys."""
    layers: nnx.List[Any]
    norm: RMSNorm | None
    has_layer_inputs = False
    streams = 1
    """How many residual streams pass between the layers, end to end. `leave` makes one of them."""

    def __init__(self, config: Config, place: Placement, embed: int | None = None) -> None:
        table = (config.vocab_size, embed or config.hidden_size), ("vocab", "embed"), place
        self.embed_tokens = Embedding(*table)
        self.lm_head = None if config.tie_word_embeddings else Linear(*table)
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self.num_layers: int = config.num_hidden_layers
        self.split = place.split
        self.pipeline: Pipeline | None = None  # With one, `layers` are its slots.

    def untie(self) -> None:
        """Give it a head of its own, before its weights are matched to a checkpoint."""
        table = self.embed_tokens.weight
        self.lm_head = nnx.data(Linear(table.stored_shape, table.axes, self.embed_tokens.place))

    def make_mtp_head(self, config: Config, place: Placement) -> MTPHead | None:
        """The head that checkpoints of this architecture come with, if they do."""
        return None

    def stretch(self, length: int) -> None:
        """Prepare for the `max_model_len` that a user gave, if positions depend on it."""

    def cache_owner(self, index: int) -> int:
        """The layer whose cache layer `index` is given: itself, or an earlier one."""
        return index

    def init_cache(self, layout: CacheLayout) -> PyTree:
        """An entry for each layer. It is None if the layer is given another's."""
        return [
            layer.init_cache(layout) if self.cache_owner(index) == index else None
            for index, layer in enumerate(self.layers)
        ]

    def keep_path(self, block: Block, cache: PyTree, path: Int[Array, "rows steps"]) -> PyTree:
        """After a tree: the cache as if the block had been the first `counts` columns of `path`."""
        pairs = zip(self.layers, cache, strict=True)
        return [held and layer.keep_path(block, held, path) for layer, held in pairs]

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return self.embed_tokens(tokens)

    def logits(self, hidden: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        return self.split.gather(self._own_logits(hidden))[..., : self.vocab_size]

    def best_tokens(
        self, hidden: Float[Array, "*batch embed"]
    ) -> tuple[Int[Array, "*batch"], Bool[Array, "*batch"]]:
        """The argmax of the logits, and whether they are finite. Devices send only their best."""
        logits = self._own_logits(hidden)
        first = self.split.index("vocab") * logits.shape[-1]
        real = (
            first + lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) < self.vocab_size
        )
        finite = (jnp.isfinite(logits) | ~real).all(-1)
        logits = jnp.where(real, logits, -jnp.inf)
        # Token ids are exact in float32, so one message carries all three.
        own = jnp.stack([logits.max(-1), first + logits.argmax(-1), finite])
        peaks, tokens, finite = self.split.gather(own[..., None])
        best = jnp.take_along_axis(tokens, peaks.argmax(-1, keepdims=True), -1)
        return best[..., 0].astype(jnp.int32), finite.all(-1)

    def finish_logits(self, raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """What becomes of the head's products, each by itself: a gain, or a soft cap."""
        return raw

    @jax.named_scope("head")
    def _own_logits(self, hidden: Float[Array, "*batch embed"]) -> Float[Array, "*batch part"]:
        if self.lm_head is None:
            return self.finish_logits(self.embed_tokens.attend(hidden))
        return self.finish_logits(self.lm_head(hidden, jnp.float32))

    def enter(self, block: AnyBlock) -> Float[Array, "rows width embed"]:
        """The residual stream before the first layer."""
        return jnp.tile(self.embed(block.tokens), self.streams)

    def layer_inputs(
        self, block: AnyBlock, x: Float[Array, "rows width embed"]
    ) -> list[Float[Array, "rows width size"]] | list[None]:
        """What each layer finds in its block, if `has_layer_inputs`. `x` enters the first."""
        return [None] * self.num_layers

    def leave(self, x: Float[Array, "rows width embed"]) -> Float[Array, "rows width embed"]:
        """The residual stream after the last layer, made ready for the head."""
        return x if self.norm is None else self.norm(x)

    def merge(
        self, x: Float[Array, "rows width streams*embed"]
    ) -> Float[Array, "rows width embed"]:
        """What a drafter sees of several streams."""
        return x if self.streams == 1 else x.reshape(*x.shape[:2], self.streams, -1).mean(2)

    def __call__(self, block: AnyBlock, cache: PyTree, taps: tuple[int, ...] = ()) -> Output:
        """Run and cache a block. Tap `i` is the residual stream as it enters layer `i`."""
        layers = tuple(self.num_layers if tap == ALL_STREAMS else tap for tap in taps)
        x, tapped, cache = self._run_layers(block, cache, layers)
        pairs = zip(taps, tapped, strict=True)
        tapped = tuple(seen if tap == ALL_STREAMS else self.merge(seen) for tap, seen in pairs)
        return Output(self.leave(x), tapped, cache)

    def _run_layers(
        self, block: AnyBlock, cache: PyTree, taps: tuple[int, ...]
    ) -> tuple[Array, tuple[Array, ...], PyTree]:
        if self.pipeline is not None:
            if isinstance(block, Block) and block.branches:
                cache = map_recurrences(lambda held: held.with_room_for(*block.tokens.shape), cache)
            run = functools.partial(self.pipeline, list(self.layers), taps)
            stream, cache = block.mix(run, cache, self.enter(block))
            return stream.x, stream.taps, cache
        x, cache = self.enter(block), list(cache)
        streams, update = {0: x}, jnp.zeros_like(x)
        inputs = self.layer_inputs(block, x)
        for index, layer in enumerate(self.layers):
            owner, block = self.cache_owner(index), replace(block, layer_input=inputs[index])
            x, output = run_deferring(layer, x, update, block, cache[owner])
            update, cache[owner], selection = output
            block = replace(block, selection=selection)
            if index + 1 in (*taps, len(cache)):
                streams[index + 1] = x + update
        return streams[len(cache)], tuple(streams[tap] for tap in taps), cache
