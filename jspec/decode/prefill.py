"""Prefill: the target and the drafter take in tokens that are already known.

Prompts are cut into chunks of one width, a chunk to a row. Attention caches every row before it
attends, and recurrent layers pass their state from row to row. Chunks of one prompt can therefore
share a pass, and so can the rows that decode.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decode.state import PrefillBatch, State, StepFlags
from jspec.drafters import Drafter, Observation
from jspec.drafters.base import read_history
from jspec.drafters.combined import Bypass
from jspec.layers import Block, PackedBlock
from jspec.models import Model, Output
from jspec.pallas_kernels import Kernels
from jspec.sampling.logprobs import Logprobs, logprobs_of
from jspec.sampling.tree import pick


class Scores(NamedTuple):
    """The target's pass over a round's block, and over the chunks beside it."""

    block: Block
    """Without the rows whose prompts ended among the chunks."""
    output: Output
    """For such a row, `hidden` is that of its prompt's last token."""
    prefilled: Output | None = None

    def kept(
        self, target: Model, counts: Int[Array, " rows"], path: Int[Array, "rows steps"] | None
    ) -> Self:
        """As if each row had held only its first `counts` tokens. In a tree, those of `path`."""
        block = replace(self.block, counts=self.block.counts.clip(max=counts))
        if path is None:
            return self._replace(block=block)
        (hidden, taps, cache), tokens = self.output, pick(block.tokens, path)
        hidden, taps = jax.tree.map(lambda array: pick(array, path), (hidden, taps))
        output = Output(hidden, taps, target.keep_path(block, cache, path))
        return self._replace(block=replace(block, tokens=tokens, branches=None), output=output)


def score(
    target: Model, taps: tuple[int, ...], state: State, block: Block, chunks: PrefillBatch | None
) -> Scores:
    if chunks is None:
        return Scores(block, target(block, state.cache, taps))
    assert block.slots is not None
    ends: Bool[Array, "rows chunks"] = (block.slots[:, None] == chunks.slots[None]) & (
        block.starts[:, None] == (chunks.starts + chunks.counts - 1)[None]
    )
    ended, last = ends.any(1), ends.argmax(1)
    block = block.without(ended, len(state.history))
    packed = PackedBlock.of((block, _block(state, chunks, block.kernels)), chunks.num_tokens)
    hidden, tapped, cache = target(packed, state.cache, taps)
    decoded, prefilled = (Output(x, seen, cache) for x, seen in packed.unpack((hidden, tapped)))
    first = prefilled.hidden[last, chunks.counts[last] - 1]
    hidden = jnp.where(ended[:, None, None], first[:, None], decoded.hidden)
    return Scores(block, decoded._replace(hidden=hidden), prefilled)


def commit_chunks(
    target: Model,
    drafter: Drafter,
    state: State,
    chunks: PrefillBatch,
    output: Output,
    flags: StepFlags,
) -> tuple[State, Logprobs]:
    """Once the history has the tokens that follow them. Also scores those, where that is wanted."""
    next_tokens = _read(state, chunks, 1)
    if not flags.deferred_prefill:
        state = _show(target, drafter, state, chunks, output.hidden, output.taps, flags)

    def of_row(row: Array | int) -> Logprobs:
        logits = target.logits(output.hidden[row])
        if chunks.temperatures is not None:
            logits /= chunks.temperatures[row]
        return logprobs_of(next_tokens[row], logits, flags.sampling.max_logprobs)

    def fill(index: Array, held: Logprobs) -> Logprobs:
        row = (chunks.scored.cumsum() <= index).sum()
        return jax.tree.map(lambda all, one: all.at[row].set(one), held, of_row(row))

    # Row by row, since logits for a whole pass could outgrow the weights.
    blank = jax.tree.map(
        lambda one: jnp.zeros((len(next_tokens), *one.shape), one.dtype), jax.eval_shape(of_row, 0)
    )
    return state, lax.fori_loop(0, chunks.scored.sum(), fill, blank)


def catch_up(
    target: Model, drafter: Drafter, state: State, chunks: PrefillBatch, *, settings: StepFlags
) -> tuple[State, None]:
    """Show the chunks to a drafter that reads none of the target's states."""
    unread = jnp.zeros((len(chunks.slots), chunks.width, target.hidden_size))
    return _show(target, Bypass(drafter), state, chunks, unread, (), settings), None


def _show(
    target: Model,
    drafter: Drafter,
    state: State,
    chunks: PrefillBatch,
    hidden: Float[Array, "chunks width embed"],
    taps: tuple[Float[Array, "chunks width embed"], ...],
    flags: StepFlags,
) -> State:
    block, next_tokens = _block(state, chunks, flags.kernels), _read(state, chunks, 1)
    seen = Observation(target, chunks.slots, block, next_tokens, hidden, taps, False)
    return state.observed(drafter, replace(seen, _history=state.history))


def _block(state: State, chunks: PrefillBatch, kernels: Kernels) -> Block:
    where = chunks.starts, chunks.counts, chunks.page_table
    block = Block(_read(state, chunks, 0), *where, kernels, chunks.slots, chunks.window_table)
    return replace(block, is_prefill=True, adapters=chunks.adapters)


def _read(state: State, chunks: PrefillBatch, ahead: int) -> Int[Array, "chunks width"]:
    positions = chunks.starts[:, None] + jnp.arange(ahead, ahead + chunks.width)[None]
    return read_history(state.history, chunks.slots, positions)
