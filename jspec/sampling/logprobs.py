"""The log-probabilities that are reported: of a chosen token, and of the most likely ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.acceptance import Peaks
from jspec.sampling.candidates import best_of
from jspec.sampling.state import MAX_LOGPROBS, SamplingTensors
from jspec.sampling.truncation import truncate


class Logprobs(NamedTuple):
    chosen: Float[Array, "*batch"]
    rank: Int[Array, "*batch"]
    """Of the chosen token; the most likely has rank 1."""
    lse: Float[Array, "*batch"]
    """Added to a log-probability, it gives the logit."""
    top: Float[Array, "*batch top"]
    top_tokens: Int[Array, "*batch top"]


def logprobs_of(
    tokens: Int[Array, "*batch"], logits: Float[Array, "*batch vocab"], count: int = MAX_LOGPROBS
) -> Logprobs:
    top, top_tokens = best_of(logits, _width(count, logits.shape[-1]))
    chosen, peak = jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip"), top[..., :1]
    excess = jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    return Logprobs(
        chosen=(chosen - peak - excess)[..., 0],
        rank=1 + (logits > chosen).sum(-1),
        lse=(peak + excess)[..., 0],
        top=top - peak - excess,
        top_tokens=top_tokens,
    )


def no_logprobs(*batch: int, vocab: int, count: int = MAX_LOGPROBS) -> Logprobs:
    """Zeros, in the shapes that `logprobs_of` gives."""
    one, top = jnp.zeros(batch), jnp.zeros((*batch, _width(count, vocab)))
    return Logprobs(one, one.astype(jnp.int32), one, top, top.astype(jnp.int32))


def as_sampled(
    logits: Float[Array, "rows width vocab"],
    peaks: Peaks,
    options: SamplingTensors | None,
    samples: Bool[Array, " rows"],
) -> Float[Array, "rows width vocab"]:
    """After temperature and truncation. A greedy row has neither, as in vLLM."""
    if options is None:
        return logits
    sampled = samples[:, None] & peaks.finite
    _, temperature, floor = truncate(logits, peaks, options, sampled).shaping
    return jnp.where(logits >= floor[..., None], logits / temperature[..., None], -jnp.inf)


def _width(count: int, vocab: int) -> int:
    """The best token is needed in any case."""
    return max(min(count, vocab), 1)
