"""No drafter: plain decoding."""

import jax.numpy as jnp
from jaxtyping import PyTree

from jspec.drafters.base import DraftContext, Drafter, Proposal


class NoDrafter(Drafter):
    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        return Proposal(jnp.zeros((len(context.lengths), 0), jnp.int32)), state
