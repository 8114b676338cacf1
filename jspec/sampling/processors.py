"""Logits processors: what changes logits before temperature and truncation see them."""

import functools
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.layers.skipping import only_if


class Text(NamedTuple):
    """Each row's tokens when a burst begins."""

    history: Int[Array, "slots max_len"]
    slots: Int[Array, " rows"]
    lengths: Int[Array, " rows"]


class Positions(NamedTuple):
    """What logits are for: `logits[:, i]` follows a row's text and the drafts `paths[:, i]`."""

    lengths: Int[Array, " rows"]
    paths: Int[Array, "rows width depth"]
    """Token ids in order, padded with -1."""
    stop_tokens: Int[Array, "rows stops"]
    columns: Int[Array, "#rows width"]
    """Where the target's pass has each position, or -1 if that is not yet known."""

    @property
    def steps(self) -> Int[Array, "rows width"]:
        """How many drafts precede each position."""
        return (self.paths >= 0).sum(-1)


class LogitsProcessor(Protocol):
    """A pytree of each row's arguments. If all of those are zero, it must not be active.

    It is in every program, so only `apply` may do much work for a batch that does not use it.
    """

    def init_state(self, text: Text, vocab: int) -> PyTree:
        """What it carries from round to round, within one burst."""

    def is_active(self, state: PyTree) -> Bool[Array, ""]:
        """If not, `apply` is skipped."""

    def apply(
        self, state: PyTree, logits: Float[Array, "rows width vocab"], positions: Positions
    ) -> Float[Array, "rows width vocab"]:
        """For the drafter's logits, one position at a time, and then for the target's."""

    def commit(
        self, state: PyTree, tokens: Int[Array, "rows width"], kept: Bool[Array, "rows width"]
    ) -> PyTree:
        """Take in the tokens that a round has kept."""


def any_active(
    processors: tuple[LogitsProcessor, ...], states: tuple[PyTree, ...]
) -> Bool[Array, ""]:
    active = [each.is_active(state) for each, state in zip(processors, states, strict=True)]
    return jnp.array(active, bool).any()


def process(
    processors: tuple[LogitsProcessor, ...],
    states: tuple[PyTree, ...],
    logits: Float[Array, "rows width vocab"],
    positions: Positions,
) -> tuple[Float[Array, "rows width vocab"], Bool[Array, "rows width"]]:
    """Apply the active ones in order, in place. If there are any, also say where the logits were
    finite before, since tokens are ruled out with minus infinity."""

    def apply_all(held: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, finite = held[0], jnp.isfinite(held[0]).all(-1)
        for each, state in zip(processors, states, strict=True):
            apply = functools.partial(each.apply, state, positions=positions)
            logits = only_if(each.is_active(state), apply, logits)
        return logits, finite

    held = logits, jnp.zeros(logits.shape[:2], bool)
    return only_if(any_active(processors, states), apply_all, held) if processors else held
