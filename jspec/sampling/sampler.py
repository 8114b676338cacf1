"""One round's choices: the drafter's samples and the target's verdict, under each row's options.

Noise decides what is exact. A seeded row has one Gumbel draw per position and token, shared by
drafter and target. Its text is then the target's noisy argmax, whatever was drafted. An unseeded
row is verified by probabilities instead, which needs noise that nobody has used before. Its keys
therefore include the round, identified by the row's length when the round began.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from jspec.models import Model
from jspec.pallas_kernels import Kernels, Verdict, accept_greedy, accept_matching, accept_sampled
from jspec.sampling.logprobs import Logprobs, logprobs_of
from jspec.sampling.penalties import TokenCounts, adjust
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
    """The positions whose logits are not finite."""
    logits: Float[Array, "rows width vocab"] | None


def init_state(
    inputs: SamplingInputs,
    history: Int[Array, "slots max_len"],
    slots: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
    vocab: int,
) -> PyTree:
    """What the sampler carries from round to round, within one burst."""
    return inputs.penalties and TokenCounts.of(history[slots], lengths, inputs.penalties, vocab)


@dataclass(frozen=True)
class Sampler:
    inputs: SamplingInputs
    state: PyTree
    """From `init_state`, or the last round's `commit`."""
    lengths: Int[Array, " rows"]
    flags: SamplingFlags
    kernels: Kernels

    def draft(
        self,
        logits: Float[Array, "rows vocab"],
        drafts: Int[Array, "rows drafts"],
        step: Int[Array, ""] | int,
    ) -> tuple[Int[Array, " rows"], Float[Array, "rows vocab"] | None]:
        """Choose draft number `step`, and give its probabilities if it was sampled."""
        steps = jnp.asarray(step)[None]
        shaped = self._shape(logits[:, None], drafts, steps)
        if not self.flags.sampled or self.flags.greedy_drafts:
            return jnp.argmax(shaped[:, 0], axis=-1), None
        noisy = shaped + self._noise(_Use.DRAFT, steps, logits.shape[-1])
        return jnp.argmax(noisy[:, 0], axis=-1), jax.nn.softmax(shaped[:, 0])

    def judge(
        self,
        target: Model,
        hidden: Float[Array, "rows drafts+1 embed"],
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
    ) -> Judgement:
        flags = self.flags
        shaped = flags.sampled or flags.adjusted or flags.mask_words
        if target.split.tensor and not (shaped or flags.logprobs):
            choices, finite = target.best_tokens(hidden)
            return Judgement(*accept_matching(choices, drafts, lengths), ~finite, None)
        logits = target.logits(hidden)
        # A position that overflowed matters only if it is reached, so acceptance must get past it.
        broken = ~jnp.isfinite(logits).all(-1)
        logits = jnp.where(broken[..., None], 0, logits)
        return Judgement(*self._verify(logits, drafts, lengths, draft_probs), broken, logits)

    def commit(
        self,
        judgement: Judgement,
        tokens: Int[Array, "rows width"],
        kept: Bool[Array, "rows width"],
    ) -> tuple[PyTree, Logprobs | None]:
        """The state for the next round, and the log-probabilities of `tokens`, if wanted."""
        state, logits = self.state and self.state.add(tokens, kept), judgement.logits
        wanted = self.flags.logprobs and logits is not None
        return state, logprobs_of(tokens, logits) if wanted and logits is not None else None

    def _verify(
        self,
        logits: Float[Array, "rows drafts+1 vocab"],
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
    ) -> Verdict:
        steps, kernels = jnp.arange(logits.shape[1]), self.kernels
        logits = self._shape(logits, drafts, steps)
        options = self.inputs.randomness
        noise = None if options is None else self._noise(_Use.TARGET, steps, logits.shape[-1])
        if options is None or noise is None or draft_probs is None:
            # For drafts that were not sampled, matching the target's sample is the best rule.
            return accept_greedy(logits, drafts, lengths, noise, kernels=kernels)
        return accept_sampled(
            logits,
            drafts,
            lengths,
            noise,
            draft_probs=draft_probs,
            uniforms=jax.vmap(jax.vmap(jax.random.uniform))(self._keys(_Use.ACCEPT, steps[:-1])),
            coupled=options.seeded | (options.temperature == 0),
            rule=self.flags.rule,
            kernels=kernels,
        )

    def _shape(
        self,
        logits: Float[Array, "rows width vocab"],
        drafts: Int[Array, "rows drafts"],
        steps: Int[Array, " width"],
    ) -> Float[Array, "rows width vocab"]:
        if self.inputs.allowed is not None:
            words = self.inputs.allowed.at[:, steps].get(mode="fill", fill_value=2**32 - 1)
            bits = words[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, None] & 1
            allowed = bits.reshape(*words.shape[:2], -1)[..., : logits.shape[-1]]
            logits = jnp.where(allowed, logits, -jnp.inf)
        if self.state is not None:
            logits = adjust(logits, self.inputs, self.lengths, self.state, drafts, steps)
        if self.inputs.randomness is not None:
            logits = truncate(logits, self.inputs.randomness)
        return logits

    def _noise(
        self, use: _Use, steps: Int[Array, " width"], vocab: int
    ) -> Float[Array, "rows width vocab"]:
        assert self.inputs.randomness is not None
        gumbel = jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (vocab,), jnp.float32)))
        sampling = self.inputs.randomness.temperature[:, None, None] > 0
        return jnp.where(sampling, gumbel(self._keys(use, steps)), 0)

    def _keys(self, use: _Use, steps: Int[Array, " width"]) -> Key[Array, "rows width"]:
        """Threefry gives unrelated streams for keys that differ at all, so none is hashed here."""
        options, lengths = self.inputs.randomness, self.lengths
        assert options is not None
        occasion = jnp.where(options.seeded, 0, lengths * len(_Use) + use)
        words = jnp.broadcast_arrays(occasion[:, None], lengths[:, None] + steps[None])
        data = options.keys[:, None] + jnp.stack(words, axis=-1).astype(jnp.uint32)
        return jax.random.wrap_key_data(data, impl="threefry2x32")
