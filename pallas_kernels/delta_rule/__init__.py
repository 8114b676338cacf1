"""The gated delta rule and its relatives: all that a recurrent layer does between its projections.

A recurrent state cannot be cut back as a paged cache can. So it trails the newest position by
`rewind`, and the inputs since are kept. Each block first replays those that lie before its start:

    position     10 11 12 13 14 15 16
    last block       a  b  c  d  e        rewind is 4, so the state stops after a
    this block             C  D  E  F     c was rejected: b is replayed, and then C follows it

That takes one state per sequence, read and written once per block.

A tree takes no more. The state stops after the anchor, and all the nodes are one chunk from there,
in which each follows only its ancestors. Their inputs wait, and `keep_path` keeps one path's.
"""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention import Branches
from jspec.pallas_kernels.backend import Kernels, uses_triton
from jspec.pallas_kernels.delta_rule import gpu, reference
from jspec.pallas_kernels.delta_rule.operands import DeltaWeights, Paths, Recurrence, Spans
from jspec.pallas_kernels.delta_rule.problem import PROBLEMS
from jspec.pallas_kernels.delta_rule.rules import KimiRule, MambaRule, Rule
from jspec.pallas_kernels.tuning import size_class

__all__ = [
    "DeltaWeights",
    "KimiRule",
    "MambaRule",
    "Recurrence",
    "Rule",
    "Spans",
    "gated_delta_rule",
    "keep_path",
]


def gated_delta_rule(
    qkvz: Float[Array, "rows width channels+heads*value_dim"],
    ba: Float[Array, "rows width gates"],
    weights: DeltaWeights,
    cache: Recurrence,
    spans: Spans,
    dtype: DTypeLike,
    kernels: Kernels,
    branches: Branches | None = None,
) -> tuple[Float[Array, "rows width heads*value_dim"], Recurrence]:
    """The channels of `qkvz` go key head by key head: its query, its key, then its heads' values.

    All but z is rounded as the cache holds it. The channels are convolved and activated, and the
    `rule` of the weights says what follows. Padding has zero for its output. A token with an input
    that is not finite has NaN for its output. To the others, its inputs are zero.
    """
    paths = branches and _paths(branches, weights.convolution.shape[1])
    spans = spans._replace(ends=spans.starts + 1) if paths else spans
    if not (uses_triton(kernels) and gpu.fits(weights.rule, paths)):
        return reference.run(qkvz, ba, weights, cache, spans, paths, dtype=dtype)
    (rows, width), (heads, key_dim, value_dim) = qkvz.shape[:2], cache.state.shape[1:]
    sizes = cache.recent.shape[2], heads, key_dim, value_dim
    batch = size_class(rows, most=16), size_class(weights.rewind(cache) + width, 16, 64)
    problem = PROBLEMS[type(weights.rule)](kernels, np.dtype(dtype).name, *sizes, *batch)
    return problem.run(problem.choose(), qkvz, ba, weights, cache, spans, paths)


def keep_path(
    cache: Recurrence,
    slots: Int[Array, " rows"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    path: Int[Array, "rows steps"],
) -> Recurrence:
    """The first `counts` columns of `path` become the tokens that the next block replays."""
    assert cache.pending is not None
    ring, steps = cache.recent.shape[1], jnp.arange(1, path.shape[1])[None]
    places = jnp.where(steps < counts[:, None], (starts[:, None] + steps) % ring, ring)
    inputs = cache.pending[jnp.arange(len(path))[:, None], ring + path[:, 1:]]
    recent = cache.recent.at[slots[:, None], places].set(inputs, mode="drop")
    return Recurrence(cache.state, cache.settled, recent)


def _paths(branches: Branches, taps: int) -> Paths:
    convolved = branches.positions[..., None] + jnp.arange(1 - taps, 1)[None, None]
    columns = branches.places(convolved) - branches.shared[:, None, None] + 1
    return Paths(branches.ancestors[:, 1:], columns[:, 1:])
