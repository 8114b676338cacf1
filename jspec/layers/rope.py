"""Rotary position embeddings, with the scalings that stretch a model's context."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from jspec.pallas_kernels import Rotation
from jspec.utils.errors import SetupError

Parameters = Mapping[str, Any]


class Rope(Rotation):
    @classmethod
    def from_parameters(
        cls, parameters: Parameters, size: int, *, interleaved: bool = False
    ) -> Self:
        """From a transformers config's `rope_parameters`, to rotate `size` dimensions."""
        kind = parameters.get("rope_type", "default")
        if kind not in _KEPT_SHARE:
            raise SetupError(
                f"Rope scaling of type {kind!r} is not supported. "
                f"Use a checkpoint with one of: {', '.join(_KEPT_SHARE)}."
            )
        plain = parameters["rope_theta"] ** -(np.arange(0, size, 2) / size)
        kept = _KEPT_SHARE[kind](plain, parameters)
        frequencies = plain * (kept + (1 - kept) / parameters.get("factor", 1))
        gain = _rotation_gain(parameters) if kind == "yarn" else 1.0
        return cls(tuple(frequencies.tolist()), gain, interleaved)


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


# Every scaling blends each frequency with that frequency slowed by `factor`. This is the share
# that is kept as it was.
_KEPT_SHARE: dict[str, Callable[[np.ndarray, Parameters], np.ndarray]] = {
    "default": lambda frequencies, _: np.ones_like(frequencies),
    "linear": lambda frequencies, _: np.zeros_like(frequencies),
    "llama3": _llama3_share,
    "yarn": _yarn_share,
}
