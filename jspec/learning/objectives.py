"""Each method's rounds, run on the true tokens, and the loss that it learns from.

The drafters are those that decode. Only their caches differ.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.drafters.dflash import DFlash
from jspec.drafters.eagle3 import Eagle3
from jspec.layers import Block
from jspec.learning.rows import Row
from jspec.learning.unpaged import RowCache


class Lesson(NamedTuple):
    row: Row
    taps: tuple[Float[Array, "length embed"], ...]
    hidden: Float[Array, "length embed"]


class Outcome(NamedTuple):
    loss: Float[Array, ""]
    right: Bool[Array, "drafts rounds"]
    """The best guess is the true token, given true tokens before it."""


def usual_rate(hidden_size: int) -> float:
    """The peak learning rate for a new drafter."""
    return 6e-4 * math.sqrt(4096 / hidden_size)


def optimiser(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1), optax.adam(rate, b2=0.95))


def run_rounds(
    drafter: Eagle3 | DFlash,
    target: Any,
    lesson: Lesson,
    anchors: Int[Array, " rounds"],
    drafts: int,
) -> Outcome:
    """An anchor of -1 is padding.

    `target` lends what it does in decoding. Its `logits` may cover just the drafter's tokens.
    """
    row, steps = lesson.row, jnp.arange(drafts)[:, None]
    real, anchors = anchors >= 0, jnp.maximum(anchors, 1)
    before = anchors[None] + steps  # The position before each draft's.
    previous, truth = (jnp.take(row.tokens, before + n, mode="clip") for n in (0, 1))
    matches = truth[..., None] == drafter.token_ids[None, None]
    counted = real[None] & (before + 1 < row.end[anchors][None]) & matches.any(-1)

    rounds = _chain if isinstance(drafter, Eagle3) else _block
    logits, confidence = rounds(drafter, target, lesson, anchors, previous)
    log_probs = jax.nn.log_softmax(logits)
    wanted = target.logits(jnp.take(lesson.hidden, before, axis=0, mode="clip"))
    if wanted.shape != logits.shape:
        wanted = wanted[..., drafter.token_ids]
    target_probs = jax.nn.softmax(wanted)

    if isinstance(drafter, Eagle3):
        losses, weights = -(target_probs * log_probs).sum(-1), counted * 0.8**steps
    else:
        losses, weights = -(matches * log_probs).sum(-1), counted * jnp.exp(-steps / 4)
    if confidence is not None:
        distance = jnp.abs(jnp.exp(log_probs) - target_probs).sum(-1)
        acceptance = lax.stop_gradient(1 - distance / 2)
        losses = 0.1 * losses + 0.9 * distance
        losses += optax.sigmoid_binary_cross_entropy(confidence, acceptance)
    right = counted & (drafter.token_ids[logits.argmax(-1)] == truth)
    return Outcome((weights * losses).sum() / jnp.maximum(weights.sum(), 1), right)


def _chain(
    drafter: Any, target: Any, lesson: Lesson, anchors: Array, previous: Int[Array, "drafts rounds"]
) -> tuple[Float[Array, "drafts rounds draft_vocab"], None]:
    """EAGLE-3's round starts at the position before its anchor."""
    whole, visible, cache = _whole_row(drafter, lesson, jnp.roll(lesson.row.tokens, -1))
    states = drafter.read(tuple(tap[:, None] for tap in lesson.taps), lesson.hidden[:, None])
    cache = drafter.step(target, states, whole, cache).cache
    x, cache = states[anchors - 1], [layer.for_rounds(visible[anchors - 1]) for layer in cache]
    outputs = []
    for step, tokens in enumerate(previous):
        x, cache, _ = drafter.step(target, x, _at(anchors - 1 + step, tokens[:, None]), cache)
        outputs.append(x[:, 0])
    return drafter.logits(target, jnp.stack(outputs)), None


def _block(
    drafter: Any, target: Any, lesson: Lesson, anchors: Array, previous: Int[Array, "drafts rounds"]
) -> tuple[Float[Array, "drafts rounds draft_vocab"], Float[Array, "drafts rounds"] | None]:
    whole, visible, cache = _whole_row(drafter, lesson, lesson.row.tokens)
    cache = drafter.remember(tuple(tap[:, None] for tap in lesson.taps), whole, cache)
    cache = [layer.for_rounds(visible[anchors]) for layer in cache]
    block = _at(anchors, drafter.masked(previous[0]))
    logits, hidden, memory = drafter.fill(target, block, cache, len(previous))

    def refine(memory: Any, inputs: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        slot = drafter.refine(*inputs, memory)
        return slot.memory, slot[:2]

    return lax.scan(refine, memory, (logits, hidden, previous))[1]


def _whole_row(
    drafter: Any, lesson: Lesson, tokens: Int[Array, " length"]
) -> tuple[Block, Bool[Array, "length length"], list[RowCache]]:
    """Positions count from the row's start, not the text's. Rotations see only their distance."""
    positions = jnp.arange(len(tokens))
    visible = (positions[None] < positions[:, None]) & (
        positions[None] >= lesson.row.first[:, None]
    )
    causal = (getattr(layer.self_attn, "causal", False) for layer in drafter.layers)
    caches = [RowCache(visible, causal=each) for each in causal]
    return _at(positions, tokens[:, None]), visible, caches


def _at(starts: Int[Array, " rows"], tokens: Int[Array, "rows width"]) -> Block:
    counts = jnp.full_like(starts, tokens.shape[1])
    return Block(tokens, starts, counts, jnp.zeros((len(starts), 0), jnp.int32), "reference")
