"""DSpark: DFlash, with a bias from the previous draft and an estimate of each draft's chance."""

from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.drafters.dflash import DFlash, Slot
from jspec.drafters.learned import Blueprint
from jspec.layers import Embedding, Linear

HeadType = Literal["vanilla", "gated", "rnn"]


class MarkovHead(nnx.Module):
    """A low-rank table of bigrams. Every device has all of it, so drafts need no communication."""

    def __init__(self, blueprint: Blueprint, rank: int, kind: HeadType) -> None:
        config, place, axes = blueprint.config, blueprint.place, ("whole_vocab", None)
        self.markov_w1 = Embedding((config.vocab_size, rank), axes, place)
        self.markov_w2 = Linear((blueprint.draft_vocab_size, rank), axes, place, packable=False)
        gate, joint = (rank, config.hidden_size + rank), (3 * rank, config.hidden_size + 2 * rank)
        self.gate_proj = blueprint.linear(*gate, bias=True) if kind == "gated" else None
        self.joint_proj = blueprint.linear(*joint, bias=True) if kind == "rnn" else None
        self.rank = rank

    def __call__(
        self, previous: Float[Array, "rows rank"], hidden: Float[Array, "rows embed"], memory: Any
    ) -> tuple[Float[Array, "rows draft_vocab"], Float[Array, "rows rank"] | None]:
        if self.gate_proj is not None:
            previous *= nnx.sigmoid(self.gate_proj(jnp.hstack([hidden, previous]), jnp.float32))
        if self.joint_proj is not None:
            joint = self.joint_proj(jnp.hstack([memory, previous, hidden]), jnp.float32)
            keep, new, output = jnp.split(joint, 3, -1)
            memory = nnx.sigmoid(keep) * memory + nnx.sigmoid(-keep) * jnp.tanh(new)
            previous = jnp.tanh(output)
        return self.markov_w2(previous, jnp.float32), memory


class DSpark(DFlash):
    renamed = {"confidence_head.": "confidence_head.proj."}

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        markov_rank: int,
        markov_head_type: HeadType,
        enable_confidence_head: bool,
        confidence_head_with_markov: bool,
        **options: Any,
    ) -> None:
        super().__init__(blueprint, **options)
        self.markov_head = (
            MarkovHead(blueprint, markov_rank, markov_head_type) if markov_rank else None
        )
        self.confidence_inputs = self.hidden_size + markov_rank * confidence_head_with_markov
        self.confidence_head = (
            blueprint.linear(1, self.confidence_inputs, bias=True)
            if enable_confidence_head
            else None
        )

    def first_memory(
        self, anchors: Int[Array, " rows"], hidden: Float[Array, "rows embed"]
    ) -> Array | None:
        if (head := self.markov_head) is None or head.joint_proj is None:
            return None
        empty = jnp.zeros((len(anchors), head.rank), jnp.float32)
        if self.most_drafts == self.block_size:
            return empty
        return head(head.markov_w1(anchors), hidden, empty)[1]  # It is trained on every slot.

    def refine(
        self,
        logits: Float[Array, "rows draft_vocab"],
        hidden: Float[Array, "rows embed"],
        previous: Int[Array, " rows"],
        memory: Array | None,
    ) -> Slot:
        known = hidden
        if self.markov_head is not None:
            embedded = self.markov_head.markov_w1(previous)
            bias, memory = self.markov_head(embedded, hidden, memory)
            logits, known = logits + bias, jnp.hstack([hidden, embedded])
        if self.confidence_head is None:
            return Slot(logits, None, memory)
        confidence = self.confidence_head(known[:, : self.confidence_inputs], jnp.float32)
        return Slot(logits, confidence[:, 0], memory)
