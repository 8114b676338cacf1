"""How an operation offers several ways to do its work, and learns which one to take."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Final, Generic, TypeVar

import jax
from jaxtyping import PRNGKeyArray, PyTree

from jspec.pallas_kernels.backend import Kernels, uses_tpu

Candidate = TypeVar("Candidate", bound=Hashable)
XLA: Final = None
"""The candidate that is no kernel: the operation's `jnp` reference, as XLA compiles it."""


@dataclass(frozen=True)
class Problem(abc.ABC, Generic[Candidate]):
    """An operation at one shape, as one device sees it.

    A subclass is a frozen dataclass of numbers and strings, which name it in the store. Sizes that
    follow the batch go through `size_class`. Those that do not bear on speed, such as the number of
    pages in a cache, are left out. A candidate is a `NamedTuple` of tile sizes and the like, and
    has to be right for every shape that leads to the same problem. The operation then reads

        tiles = Product(kernels, size_class(len(x)), ...).choose()
    """

    kernels: Kernels

    @abc.abstractmethod
    def candidates(self) -> Sequence[Candidate | None]:
        """The default, then the others, likeliest first. An engine's start tries the first few."""

    @abc.abstractmethod
    def example(self, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        """Typical inputs for `run`. This is traced."""

    @abc.abstractmethod
    def run(self, candidate: Candidate | None, *inputs: Any) -> PyTree:
        """The results, with zeros for any that mean nothing.

        It must take `XLA`, even if that is not offered, since the others are checked against it.
        """

    def kind(self, candidate: Candidate | None) -> str:
        """The compiler that it goes through: "xla", "triton", "mosaic_gpu" or "tpu"."""
        return "xla" if candidate is XLA else "tpu" if uses_tpu(self.kernels) else "triton"

    def choose(self) -> Candidate | None:
        """The winner among the choices in force, or else the default."""
        candidates, choices = self.candidates(), _in_force.value
        if choices is None:
            return candidates[0]
        choices.asked[self] = None
        winner = choices.winners.get(self.name)
        return next((c for c in candidates if name_of(c) == winner), candidates[0])

    @property
    def name(self) -> str:
        shape = " ".join(f"{part.name}={getattr(self, part.name)}" for part in fields(self))
        return f"{type(self).__name__} {shape}"


@dataclass(frozen=True, eq=False)
class Choices:
    """The names of winning candidates, by the names of their problems.

    While they are in force they are part of the key of every `jax.jit`, as its static arguments
    are. They are compared by identity, so new ones trace afresh, and see every problem in `asked`.
    """

    winners: Mapping[str, str] = field(default_factory=dict)
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    """For whoever compiles the trace, on top of the usual ones."""
    asked: dict[Problem[Any], None] = field(default_factory=dict)


_in_force = jax.make_user_context(None)


@contextmanager
def choosing(choices: Choices | None) -> Iterator[None]:
    """Put them in force for what this thread traces. With None, every problem has its default."""
    with _in_force(choices):
        yield


def name_of(candidate: Hashable) -> str:
    return "XLA" if candidate is XLA else repr(candidate)


def size_class(size: int, least: int = 1, most: int = 4096) -> int:
    """Rounded up to a power of four, within bounds, so that like shapes share one measurement."""
    return min(max(4 ** -(-(size - 1).bit_length() // 2), least), most)
