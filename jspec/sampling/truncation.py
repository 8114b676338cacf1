"""Temperature, then min-p, top-k and top-p, which come to one number: the least logit kept.

Tokens that tie with the last one kept are kept too. That floor is looked for among a few
candidates. Only a position whose floor lies below them all has the whole vocabulary searched.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jspec.pallas_kernels.acceptance import Distribution, Peaks, Shaping
from jspec.sampling.candidates import best_of
from jspec.sampling.state import SamplingTensors

CANDIDATES = 128
_SIGN = 2**31


class _Cut(NamedTuple):
    """Top-k keeps a number of tokens, and top-p a share of the weight."""

    by_weight: Bool[Array, ""]
    amount: Float[Array, "rows 1"]
    wanted: Bool[Array, "rows width"]


def truncate(
    logits: Float[Array, "rows width vocab"],
    peaks: Peaks,
    options: SamplingTensors,
    sampled: Bool[Array, "rows width"],
) -> Distribution:
    """What to sample from. A position that is not `sampled` is left with its best token alone."""
    vocab, count = logits.shape[-1], min(CANDIDATES, logits.shape[-1])
    temperature = jnp.where(sampled, options.temperature[:, None], 1)
    min_p = jnp.where(sampled, options.min_p[:, None], 0)
    least = peaks.logit + temperature * jnp.log(min_p)
    shaping = Shaping(peaks.logit, temperature, least)
    best_alone = jnp.full((*sampled.shape, count), vocab).at[..., 0].set(peaks.token)

    top_k, top_p = options.top_k[:, None], options.top_p[:, None]
    wanted = jnp.stack([sampled & (top_k > 0) & (top_k < vocab), sampled & (top_p < 1)])
    cuts = _Cut(jnp.array([False, True]), jnp.stack([top_k.astype(top_p.dtype), top_p]), wanted)

    def narrow() -> tuple[Array, Array, Array]:
        best, tokens = best_of(logits, count)
        candidates = jnp.where(sampled[..., None], tokens, best_alone)
        # No token but the candidates has a logit above this.
        rest = best[..., -1] if count < vocab else jnp.full(sampled.shape, -jnp.inf)

        def above(floor: Array) -> Distribution:
            wide = sampled & (rest >= floor) & (rest > -jnp.inf)
            return Distribution(logits, shaping._replace(floor=floor), candidates, wide)

        # A scan, so that both cuts are compiled as one.
        floor, _ = lax.scan(lambda floor, cut: (_floor(above(floor), best, cut), None), least, cuts)
        return floor, candidates, above(floor).wide

    truncated = (wanted.any(0) | (min_p > 0)).any()
    floor, candidates, wide = lax.cond(truncated, narrow, lambda: (least, best_alone, sampled))
    return Distribution(logits, shaping._replace(floor=floor), candidates, wide)


def _floor(
    kept: Distribution, best: Float[Array, "rows width count"], cut: _Cut
) -> Float[Array, "rows width"]:
    """That of the fewest best tokens that reach the cut. `best` are the candidates' logits."""

    def weigh(logits: Array) -> Array:
        return jnp.where(cut.by_weight, jnp.exp(kept.log_weights(logits)), 1)

    goal = cut.amount * jnp.where(cut.by_weight, kept.total(cut.wanted & cut.by_weight), 1)
    reached = jnp.cumsum(weigh(best), -1) >= goal[..., None]
    found = jnp.max(best, -1, where=reached, initial=-jnp.inf)
    lost = cut.wanted & kept.wide & (found == -jnp.inf)
    found = lax.cond(
        lost.any(), lambda: jnp.where(lost, _search(kept.logits, weigh, goal), found), lambda: found
    )
    return jnp.where(cut.wanted, jnp.fmax(kept.shaping.floor, found), kept.shaping.floor)


@jax.named_scope("slow_truncation")
def _search(
    logits: Float[Array, "rows width vocab"],
    weigh: Callable[[Array], Array],
    goal: Float[Array, "rows width"],
) -> Float[Array, "rows width"]:
    """The greatest floor that keeps `goal`, or NaN. Each of its bits takes a pass."""

    def try_bit(index: Array, rank: Array) -> Array:
        higher = rank | jnp.uint32(_SIGN) >> index.astype(jnp.uint32)
        above = jnp.where(logits >= _float_of(higher)[..., None], weigh(logits), 0).sum(-1)
        return jnp.where(above >= goal, higher, rank)

    return _float_of(lax.fori_loop(0, 32, try_bit, jnp.zeros(logits.shape[:2], jnp.uint32)))


def _float_of(rank: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The float at that place in the order of all floats, which begins and ends with NaNs."""
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
