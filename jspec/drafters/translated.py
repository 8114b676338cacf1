"""A draft model with another tokenizer, which drafts the tokens that both vocabularies have."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.drafters.draft_model import DraftModel
from jspec.layers import Block
from jspec.models import Model, Output


class TranslatedDraftModel(DraftModel):
    """The model reads one token of its own for each of the target's, so positions and pages agree.

    For a `shared` token that is the same text. For any other it is a stand-in, which costs only
    acceptance: drafts are verified against the distribution that they were really drawn from.
    """

    def __init__(
        self,
        model: Model,
        max_length: int,
        own_tokens: Int[np.ndarray, " vocab"],
        shared: Bool[np.ndarray, " vocab"],
    ) -> None:
        super().__init__(model, max_length)
        self.own_tokens, self.shared = jnp.asarray(own_tokens, jnp.int32), jnp.asarray(shared)

    def run(self, block: Block, cache: PyTree) -> Output:
        return self.model(replace(block, tokens=self.own_tokens[block.tokens]), cache)

    def logits(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        logits = self.model.logits(hidden)[:, self.own_tokens]
        return jnp.where(self.shared[None], logits, -jnp.inf)
