"""A timing counts only if the output is the target's own."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jspec.utils.errors import JspecError

# Logits reach 16 to 32, where neighbouring 16-bit floats are 16 epsilons apart. Two steps is a tie.
_TIE_IN_EPSILONS = 32


class Disagreement(JspecError):
    """Two engines gave different output, and rounding does not explain it."""


def check_agreement(
    name: str,
    prompt: list[int],
    expected: list[int],
    actual: list[int],
    dtype: np.dtype,
    next_logprobs: Callable[[list[int]], dict[int, float]],
) -> bool:
    """True if the outputs are equal, False if they part at a near-tie. Otherwise raises."""
    if expected == actual:
        return True
    at = next((i for i, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b), None)
    if at is None:
        raise Disagreement(f"{name} gave {len(actual)} tokens, and plain gave {len(expected)}.")
    logprobs = next_logprobs(prompt + expected[:at])
    worse = min(logprobs.get(tokens[at], -math.inf) for tokens in (expected, actual))
    gap = max(logprobs.values()) - worse
    if dtype == jnp.float32 or gap > _TIE_IN_EPSILONS * float(jnp.finfo(dtype).eps):
        raise Disagreement(
            f"{name} chose token {actual[at]} at output position {at}, where plain chose "
            f"{expected[at]}. Their logits are {gap:.3g} apart, which is no near-tie in {dtype}."
        )
    return False
