"""Feed-forward blocks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.errors import SetupError
from jspec.layers.linear import Linear
from jspec.layers.weight import Placement

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class MLP(nnx.Module):
    def __init__(
        self, embed: int, hidden: int, activation: str, place: Placement, *, bias: bool
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise SetupError(
                f"The activation {activation!r} is not supported. "
                f"Use a checkpoint with one of: {', '.join(_ACTIVATIONS)}."
            )
        self.up_proj = Linear((hidden, embed), ("mlp", "embed"), place, bias=bias)
        self.down_proj = Linear((embed, hidden), ("embed", "mlp"), place, bias=bias)
        self.activation = activation

    def _activate(self, x: Float[Array, "*batch mlp"]) -> Float[Array, "*batch mlp"]:
        return _ACTIVATIONS[self.activation](x.astype(jnp.float32))

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(self._activate(self.up_proj(x)), jnp.float32)


class GatedMLP(MLP):
    def __init__(
        self, embed: int, hidden: int, activation: str, place: Placement, *, bias: bool
    ) -> None:
        super().__init__(embed, hidden, activation, place, bias=bias)
        self.gate_proj = Linear((hidden, embed), ("mlp", "embed"), place, bias=bias)

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(self._activate(self.gate_proj(x)) * self.up_proj(x), jnp.float32)
