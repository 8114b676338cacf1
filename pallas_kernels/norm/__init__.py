"""The step between two sublayers: add one's result to the residual stream, and normalise that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, PRNGKeyArray

from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_triton
from jspec.pallas_kernels.norm import gpu
from jspec.pallas_kernels.norm.reference import Norm
from jspec.pallas_kernels.tuning import XLA, Problem, size_class

__all__ = ["Norm", "add_and_norm"]


def add_and_norm(
    x: Float[Array, "*batch size"],
    update: Float[Array, "*batch size"] | None,
    norm: Callable[[Array], Array],
    kernels: Kernels,
) -> tuple[Float[Array, "*batch size"], Float[Array, "*batch size"]]:
    """`x + update`, and its norm, in float32. The kernel takes only a `Norm`.

    It rounds the second result to the dtype of the norm's weight, as the product that reads it
    would. XLA then drops the conversions between the two.
    """
    terms = [x] if update is None else [x, update]
    if not (uses_triton(kernels) and isinstance(norm, Norm)):
        return _reference(terms, norm)
    terms = [term.reshape(-1, x.shape[-1]) for term in terms]
    form = norm.weight.dtype.name, norm.bias is not None, x.shape[-1]
    problem = AddAndNorm(kernels, *form, size_class(len(terms[0]), 64, 1024))
    total, normed = problem.run(problem.choose(), terms, norm)
    return total.reshape(x.shape), normed.astype(jnp.float32).reshape(x.shape)


def _reference(terms: list[Array], norm: Callable[[Array], Array]) -> tuple[Array, Array]:
    total = sum(terms[1:], terms[0])
    return total, norm(total)


@dataclass(frozen=True)
class AddAndNorm(Problem[gpu.Launch]):
    dtype: str
    centred: bool
    size: int
    tokens: int

    def candidates(self) -> list[gpu.Launch | None]:
        warps = min(max(pl.next_power_of_2(self.size) // 512, 1), 16)  # 16 numbers a thread.
        return [gpu.Launch(warps), XLA, gpu.Launch(2 * warps)]

    def example(self, key: PRNGKeyArray) -> tuple[list[Array], Norm]:
        first, second = jax.random.split(key)
        weight, bias = jax.random.normal(first, (2, self.size), self.dtype)
        norm = Norm(weight=weight, bias=bias if self.centred else None, eps=1e-6)
        return list(jax.random.normal(second, (2, self.tokens, self.size))), norm

    def run(self, candidate: gpu.Launch | None, *inputs: Any) -> tuple[Array, Array]:
        terms, norm = inputs
        if candidate is not XLA:
            return gpu.add_and_norm(terms, norm, candidate, is_interpreted(self.kernels))
        total, normed = _reference(terms, norm)
        return total, normed.astype(self.dtype)
