"""One round's choices: the drafter's samples and the target's verdict, under each row's options.

A greedy batch reads its logits once, to find their peaks. Every option adds a branch after that,
or a processor before it, which is taken only if some row needs it.

Noise decides what is exact. A coupled row has one Gumbel draw per position and token, shared by
drafter and target. Its text is then the target's noisy argmax, whatever was drafted. An uncoupled
row is verified by probabilities instead, which needs noise that nobody has used before. Its keys
therefore include the round, identified by the row's length when the round began.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.models import Model
from jspec.pallas_kernels import Kernels
from jspec.pallas_kernels.acceptance import (
    Keys,
    Peaks,
    Shaping,
    Verdict,
    accept_matching,
    accept_sampled,
    find_peaks,
)
from jspec.sampling.logprobs import Logprobs, as_sampled, logprobs_of, no_logprobs
from jspec.sampling.processors import Positions, Text, any_active, process
from jspec.sampling.state import SamplingFlags, SamplingInputs
from jspec.sampling.truncation import truncate


class _Use(enum.IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


class Judgement(NamedTuple):
    accepted: Int[Array, " rows"]
    """How many drafts stay."""
    token: Int[Array, " rows"]
    """The target's own, which follows them."""
    broken: Bool[Array, "rows width"]
    """The positions whose logits are not finite, or where no token is left."""
    logprobs: Logprobs | None
    """Of those tokens. They are zeros if no row asked for them."""


