"""Mamba-2. Its groups are key heads, and its C, B and x are queries, keys and values."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jspec.layers.block import AnyBlock, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.recurrent import Recurrent
from jspec.layers.weight import Placement
from jspec.pallas_kernels import MambaRule, Recurrence


class Mamba2(Recurrent):
    """`in_proj_qkv`, `conv1d` and `conv_bias` go group by group. `steps` bounds a token's step."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        steps: tuple[float, float],
        bias: bool,
        conv_bias: bool,
        **sizes: Any,
    ) -> None:
        super().__init__(place, MambaRule(least_step=steps[0], most_step=steps[1]), **sizes)
        values, axes = self.heads * self.value_dim, ("heads", "embed")
        self.in_proj_qkv = Linear((self.channels, embed), axes, place, bias=bias)
        self.in_proj_z = Linear((values, embed), axes, place, bias=bias)
        self.in_proj_dt = Linear((self.heads, embed), axes, place, bias=bias, packable=False)
        self.qkvz = Fusion("in_proj_qkv", "in_proj_z")
        self.conv1d = place.weight((self.channels, 1, self.taps), ("heads", None, None))
        self.conv_bias = place.weight((self.channels,), ("heads",)) if conv_bias else None
        self.D = place.exact.weight((self.heads,), ("heads",))
        self.gains = place.weight((values,), ("heads",))
        self.out_proj = Linear((embed, values), axes[::-1], place, bias=bias)

    @jax.named_scope("mamba")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Recurrence
    ) -> LayerOutput:
        qkvz, steps = self.qkvz.whole(self, x), self.in_proj_dt.partial(x)
        gated, cache = block.mix(self._mix, cache, qkvz, steps)
        return LayerOutput(self.out_proj(gated, jnp.float32), cache)

    def _own_weights(self) -> dict[str, Array]:
        group = self.heads // self.key_heads * self.value_dim
        return {
            "convolution": self.conv1d.get_value()[:, 0],
            "gains": self.gains.get_value().reshape(-1, group),
            "skips": self.D.get_value(),
            **({} if self.conv_bias is None else {"offsets": self.conv_bias.get_value()}),
        }
