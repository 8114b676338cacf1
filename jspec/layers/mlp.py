"""Feed-forward blocks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.layers.block import AnyBlock
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.weight import Placement
from jspec.utils.errors import SetupError

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class Activation:
    name: str

    def __post_init__(self) -> None:
        if self.name not in _ACTIVATIONS:
            raise SetupError(
                f"The activation {self.name!r} is not supported. "
                f"Use a checkpoint with one of: {', '.join(_ACTIVATIONS)}."
            )

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return _ACTIVATIONS[self.name](x.astype(jnp.float32))

    def gated(
        self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        return self(gate) * up


@dataclass(frozen=True)
class Clamped(Activation):
    """Neither the gate nor the size of what it multiplies may pass `limit`."""

    limit: float

    def gated(
        self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        return super().gated(jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit))


class MLP(nnx.Module):
    def __init__(
        self, embed: int, hidden: int, activation: str | Activation, place: Placement, *, bias: bool
    ) -> None:
        self.up_proj = Linear((hidden, embed), ("mlp", "embed"), place, bias=bias)
        self.down_proj = Linear((embed, hidden), ("embed", "mlp"), place, bias=bias)
        self.activation = Activation(activation) if isinstance(activation, str) else activation

    @jax.named_scope("mlp")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock
    ) -> Float[Array, "rows width embed"]:
        return self.down_proj(self.hidden(x), jnp.float32)

    def hidden(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch mlp"]:
        return self.activation(self.up_proj(x))


class GatedMLP(MLP):
    def __init__(
        self, embed: int, hidden: int, activation: str | Activation, place: Placement, *, bias: bool
    ) -> None:
        super().__init__(embed, hidden, activation, place, bias=bias)
        self.gate_proj = Linear((hidden, embed), ("mlp", "embed"), place, bias=bias)
        self.gate_and_up = Fusion("gate_proj", "up_proj")

    def hidden(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch mlp"]:
        dtype = self.down_proj.place.dtype
        return self.activation.gated(*(y.astype(dtype) for y in self.gate_and_up(self, x)))
