"""Medusa (arXiv 2401.10774): a head for each draft, all on the target's last hidden state."""

import re

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.drafters.base import DraftContext, Observation, Proposal, limits_within
from jspec.drafters.learned import Blueprint, LearnedDrafter, keep_newest
from jspec.drafters.trees import Expansion, Level, grow_tree
from jspec.layers import CacheLayout, Linear
from jspec.models import Source

_PREFIXES = "", "medusa_head.", "medusa_heads."
Hidden = Float[Array, "slots 1 embed"]


class Medusa(LearnedDrafter):
    """Its state is the hidden state from which the target chose each sequence's anchor."""

    branches = True
    renamed = {"d2t": "token_map"}

    def __init__(self, blueprint: Blueprint, *, heads: int, depth: int, bias: bool) -> None:
        super().__init__(blueprint)
        size, place = self.hidden_size, blueprint.place
        self.blocks = nnx.List(
            nnx.List(Linear((size, size), ("embed", None), place, bias=bias) for _ in range(depth))
            for _ in range(heads)
        )
        self.lm_heads = nnx.List(
            Linear((self.draft_vocab_size, size), ("vocab", "embed"), place) for _ in range(heads)
        )
        self.most_drafts, self.depth = heads, depth

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """As vLLM stores them, and as their authors do."""
        if match := re.fullmatch(r"blocks\.(\d+)\.(\d+)\.(\w+)", parameter):
            head, block, leaf = match.groups()
            names = f"blocks.{head}.layers.{block}.{leaf}", f"{head}.{block}.linear.{leaf}"
        elif match := re.fullmatch(r"lm_heads\.(\d+)\.weight", parameter):
            names = parameter, f"{match[1]}.{self.depth}.weight"
        else:
            return super().sources(parameter, outputs)
        return [Source(prefix + name) for prefix in _PREFIXES for name in names]

    def owns(self, tensor: str) -> bool:
        """The heads may be stored with a copy of their target."""
        return not tensor.startswith(("model.", "lm_head."))

    @property
    def token_ids(self) -> Int[Array, " draft_vocab"]:
        """`token_map` holds ids, not offsets."""
        return super().token_ids if self.d2t is None else self.d2t.get_value()

    def init_state(self, layout: CacheLayout) -> Hidden:
        return jnp.zeros((layout.num_slots, 1, self.hidden_size), jnp.float32)

    def observe(self, state: Hidden, seen: Observation) -> Hidden:
        return keep_newest(state, seen.hidden, seen)

    def propose(self, state: Hidden, context: DraftContext) -> tuple[Proposal, Hidden]:
        lengths = context.lengths
        limits = limits_within(context, self.max_length) * (lengths > 1)
        slots = [self._predict(step, state[context.slots, 0]) for step in range(context.num_drafts)]
        if context.num_nodes:
            stacked = jnp.stack(slots)[:, :, None]

            def expand(level: Level, _: None) -> tuple[Expansion, None]:
                return Expansion(stacked[level.step]), None

            first = Expansion(stacked[0])
            return grow_tree(context, limits, first, expand, beam=context.num_nodes)[0], state
        drafts, all_probs = jnp.zeros((len(lengths), context.num_drafts), jnp.int32), []
        for step, logits in enumerate(slots):
            token, probs = context.sample(logits, drafts, step)
            drafts = drafts.at[:, step].set(token)
            all_probs += [] if probs is None else [probs]
        return Proposal(drafts, limits, jnp.stack(all_probs, 1) if all_probs else None), state

    def _predict(self, head: int, x: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        for block in self.blocks[head]:
            x += nnx.silu(block(x, jnp.float32))
        return self.by_target_id(self.through(self.lm_heads[head], x))
