"""Test drafters, written against the public interface."""

import jax.numpy as jnp
import numpy as np

from jspec import Drafter, Proposal
from tests import tiny


class Scripted(Drafter):
    """Knows one sequence. Round `i` gets `script[i]` drafts right, and -1 makes no draft at all."""

    def __init__(self, sequence, script=(99,)):
        self.sequence = jnp.asarray(np.resize(sequence, 2 * tiny.CONTEXT), jnp.int32)
        self.script = jnp.asarray(np.resize(script, tiny.CONTEXT), jnp.int32)

    def init_state(self, layout):
        return jnp.zeros(layout.num_slots, jnp.int32)

    def observe(self, state, seen):
        rounds = state[seen.slots] + (seen.block.counts > 0) if seen.proposed else 0
        return state.at[seen.slots].set(rounds, mode="drop")

    def propose(self, state, context):
        steps = jnp.arange(context.num_drafts)[None]
        right = self.script[state[context.slots]]
        truth = self.sequence[context.lengths[:, None] + steps]
        tokens = jnp.where(steps < right[:, None], truth, (truth + 1) % tiny.VOCAB)
        return Proposal(tokens, jnp.where(right < 0, 0, context.num_drafts)), state


class Constant(Drafter):
    """Always proposes one token, which need not even be valid."""

    def __init__(self, token):
        self.token = jnp.asarray(token, jnp.int32)

    def propose(self, state, context):
        return Proposal(jnp.full((len(context.lengths), context.num_drafts), self.token)), state
