"""Rotary position embeddings, with the scalings that stretch a model's context."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels import Rotation
from jspec.utils.errors import SetupError

Parameters = Mapping[str, Any]
Heads = Float[Array, "rows width heads head_dim"]


class Rope(Rotation):
    @classmethod
    def from_parameters(
        cls, parameters: Parameters, size: int, *, interleaved: bool = False
    ) -> Self:
        """From a transformers config's `rope_parameters`, to rotate `size` dimensions."""
        kind = parameters.get("rope_type", "default")
        if kind not in _SPEEDS:
            raise SetupError(
                f"Rope scaling of type {kind!r} is not supported. "
                f"Use a checkpoint with one of: {', '.join(_SPEEDS)}."
            )
        plain = parameters["rope_theta"] ** -(np.arange(0, size, 2) / size)
        frequencies = plain * _SPEEDS[kind](plain, parameters)
        gain = _rotation_gain(parameters) if kind == "yarn" else 1.0
        return cls(tuple(frequencies.tolist()), gain, interleaved)


@dataclass(frozen=True)
class TrailingRope:
    """Rotates the last dimensions of a head, whose pairs are interleaved."""

    rope: Rope

    def __call__(self, x: Heads, positions: Int[Array, "rows width"]) -> Heads:
        plain, rotary = self._split(x)
        return jnp.concatenate([plain, replace(self.rope, interleaved=True)(rotary, positions)], -1)

    def undo(self, x: Heads, positions: Int[Array, "rows width"]) -> Heads:
        """For a mix of rotated values. It also interleaves the pairs again."""
        plain, rotary = self._split(x)
        pairs = jnp.stack(jnp.split(self.rope(rotary, -positions), 2, -1), -1)
        return jnp.concatenate([plain, pairs.reshape(rotary.shape)], -1)

    def _split(self, x: Heads) -> list[Array]:
        return jnp.split(x.astype(jnp.float32), [x.shape[-1] - 2 * len(self.rope.frequencies)], -1)


def rotated_size(parameters: Parameters, head_dim: int) -> int:
    """For an architecture that may rotate only the first part of a head."""
    return int(head_dim * parameters.get("partial_rotary_factor", 1))


def yarn_gain(parameters: Parameters, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(parameters.get("factor", 1), 1))


def _llama3_share(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn_share(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    pairs = len(frequencies)

    def pair_that_turns(turns: float) -> float:
        wavelengths = parameters["original_max_position_embeddings"] / (2 * math.pi * turns)
        return pairs * math.log(wavelengths, parameters["rope_theta"])

    low = pair_that_turns(parameters.get("beta_fast") or 32)
    high = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)


def _rotation_gain(parameters: Parameters) -> float:
    gain = functools.partial(yarn_gain, parameters)
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
    return gain(1)


def _blend(kept: np.ndarray, parameters: Parameters) -> np.ndarray:
    """This share of each frequency is kept as it was, and the rest is slowed by `factor`."""
    return np.asarray(kept + (1 - kept) / parameters.get("factor", 1))


def _proportional(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    """The frequencies are those of the whole head, but the slower pairs stand still."""
    turns = np.arange(len(frequencies)) < rotated_size(parameters, len(frequencies))
    return np.asarray(turns / parameters.get("factor", 1))


# What each scaling multiplies the plain frequencies by.
_SPEEDS: dict[str, Callable[[np.ndarray, Parameters], np.ndarray]] = {
    "default": lambda plain, _: np.ones_like(plain),
    "linear": lambda plain, given: _blend(np.zeros_like(plain), given),
    "llama3": lambda plain, given: _blend(_llama3_share(plain, given), given),
    "yarn": lambda plain, given: _blend(_yarn_share(plain, given), given),
    "proportional": _proportional,
}
