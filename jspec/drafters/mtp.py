"""Drafting with the target's own multi-token prediction head, for any number of drafts."""

from jaxtyping import Array, Float, PyTree

from jspec.drafters.chained import ChainedDrafter
from jspec.layers import Block, CacheLayout, LayerOutput
from jspec.models import Model, MTPHead


class MTPDrafter(ChainedDrafter):
    def __init__(self, head: MTPHead, max_length: int) -> None:
        self.head, self.max_length = head, max_length
        self.hidden_size, self.selected = head.hidden_size, head.selected
        self.taps = head.taps

    def read(
        self, taps: tuple[Array, ...], hidden: Float[Array, "rows width embed"]
    ) -> Float[Array, "rows width size"]:
        return taps[0] if taps else hidden

    def init_cache(self, layout: CacheLayout) -> PyTree:
        return self.head.decoder.init_cache(layout)

    def step(
        self, target: Model, states: Float[Array, "rows width embed"], block: Block, cache: PyTree
    ) -> LayerOutput:
        return self.head(target.embed(block.tokens), states, block, cache)

    def predict(
        self, target: Model, output: Float[Array, "rows embed"]
    ) -> Float[Array, "rows vocab"]:
        return target.logits(self.head.leave(output))