def init_state(
    inputs: SamplingInputs,
    history: Int[Array, "slots max_len"],
    slots: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
    vocab: int,
) -> PyTree:
    """What the sampler carries from round to round, within one burst."""
    text = Text(history, slots, lengths)
    return tuple(processor.init_state(text, vocab) for processor in inputs.processors)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    inputs: SamplingInputs
    state: PyTree
    """From `init_state`, or the last round's `commit`."""
    lengths: Int[Array, " rows"]
    flags: SamplingFlags = field(metadata={"static": True})
    kernels: Kernels = field(metadata={"static": True})
    active: Bool[Array, " rows"]
    """The logits of other rows mean nothing, and must not send the batch down a slow branch."""

    @jax.jit
    def draft(
        self,
        logits: Float[Array, "rows vocab"],
        drafts: Int[Array, "rows drafts"],
        step: Int[Array, ""] | int,
        wanted: Bool[Array, " rows"] | bool = True,
    ) -> tuple[Int[Array, " rows"], Float[Array, "rows vocab"] | None]:
        """Choose draft number `step`. Rows for which it is not `wanted` take their argmax.

        Also gives its probabilities, which the compiler drops where nothing reads them.
        """
        steps, options = jnp.asarray(step)[None], self.inputs.randomness
        logits, peaks = self._read(logits[:, None], drafts, steps)
        if options is None or self.flags.greedy_drafts:
            return peaks.token[:, 0], None
        sampled = (self._samples & wanted)[:, None] & jnp.isfinite(peaks.logit)

        def sample() -> tuple[Array, Shaping, Array]:
            kept = truncate(logits, peaks, options, sampled)
            token, _ = kept.sample(self._keys(_Use.DRAFT, steps), kernels=self.kernels)
            return token, kept.shaping, kept.total()

        unused = peaks.logit
        token, shaping, total = lax.cond(
            sampled.any(), sample, lambda: (peaks.token, Shaping(unused, unused, unused), unused)
        )
        probs = jnp.exp(shaping.log_weights(logits[:, 0])) / total
        return token[:, 0], jnp.where(sampled, probs, jnp.arange(probs.shape[1])[None] == token)

    def judge(
        self,
        target: Model,
        hidden: Float[Array, "rows drafts+1 embed"],
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
    ) -> Judgement:
        wants_logprobs, steps = self.inputs.logprobs, jnp.arange(hidden.shape[1])
        top = self.flags.max_logprobs
        blank = no_logprobs(*hidden.shape[:2], vocab=target.vocab_size, count=top)

        def by_best_tokens() -> Judgement:
            choices, finite = target.best_tokens(hidden)
            logprobs = None if wants_logprobs is None else blank
            return Judgement(*accept_matching(choices, drafts, lengths), ~finite, logprobs)

        def by_logits() -> Judgement:
            logits, peaks = self._read(target.logits(hidden), drafts, steps)
            accepted, token = self._verify(logits, peaks, drafts, lengths, draft_probs)
            if wants_logprobs is None:
                return Judgement(accepted, token, ~peaks.finite, None)

            def report() -> Logprobs:
                shown, padded = logits, jnp.pad(drafts, ((0, 0), (0, 1)))
                if self.flags.processed_logprobs:
                    shown = as_sampled(logits, peaks, self.inputs.randomness, self._samples)
                elif self.inputs.processors:  # They wrote over the logits, to save a copy.
                    shown = lax.cond(self._processes, lambda: target.logits(hidden), lambda: logits)
                tokens = jnp.where(steps[None] < accepted[:, None], padded, token[:, None])
                return logprobs_of(tokens, shown, top)

            logprobs = lax.cond(wants_logprobs, report, lambda: blank)
            return Judgement(accepted, token, ~peaks.finite, logprobs)

        if not target.split.tensor:
            return by_logits()
        if self.inputs.randomness is None and not self.inputs.processors and wants_logprobs is None:
            return by_best_tokens()
        needs_logits = self._samples.any() | self._processes
        needs_logits |= False if wants_logprobs is None else wants_logprobs
        return lax.cond(needs_logits, by_logits, by_best_tokens)

    def commit(
        self,
        judgement: Judgement,
        tokens: Int[Array, "rows width"],
        kept: Bool[Array, "rows width"],
    ) -> tuple[PyTree, Logprobs | None]:
        """The state for the next round, and the log-probabilities of the judgement's tokens."""
        pairs = zip(self.inputs.processors, self.state, strict=True)
        return tuple(each.commit(state, tokens, kept) for each, state in pairs), judgement.logprobs

    @property
    def _samples(self) -> Bool[Array, " rows"]:
        options = self.inputs.randomness
        return self.active & (options is not None and options.temperature > 0)

    @property
    def _processes(self) -> Bool[Array, ""]:
        return any_active(self.inputs.processors, self.state)

    def _read(
        self,
        logits: Float[Array, "rows width vocab"],
        drafts: Int[Array, "rows drafts"],
        steps: Int[Array, " width"],
    ) -> tuple[Float[Array, "rows width vocab"], Peaks]:
        """The logits as the processors leave them, and their peaks."""
        earlier = jnp.arange(drafts.shape[1])[None, None] < steps[None, :, None]
        paths = jnp.where(earlier, drafts[:, None], -1)
        positions = Positions(self.lengths, paths, self.inputs.stop_tokens, steps[None])
        logits, were_finite = process(self.inputs.processors, self.state, logits, positions)
        peaks = find_peaks(logits, kernels=self.kernels)
        usable = were_finite & jnp.isfinite(peaks.logit)  # They may have ruled out every token.
        return logits, peaks._replace(finite=jnp.where(self._processes, usable, peaks.finite))

    def _verify(
        self,
        logits: Float[Array, "rows drafts+1 vocab"],
        peaks: Peaks,
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
    ) -> Verdict:
        steps, options = jnp.arange(logits.shape[1]), self.inputs.randomness
        if options is None:
            return accept_matching(peaks.token, drafts, lengths)

        def sample() -> Verdict:
            # A position that overflowed matters only if it is reached, so the drafts end there.
            usable = jnp.where(peaks.finite, lengths[:, None], steps[None]).min(1)
            usable = jnp.minimum(usable, lengths)
            sampled = self._samples[:, None] & (steps[None] <= usable[:, None]) & peaks.finite
            target = truncate(logits, peaks, options, sampled & jnp.isfinite(peaks.logit))
            keys = self._keys(_Use.TARGET, steps)
            if draft_probs is None or not self.flags.uncoupled:
                # For drafts that were not sampled, too, matching a sample is the best rule.
                return accept_matching(target.sample(keys, kernels=self.kernels)[0], drafts, usable)
            return accept_sampled(
                target,
                drafts,
                usable,
                keys,
                draft_probs=draft_probs,
                uniforms=self._keys(_Use.ACCEPT, steps[:-1]).uniform(jnp.zeros_like(drafts)),
                coupled=options.coupled | ~self._samples,
                rule=self.flags.rule,
                kernels=self.kernels,
            )

        return lax.cond(
            self._samples.any(), sample, lambda: accept_matching(peaks.token, drafts, lengths)
        )

    def _keys(self, use: _Use, steps: Int[Array, " width"]) -> Keys:
        options, lengths = self.inputs.randomness, self.lengths
        assert options is not None
        occasion = jnp.where(options.coupled, 0, lengths * len(_Use) + use)
        words = jnp.broadcast_arrays(occasion[:, None], lengths[:, None] + steps[None])
        return Keys(*(options.keys[:, i, None] + w.astype(jnp.uint32) for i, w in enumerate(words)))
