"""Which drafted tokens stay, and which token follows them.

The target's position `j` is its prediction for the slot of draft `j`; the last position follows
the last draft. Only the first `lengths` drafts of a row count. The rules here see a few numbers
per position, and leave the vocabulary to `distribution`.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.acceptance.distribution import (
    Distribution,
    Peaks,
    find_peaks,
    gather_logits,
)
from jspec.pallas_kernels.acceptance.noise import Keys
from jspec.pallas_kernels.acceptance.scores import Residual, Shaping
from jspec.pallas_kernels.backend import Kernels

__all__ = [
    "Distribution",
    "Keys",
    "Peaks",
    "Rule",
    "Shaping",
    "Verdict",
    "accept_matching",
    "accept_sampled",
    "find_peaks",
    "gather_logits",
]

Rule = Literal["block", "standard"]


class Verdict(NamedTuple):
    accepted: Int[Array, " rows"]
    """How many drafts stay."""
    token: Int[Array, " rows"]
    """The target's own token after them."""


def accept_matching(
    choices: Int[Array, "rows drafts+1"],
    drafts: Int[Array, "rows drafts"],
    lengths: Int[Array, " rows"],
) -> Verdict:
    """Keep drafts while they equal the target's choices, which may be samples."""
    return _verdict(_leading(choices[:, :-1] == drafts, lengths), choices)


def accept_sampled(
    target: Distribution,
    drafts: Int[Array, "rows drafts"],
    lengths: Int[Array, " rows"],
    keys: Keys,
    *,
    draft_probs: Float[Array, "rows drafts vocab"],
    uniforms: Float[Array, "rows drafts"],
    coupled: Bool[Array, " rows"],
    rule: Rule,
    kernels: Kernels,
) -> Verdict:
    """Keep drafts sampled from `draft_probs` so that the output follows `target`.

    "standard" is token-wise rejection sampling (arXiv 2211.17192). "block" judges each prefix as
    a whole and keeps the longest that passes (arXiv 2403.10444, algorithm 2). Both need `keys`
    and `uniforms` that the drafter has not seen. Rows marked `coupled` share their keys with the
    drafter instead, and keep the drafts that equal the target's own samples.
    """
    drafts_left = jnp.where(coupled, 0, lengths)[:, None] - jnp.arange(drafts.shape[1] + 1)[None]
    real, lse = drafts_left[:, :-1] > 0, jnp.log(target.total(~coupled[:, None]))
    drafted = gather_logits(target.logits, jnp.pad(drafts, ((0, 0), (0, 1)))[..., None])
    target_prob = jnp.exp(target.log_weights(drafted)[..., 0] - lse)[:, :-1]
    draft_prob = _at(draft_probs, drafts)
    ratios = jnp.where(real & (draft_prob > 0), target_prob / draft_prob, 0)

    weights = _prefix_weights(ratios) if rule == "block" else jnp.ones_like(lse)
    residual = Residual(lse, weights, drafts_left)
    choices, mass = target.sample(keys, residual, draft_probs, kernels=kernels)

    if rule == "block":
        # Prefix i passes with probability mass / (mass + 1 - weight). Past the last draft the
        # mass is the weight itself. Where the two models agree, that is 0 / 0, and a pass.
        weights, mass = weights[:, 1:], jnp.where(drafts_left > 0, mass, weights)[:, 1:]
        passes = real & ((uniforms * (mass + (1 - weights)) < mass) | (weights == 1))
        accepted = jnp.max(passes * jnp.arange(1, drafts.shape[1] + 1)[None], axis=1)
    else:
        accepted = _leading(uniforms < ratios, lengths)
    matched = _leading(choices[:, :-1] == drafts, lengths)
    return _verdict(jnp.where(coupled, matched, accepted), choices)


def _prefix_weights(ratios: Float[Array, "rows drafts"]) -> Float[Array, "rows drafts+1"]:
    """The chance that each prefix survives: w[0] = 1, w[i + 1] = min(1, w[i] * ratio[i])."""
    weights = [jnp.ones(len(ratios))]
    for ratio in ratios.T:
        weights.append(jnp.minimum(1, weights[-1] * ratio))
    return jnp.stack(weights, axis=1)


def _leading(keep: Bool[Array, "rows drafts"], lengths: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """How many of each row's first `lengths` entries are true before one is false."""
    steps = jnp.arange(keep.shape[1])[None]
    return jnp.minimum(jnp.min(steps, axis=1, where=~keep, initial=keep.shape[1]), lengths)


def _at(values: Array, indices: Array) -> Array:
    return jnp.take_along_axis(values, indices[..., None], axis=-1, mode="clip")[..., 0]


def _verdict(accepted: Int[Array, " rows"], choices: Int[Array, "rows drafts+1"]) -> Verdict:
    return Verdict(accepted, _at(choices, accepted))
