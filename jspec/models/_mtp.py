"""A multi-token prediction head: one more layer, trained with its model to look a token further."""

from collections.abc import Callable, Collection

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jspec.layers import Block, LayerOutput, Linear, Placement, RMSNorm, TransformerLayer
from jspec.models._stored import StoredModule


class MTPHead(StoredModule):
    """From the state at position t and the token at t + 1, a state that predicts the one at t + 2.

    It has no embedding or output matrix. It uses its model's, and ignores any stored copies.
    """

    def __init__(
        self,
        decoder: TransformerLayer,
        norm: Callable[[], RMSNorm],
        embed: int,
        place: Placement,
        selected: int = 0,
    ) -> None:
        self.embedding_norm, self.hidden_norm, self.output_norm = norm(), norm(), norm()
        self.projection = Linear((embed, 2 * embed), ("embed", None), place, packable=False)
        self.decoder = decoder
        self.hidden_size = embed
        self.selected = selected  # The size of the selection that it hands on, if it does.

    @property
    def taps(self) -> tuple[int, ...]:
        """The one whose state it reads, if that is not the state after the final norm."""
        return ()

    def leave(self, x: Float[Array, "rows size"]) -> Float[Array, "rows embed"]:
        """Its output, made ready for its model's head."""
        return x

    def locate(self, tensors: Collection[str]) -> bool:
        """Find the head among these names, since one that is stored alone may be renumbered."""
        usual = self.tensor_name("embedding_norm.weight")
        ending = usual.removeprefix(self.checkpoint_prefix)
        found = sorted(name for name in tensors if f".{name}".endswith(f".{ending}"))
        if found and usual not in found:
            self.checkpoint_prefix = found[0].removesuffix(ending)
        return bool(found)

    def owns(self, tensor: str) -> bool:
        copy = "embed_tokens." in tensor or "shared_head.head." in tensor
        return tensor.startswith(self.checkpoint_prefix) and not copy

    def __call__(
        self,
        embedded: Float[Array, "rows width embed"],
        hidden: Float[Array, "rows width embed"],
        block: Block,
        cache: PyTree,
    ) -> LayerOutput:
        both = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1)
        mixed = self.decoder(self.projection(both, jnp.float32), block, cache)
        return mixed._replace(x=self.output_norm(mixed.x))
