"""A pass over the vocabulary, by whichever implementation the tuner chose."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jspec.pallas_kernels.acceptance import gpu, reference, tpu
from jspec.pallas_kernels.acceptance.noise import Keys
from jspec.pallas_kernels.acceptance.scores import Draw, Residual, Shaping, Winners
from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_tpu
from jspec.pallas_kernels.tuning import XLA, Problem, size_class

_FEW_POSITIONS, _MOST_POSITIONS = 4, 64  # The latter fill a device.


def sweep(
    logits: Float[Array, "rows width vocab"],
    draft_probs: Float[Array, "rows width-1 vocab"] | None = None,
    draw: Draw | None = None,
    wanted: Bool[Array, "rows width"] | None = None,
    *,
    kernels: Kernels,
) -> Winners:
    """Reduce `scores.score` at each position. Results that are not `wanted` may mean nothing."""
    if kernels == "reference":
        return reference.sweep(logits, draft_probs, draw)
    positions = size_class(math.prod(logits.shape[:2]), _FEW_POSITIONS, _MOST_POSITIONS)
    problem = Sweep(kernels, logits.shape[2], positions, draw is not None, draft_probs is not None)
    return problem.run(problem.choose(), logits, draft_probs, draw, wanted)


@dataclass(frozen=True)
class Sweep(Problem[Any]):
    vocab: int
    positions: int
    noisy: bool
    residual: bool

    def candidates(self) -> list[gpu.Tiles | tpu.Tiles | None]:
        """XLA is not offered a draw, whose noise it might write to memory that was not planned."""
        kernel = tpu if uses_tpu(self.kernels) else gpu
        return [*kernel.CANDIDATES] if self.noisy else [*kernel.CANDIDATES, XLA]

    def example(self, key: PRNGKeyArray) -> tuple[Any, ...]:
        shape, keys = (self.positions // _FEW_POSITIONS, _FEW_POSITIONS), jax.random.split(key)
        logits, guesses = jax.random.normal(keys[0], (2, *shape, self.vocab))
        if not self.noisy:
            return logits, None, None, None
        peak, ones = logits.max(-1), jnp.ones(shape)
        draw = Draw(Shaping(peak, ones, -ones), Keys(*jax.random.bits(keys[1], (2, *shape))))
        if not self.residual:
            return logits, None, draw, ones > 0
        residual = Residual(jax.nn.logsumexp(logits, -1) - peak, ones, ones.astype(jnp.int32))
        return logits, jax.nn.softmax(guesses[:, 1:]), draw._replace(residual=residual), ones > 0

    def run(self, candidate: gpu.Tiles | tpu.Tiles | None, *inputs: Any) -> Winners:
        (logits, draft_probs, draw, wanted), interpret = inputs, is_interpreted(self.kernels)
        if isinstance(candidate, gpu.Tiles):
            return gpu.sweep(logits, draft_probs, draw, wanted, candidate, interpret)
        if isinstance(candidate, tpu.Tiles):
            return tpu.sweep(logits, draft_probs, draw, candidate, interpret)
        return reference.sweep(logits, draft_probs, draw)
