"""No drafter: plain decoding."""

import jax.numpy as jnp
from jaxtyping import PyTree

from jspec.drafters.base import DraftContext, Drafter, Proposal


class NoDrafter(Drafter):
    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        return Proposal(jnp.full((len(context.lengths), context.num_drafts), -1, jnp.int32)), state
