"""The logits processor that runs users' own functions, each written for a single position."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jspec.sampling.processors import Positions, Text


class LogitsContext(NamedTuple):
    """The text that the next token will follow. Its lengths are traced, and its shape is fixed."""

    tokens: Int[Array, " max_len"]
    """The prompt and then the output, padded with -1."""
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]

    @property
    def num_generated(self) -> Int[Array, ""]:
        return self.length - self.prompt_length

    def last(self, count: int) -> Int[Array, " count"]:
        """The newest tokens, oldest first, with -1 for any before the text's start."""
        places = self.length + jnp.arange(-count, 0)
        return self.tokens.at[places].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


@dataclass(frozen=True, eq=False)
class UserFunction:
    function: Callable[..., Any] = field(repr=False)
    defaults: Mapping[str, np.ndarray]
    """Of the parameters that a request's `extra_args` can set. They fix shapes and dtypes."""


class _Texts(NamedTuple):
    tokens: Int[Array, "rows max_len"]
    lengths: Int[Array, " rows"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Custom:
    """Only an engine that was given functions has this, and they run for all of its requests."""

    functions: tuple[UserFunction, ...] = field(metadata={"static": True})
    arguments: tuple[dict[str, Array], ...]
    """For each function, with a leading axis of rows."""
    prompt_lengths: Int[Array, " rows"]

    def init_state(self, text: Text, vocab: int) -> _Texts:
        return _Texts(text.history[text.slots], text.lengths)

    def is_active(self, state: _Texts) -> Bool[Array, ""]:
        return jnp.array(True)

    def apply(
        self, state: _Texts, logits: Float[Array, "rows width vocab"], positions: Positions
    ) -> Float[Array, "rows width vocab"]:
        def at_position(
            logits: Array, path: Array, steps: Array, text: _Texts, own: Custom
        ) -> Array:
            ahead = jnp.arange(len(text.tokens)) - text.lengths
            drafted = jnp.append(path, -1)[ahead.clip(0, len(path))]
            tokens = jnp.where(ahead < 0, text.tokens, drafted)
            context = LogitsContext(tokens, text.lengths + steps, own.prompt_lengths)
            for each, arguments in zip(self.functions, own.arguments, strict=True):
                changed = each.function(logits, context, **arguments).astype(logits.dtype)
                logits = jnp.where(logits == -jnp.inf, logits, changed)  # A ban stays.
            return logits

        in_row = jax.vmap(at_position, (0, 0, 0, None, None))
        return jax.vmap(in_row)(logits, positions.paths, positions.steps, state, self)

    def commit(
        self, state: _Texts, tokens: Int[Array, "rows width"], kept: Bool[Array, "rows width"]
    ) -> _Texts:
        """What is written past a row's length is never read."""
        rows, places = jnp.arange(len(tokens))[:, None], jnp.arange(tokens.shape[1])[None]
        written = state.tokens.at[rows, state.lengths[:, None] + places].set(tokens, mode="drop")
        return _Texts(written, state.lengths + kept.sum(1))
