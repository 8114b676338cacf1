"""One round's choices: the drafter's samples and the target's verdict, under each row's options.

A greedy batch reads its logits once, to find their peaks. Every option adds a branch after that,
or a processor before it, which is taken only if some row needs it.

Noise decides what is exact. A coupled row has one Gumbel draw per position and token, shared by
drafter and target. Its text is then the target's noisy argmax, whatever was drafted. An uncoupled
row is verified by probabilities instead, which needs noise that nobody has used before. Its keys
therefore include the round, identified by the row's length when the round began.

A tree is verified by matching alone, so its rows are all coupled. A level shares its noise.
"""

import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.layers.skipping import only_if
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
from jspec.sampling.candidates import best_of
from jspec.sampling.logprobs import Logprobs, as_sampled, logprobs_of, no_logprobs
from jspec.sampling.processors import Positions, Text, any_active, process
from jspec.sampling.state import SamplingFlags, SamplingInputs
from jspec.sampling.tree import Tree, pick
from jspec.sampling.truncation import truncate

# The drafter's scores are only a guess at the target's, so luck decides less than they suggest.
# This weight gave the most tokens per round, over drafters from poor to nearly exact.
_NOISE_WEIGHT = 0.85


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
    path: Int[Array, "rows width"] | None = None
    """In a tree: the block's columns that those positions are in."""

    def tokens(self, drafts: Int[Array, "rows drafts"]) -> Int[Array, "rows width"]:
        """The drafts that stay, and then the target's token to the end of the row."""
        drafts = drafts if self.path is None else pick(drafts, self.path[:, 1:] - 1)
        stays = jnp.arange(drafts.shape[1] + 1)[None] < self.accepted[:, None]
        return jnp.where(stays, jnp.pad(drafts, ((0, 0), (0, 1))), self.token[:, None])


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
        steps, options = jnp.asarray(step)[None, None], self.inputs.randomness
        logits, peaks = self._read(logits[:, None], _beginnings(drafts, steps), steps)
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

    @functools.partial(jax.jit, static_argnames="count")
    def candidates(
        self,
        logits: Float[Array, "rows beam vocab"],
        paths: Int[Array, "rows beam depth"],
        step: Int[Array, ""] | int,
        count: int,
    ) -> tuple[Float[Array, "rows beam count"], Int[Array, "rows beam count"]]:
        """The tokens that the target is likeliest to choose after each path of `step` drafts, and
        the logarithms of their chances.

        The noise that the target will sample with is known already, so it is part of the guess.
        """
        steps, options = jnp.asarray(step)[None, None], self.inputs.randomness
        columns = jnp.broadcast_to(jnp.where(steps > 0, -1, 0), logits.shape[:2])
        scores, peaks = self._read(logits, paths, columns)
        if options is not None and not self.flags.greedy_drafts:
            sampled = self._samples[:, None] & jnp.isfinite(peaks.logit)

            def add_noise(logits: Array) -> Array:
                kept = truncate(logits, peaks, options, sampled).shaping
                _, temperature, floor = map(jnp.atleast_3d, kept)
                keys = Keys(*map(jnp.atleast_3d, self._keys(_Use.TARGET, steps)))
                noise = keys.gumbel(jnp.arange(logits.shape[2])[None, None])
                noise *= _NOISE_WEIGHT * sampled[..., None]
                # The target may keep a token that the drafter cuts, but luck is then no reason.
                return logits / temperature + jnp.where(logits < floor, noise.clip(max=0), noise)

            scores = only_if(sampled.any(), add_noise, scores)
        best, tokens = best_of(scores, count)
        chances = best - jax.nn.logsumexp(scores, -1, keepdims=True)
        return jnp.where(jnp.isfinite(chances), chances.clip(max=0), -jnp.inf), tokens

    def judge(
        self,
        target: Model,
        hidden: Float[Array, "rows drafts+1 embed"],
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
        tree: Tree | None = None,
    ) -> Judgement:
        """With a `tree`, the drafts are its nodes."""
        wants_logprobs, columns = self.inputs.logprobs, jnp.arange(hidden.shape[1])[None]
        paths = _beginnings(drafts, columns)
        if tree:
            paths = jnp.pad(tree.paths, ((0, 0), (1, 0), (0, 0)), constant_values=-1)
        top = self.flags.max_logprobs
        blank = no_logprobs(len(paths), paths.shape[2] + 1, vocab=target.vocab_size, count=top)

        def by_best_tokens() -> Judgement:
            choices, finite = target.best_tokens(hidden)
            (accepted, token), path = _match(choices, drafts, lengths, tree)
            logprobs = None if wants_logprobs is None else blank
            return Judgement(accepted, token, pick(~finite, path), logprobs, path)

        def by_logits() -> Judgement:
            logits, peaks = self._read(target.logits(hidden), paths, columns)
            (accepted, token), path = self._verify(
                logits, peaks, drafts, lengths, draft_probs, tree
            )
            judgement = Judgement(accepted, token, pick(~peaks.finite, path), None, path)
            if wants_logprobs is None:
                return judgement

            def report() -> Logprobs:
                shown = pick(logits, path)
                if self.flags.processed_logprobs:
                    own = jax.tree.map(lambda array: pick(array, path), peaks)
                    shown = as_sampled(shown, own, self.inputs.randomness, self._samples)
                elif self.inputs.processors:  # They wrote over the logits, to save a copy.
                    shown = lax.cond(
                        self._processes, lambda: target.logits(pick(hidden, path)), lambda: shown
                    )
                return logprobs_of(judgement.tokens(drafts), shown, top)

            return judgement._replace(logprobs=lax.cond(wants_logprobs, report, lambda: blank))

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
        paths: Int[Array, "rows width depth"],
        columns: Int[Array, "#rows width"],
    ) -> tuple[Float[Array, "rows width vocab"], Peaks]:
        """The logits as the processors leave them, and their peaks."""
        positions = Positions(self.lengths, paths, self.inputs.stop_tokens, columns)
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
        tree: Tree | None,
    ) -> tuple[Verdict, Int[Array, "rows depth+1"] | None]:
        columns, options = jnp.arange(logits.shape[1])[None], self.inputs.randomness
        if options is None:
            return _match(peaks.token, drafts, lengths, tree)

        def sample() -> tuple[Verdict, Array | None]:
            steps, usable = columns, lengths
            if tree:
                steps = jnp.pad(tree.depths, ((0, 0), (1, 0)))
            else:  # A position that overflowed matters only if it is reached, so drafts end there.
                usable = jnp.where(peaks.finite, lengths[:, None], columns).min(1).clip(max=lengths)
            sampled = self._samples[:, None] & (columns <= usable[:, None]) & peaks.finite
            target = truncate(logits, peaks, options, sampled & jnp.isfinite(peaks.logit))
            keys = self._keys(_Use.TARGET, steps)
            if draft_probs is None or not self.flags.uncoupled:
                # For drafts that were not sampled, too, matching a sample is the best rule.
                return _match(target.sample(keys, kernels=self.kernels)[0], drafts, usable, tree)
            return accept_sampled(
                target,
                drafts,
                usable,
                keys,
                draft_probs=draft_probs,
                uniforms=self._keys(_Use.ACCEPT, steps[:, :-1]).uniform(jnp.zeros_like(drafts)),
                coupled=options.coupled | ~self._samples,
                rule=self.flags.rule,
                kernels=self.kernels,
            ), None

        return lax.cond(
            self._samples.any(), sample, lambda: _match(peaks.token, drafts, lengths, tree)
        )

    def _keys(self, use: _Use, steps: Int[Array, "#rows width"]) -> Keys:
        options, lengths = self.inputs.randomness, self.lengths
        assert options is not None
        occasion = jnp.where(options.coupled, 0, lengths * len(_Use) + use)
        words = jnp.broadcast_arrays(occasion[:, None], lengths[:, None] + steps)
        return Keys(*(options.keys[:, i, None] + w.astype(jnp.uint32) for i, w in enumerate(words)))


def _beginnings(
    drafts: Int[Array, "rows drafts"], steps: Int[Array, "1 width"]
) -> Int[Array, "rows width drafts"]:
    """A chain's paths: its first so many drafts."""
    return jnp.where(
        jnp.arange(drafts.shape[1])[None, None] < steps[..., None], drafts[:, None], -1
    )


def _match(
    choices: Int[Array, "rows drafts+1"],
    drafts: Int[Array, "rows drafts"],
    lengths: Int[Array, " rows"],
    tree: Tree | None,
) -> tuple[Verdict, Int[Array, "rows depth+1"] | None]:
    if tree is None:
        return accept_matching(choices, drafts, lengths), None
    path = tree.follow(choices)
    return Verdict((jnp.diff(path) > 0).sum(1), pick(choices, path)[:, -1]), path
