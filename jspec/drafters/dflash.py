"""DFlash: a block of masks, filled in by one pass that attends to the target's states.

With the anchor A at position 3 and a block of four:

    position   0   1   2   3   4   5   6
    input      states      A   ?   ?   ?
    predicts                   x4  x5  x6
    or                     x4  x5  x6  x7    with `sample_from_anchor`

The block is always run whole, since its slots may see later ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import DraftContext, Observation, Proposal, limits_within
from jspec.drafters.learned import Blueprint, LearnedDrafter
from jspec.drafters.trees import Expansion, Level, grow_tree, over_beam
from jspec.layers import Block, BlockAttention, CacheLayout, Linear, TransformerLayer
from jspec.models import Model
from jspec.sampling.tree import pick


class Slot(NamedTuple):
    """One draft's distribution, given the drafts before it."""

    logits: Float[Array, "rows draft_vocab"]
    confidence: Float[Array, " rows"] | None = None
    """The log-odds that the draft is accepted, if those before it are."""
    memory: Array | None = None
    """For the next slot."""


class DFlash(LearnedDrafter):
    """Its state is each layer's keys and values of the target's states."""

    branches = True
    least_survival = 0.0
    """A chain ends where its own confidence in a draft's acceptance falls below this."""

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        block_size: int,
        mask_token_id: int,
        sample_from_anchor: bool,
        causal_full: bool = False,
        causal_sliding: bool = True,
        anchored_window: bool = False,
        input_embedding_scale: float = 1.0,
        output_multiplier: float = 1.0,
        final_logit_softcapping: float = 0.0,
    ) -> None:
        super().__init__(blueprint)
        shape = self.hidden_size, len(self.taps) * blueprint.target_size
        self.fc = Linear(shape, ("embed", None), blueprint.place)
        self.hidden_norm, self.norm = blueprint.norm(), blueprint.norm()
        mixers = (
            self.make_mixer(
                blueprint,
                index,
                causal=causal_sliding if blueprint.slides(index) else causal_full,
                anchored=anchored_window,
            )
            for index in range(blueprint.config.num_hidden_layers)
        )
        self.layers = nnx.List(self.make_layer(blueprint, mixer) for mixer in mixers)
        self.block_size, self.mask_token_id = block_size, mask_token_id
        self.most_drafts: int = block_size - (not sample_from_anchor)
        self.input_gain, self.output_gain = input_embedding_scale, output_multiplier
        self.logit_cap = final_logit_softcapping

    def make_mixer(self, blueprint: Blueprint, index: int, **sight: Any) -> Any:
        return blueprint.attention(index, BlockAttention, qk_norm=True, **sight)

    def make_layer(self, blueprint: Blueprint, mixer: Any) -> TransformerLayer:
        return TransformerLayer(mixer, blueprint.mlp(), blueprint.norm)

    def first_memory(
        self, anchors: Int[Array, " rows"], hidden: Float[Array, "rows embed"]
    ) -> Array | None:
        """For the first slot that predicts, given the state of the anchor's."""
        return None

    def refine(
        self,
        logits: Float[Array, "rows draft_vocab"],
        hidden: Float[Array, "rows embed"],
        previous: Int[Array, " rows"],
        memory: Array | None,
    ) -> Slot:
        """Where later methods make a slot's logits depend on the token before it."""
        return Slot(logits)

    def remember(self, taps: tuple[Array, ...], block: Block, cache: PyTree) -> PyTree:
        states = self.hidden_norm(self.fc(jnp.concatenate(taps, -1), jnp.float32))
        layers: list[Any] = [layer.self_attn for layer in self.layers]
        return [a.remember(states, block, held) for a, held in zip(layers, cache, strict=True)]

    def masked(self, anchors: Int[Array, " rows"]) -> Int[Array, "rows block"]:
        return jnp.full((len(anchors), self.block_size), self.mask_token_id).at[:, 0].set(anchors)

    def fill(
        self, target: Model, block: Block, cache: PyTree, drafts: int
    ) -> tuple[Float[Array, "drafts rows draft_vocab"], Float[Array, "drafts rows embed"], PyTree]:
        """The logits and states of the first `drafts` slots that predict, and the first memory."""
        x = self.embed(target, block.tokens) * self.input_gain
        for layer, held in zip(self.layers, cache, strict=True):
            x = layer(x, block, held).x
        states = self.norm(x.swapaxes(0, 1))
        hidden = states[-self.most_drafts :][:drafts]
        logits, cap = self.head(target, hidden) * self.output_gain, self.logit_cap
        logits = jnp.tanh(logits / cap) * cap if cap else logits
        return logits, hidden, self.first_memory(block.tokens[:, 0], states[0])

    def init_state(self, layout: CacheLayout) -> PyTree:
        return [layer.init_cache(layout) for layer in self.layers]

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        return self.remember(seen.taps, seen.block, state)

    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        lengths, count, anchors = context.lengths, context.num_drafts, context.last_tokens(1)[:, 0]
        limits = limits_within(context, self.max_length)
        block = context.block(self.masked(anchors), lengths - 1, self.block_size * (limits > 0))

        def draft(carry: PyTree, inputs: tuple[Array, Array, Array]) -> tuple[PyTree, PyTree]:
            (previous, memory, drafts), (step, logits, hidden) = carry, inputs
            logits, confidence, memory = self.refine(logits, hidden, previous, memory)
            token, probs = context.sample(self.by_target_id(logits), drafts, step)
            return (token, memory, drafts.at[:, step].set(token)), (probs, confidence)

        logits, hidden, memory = self.fill(context.target, block, state, count)
        if context.num_nodes:
            return self._grow(context, limits, logits, hidden, memory), state
        (*_, drafts), (probs, confidence) = lax.scan(
            draft,
            (anchors, memory, jnp.zeros((len(anchors), count), jnp.int32)),
            (jnp.arange(count), logits, hidden),
        )
        if confidence is not None and self.least_survival:
            # A slot's confidence knows only the drafts before it, so cutting here biases nothing.
            survival = jnp.cumprod(nnx.sigmoid(confidence), axis=0)
            limits = jnp.minimum(limits, (survival >= self.least_survival).sum(0))
        return Proposal(drafts, limits, None if probs is None else probs.swapaxes(0, 1)), state

    def _grow(
        self,
        context: DraftContext,
        limits: Int[Array, " rows"],
        logits: Float[Array, "drafts rows draft_vocab"],
        hidden: Float[Array, "drafts rows embed"],
        memory: Array | None,
    ) -> Proposal:
        """Unless slots are refined, all nodes of a level share theirs, so the beam can be whole."""
        shared = type(self).refine is DFlash.refine

        def slot(step: Array | int, previous: Array, memory: Array | None) -> Expansion:
            own = (array[step, :, None].repeat(previous.shape[1], 1) for array in (logits, hidden))
            refined = over_beam(self.refine, *own, previous, memory)
            return Expansion(over_beam(self.by_target_id, refined.logits), refined.memory)

        def expand(level: Level, _: None) -> tuple[Expansion, None]:
            beam = level.beam[:, :1] if shared else level.beam
            known = jax.tree.map(lambda a: pick(a, beam), (level.tree.tokens, level.memory))
            return slot(level.step, *known), None

        first = slot(0, context.last_tokens(1), None if memory is None else memory[:, None])
        return grow_tree(context, limits, first, expand, beam=context.num_nodes * shared)[0]
