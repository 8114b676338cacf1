"""A multi-token prediction head: one more layer, trained with its model to look a token further."""

import re
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jspec.layers import Block, LayerOutput, Linear, Placement, RMSNorm, TransformerLayer
from jspec.models._stored import Source, StoredModule

_LAYER = re.compile(r"(?:(?<=layers\.)|(?<=^mtp\.))\d+")


class MTPHead(StoredModule):
    """From the state at position t and the token at t + 1, a state that predicts the one at t + 2.

    It has no embedding or output matrix. It uses its model's, and ignores any stored copies.
    """

    number, modules = 0, 1
    """Which of its checkpoint's modules it is, and how many there are. Each is the next layer."""
    stride = 1
    """How many layers the checkpoint counts a module as."""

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

    def layer_prefix(self, number: int) -> str:
        """What leads the names of that module's layer."""
        name = self._renumbered(self.tensor_name("decoder."), number - self.number)
        return name[: name.index(".", layer.end()) + 1] if (layer := _LAYER.search(name)) else name

    def tensor_name(self, parameter: str) -> str:
        return self._renumbered(super().tensor_name(parameter), self.number)

    def owns(self, tensor: str) -> bool:
        copy = "embed_tokens." in tensor or "shared_head.head." in tensor
        others = tuple(self.layer_prefix(n) for n in range(self.modules) if n != self.number)
        prefix = self._renumbered(self.checkpoint_prefix, self.number)
        return tensor.startswith(prefix) and not tensor.startswith(others) and not copy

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

    def _renumbered(self, name: str, later: int) -> str:
        return _LAYER.sub(lambda layer: str(int(layer[0]) + later * self.stride), name, count=1)


class MTPModules(StoredModule):
    """Several heads, as one thing to load."""

    def __init__(self, heads: Sequence[MTPHead]) -> None:
        self.heads = nnx.List(heads)

    def tensor_name(self, parameter: str) -> str:
        _, number, own = parameter.split(".", 2)
        return self.heads[int(number)].tensor_name(own)

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        _, number, own = parameter.split(".", 2)
        return self.heads[int(number)].sources(own, outputs)

    def owns(self, tensor: str) -> bool:
        return any(head.owns(tensor) for head in self.heads)

    def needs(self, tensor: str) -> bool:
        return self.heads[0].needs(tensor)
