"""Random numbers by token id, so that only the tokens that could be chosen need any.

They equal those of `jax.random.uniform` and `jax.random.gumbel` with a Threefry key, which can only
be drawn for a whole vocabulary at once, and not inside a Triton kernel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ONE = 0x3F800000  # The bits of 1.0.


class Keys(NamedTuple):
    """Keys that differ at all give unrelated numbers."""

    high: UInt32[Array, "*batch"]
    low: UInt32[Array, "*batch"]

    def uniform(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        bits = _threefry(self, tokens.astype(jnp.uint32))
        return lax.bitcast_convert_type(bits >> 9 | _ONE, jnp.float32) - 1

    def gumbel(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        least = float(jnp.finfo(jnp.float32).tiny)
        return -jnp.log(-jnp.log(jnp.maximum(self.uniform(tokens), least)))


@jax.jit
def _threefry(keys: Keys, counters: UInt32[Array, "*batch"]) -> UInt32[Array, "*batch"]:
    """Threefry-2x32 of 20 rounds (Salmon et al., 2011), with its two words folded into one."""
    schedule = *keys, keys.high ^ keys.low ^ _PARITY
    x, y = keys.high, counters + keys.low
    for group in range(1, 6):
        for turn in _ROTATIONS[1 - group % 2]:
            x += y
            y = (y << turn | y >> 32 - turn) ^ x
        x += schedule[group % 3]
        y += schedule[(group + 1) % 3] + group
    return x ^ y
