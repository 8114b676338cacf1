"""How a module's parameters are named and arranged in a checkpoint."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from flax import nnx

from jspec.layers import Attention
from jspec.layers.compressed_attention import WindowAttention

EXPERT = "{expert}"
_IN_A_LAYER = re.compile(r"\.\d+\.")
_IN_EXPERTS = re.compile(r"(.*\.experts)\.(\w+)\.weight")


class Source(NamedTuple):
    """Where a checkpoint keeps a parameter."""

    name: str
    """With `EXPERT` in it, there is a tensor for each expert's number."""
    transposed: bool = False
    """Stored as [inputs, outputs], unless it is quantised."""
    rows: slice | np.ndarray | None = None
    """The parameter is these of the tensor's outputs, of which there are `total`."""
    total: int | None = None
    halved: bool = False
    """Stored as 64-bit integers, of which the parameter has the `halves`."""

    def part(self, index: int, count: int, outputs: int) -> Self:
        """One of `count` equal parameters that the tensor holds end to end."""
        rows = slice(index * outputs, (index + 1) * outputs)
        return self._replace(rows=rows, total=count * outputs)

    def interleaved(self, sizes: list[int], wanted: int, repeats: int) -> Self:
        """One run in each repeat, of a tensor whose outputs are runs of `sizes`, over and over.

        Sizes [1, 2], twice over, hold run 1 in the rows [1, 2, 4, 5].
        """
        runs = np.split(np.arange(repeats * sum(sizes)).reshape(repeats, -1), np.cumsum(sizes), 1)
        return self._replace(rows=runs[wanted].ravel(), total=repeats * sum(sizes))


class StoredModule(nnx.Module):
    """A module that is loaded from a checkpoint."""

    checkpoint_prefix: str = "model."
    """Leads every tensor's name but the head's. Checkpoints may nest it otherwise."""
    renamed: Mapping[str, str] = {}
    """Parts of parameter names that the checkpoint spells otherwise."""

    @property
    def window(self) -> int:
        """The widest sliding window of any layer, or zero."""
        parts = [part for _, part in nnx.iter_modules(self)]
        windows = [part.window or 0 for part in parts if isinstance(part, Attention)]
        return max(windows + [p.reach for p in parts if isinstance(p, WindowAttention)], default=0)

    def tensor_name(self, parameter: str) -> str:
        if parameter.startswith("lm_head."):
            return parameter
        for ours, theirs in self.renamed.items():
            parameter = parameter.replace(ours, theirs)
        return self.checkpoint_prefix + parameter

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """The places where a parameter with so many outputs may be, the usual one first."""
        name = self.tensor_name(parameter)
        if not (match := _IN_EXPERTS.fullmatch(name)):
            return [Source(name)]
        experts, projection = match.groups()
        stacked = [Source(f"{experts}.down_proj")]
        if not parameter.endswith("down_proj.weight"):
            half = parameter.endswith("up_proj.weight")
            fused = Source(f"{experts}.gate_up_proj").part(half, 2, outputs)
            stacked = [Source(f"{experts}.{projection}"), fused]
        return [Source(f"{experts}.{EXPERT}.{projection}.weight"), *stacked]

    def owns(self, tensor: str) -> bool:
        """False for a tensor that belongs to another part of the checkpoint, and is not read."""
        return True

    def needs(self, tensor: str) -> bool:
        """Whether to refuse a checkpoint that has this tensor, if no parameter reads it."""
        return bool(_IN_A_LAYER.search(tensor))
