"""One round's choices: the drafter's samples and the target's verdict, under each row's options.

Noise decides what is exact. A seeded row has one Gumbel draw per position and token, shared by
drafter and target. Its text is then the target's noisy argmax, whatever was drafted. An unseeded
row is verified by probabilities instead, which needs noise that nobody has used before. Its keys
therefore include the round, identified by the row's length when the round began.
"""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from jspec.decode.penalties import Tally, adjust
from jspec.decode.state import Rows, Settings
from jspec.decode.truncation import truncate
from pallas_kernels import Verdict, accept_greedy, accept_sampled


class _Use(enum.IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


@dataclass(frozen=True)
class Sampler:
    rows: Rows
    tally: Tally | None
    settings: Settings

    def draft(
        self,
        logits: Float[Array, "rows vocab"],
        drafts: Int[Array, "rows drafts"],
        step: Int[Array, ""] | int,
    ) -> tuple[Int[Array, " rows"], Float[Array, "rows vocab"] | None]:
        """Choose draft number `step`, and give its probabilities if it was sampled."""
        steps = jnp.asarray(step)[None]
        shaped = self._shape(logits[:, None], drafts, steps)
        if not self.settings.sampled or self.settings.greedy_drafts:
            return jnp.argmax(shaped[:, 0], axis=-1), None
        noisy = shaped + self._noise(_Use.DRAFT, steps, logits.shape[-1])
        return jnp.argmax(noisy[:, 0], axis=-1), jax.nn.softmax(shaped[:, 0])

    def verify(
        self,
        logits: Float[Array, "rows drafts+1 vocab"],
        drafts: Int[Array, "rows drafts"],
        lengths: Int[Array, " rows"],
        draft_probs: Float[Array, "rows drafts vocab"] | None,
    ) -> Verdict:
        steps, kernels = jnp.arange(logits.shape[1]), self.settings.kernels
        logits = self._shape(logits, drafts, steps)
        options = self.rows.randomness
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
            rule=self.settings.rule,
            kernels=kernels,
        )

    def _shape(
        self,
        logits: Float[Array, "rows width vocab"],
        drafts: Int[Array, "rows drafts"],
        steps: Int[Array, " width"],
    ) -> Float[Array, "rows width vocab"]:
        if guidance := self.rows.guidance:
            words = guidance.allowed.at[:, steps].get(mode="fill", fill_value=2**32 - 1)
            bits = words[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, None] & 1
            allowed = bits.reshape(*words.shape[:2], -1)[..., : logits.shape[-1]]
            logits = jnp.where(allowed, logits, -jnp.inf)
        if self.tally is not None:
            logits = adjust(logits, self.rows, self.tally, drafts, steps)
        if self.rows.randomness is not None:
            logits = truncate(logits, self.rows.randomness)
        return logits

    def _noise(
        self, use: _Use, steps: Int[Array, " width"], vocab: int
    ) -> Float[Array, "rows width vocab"]:
        assert self.rows.randomness is not None
        gumbel = jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (vocab,), jnp.float32)))
        sampling = self.rows.randomness.temperature[:, None, None] > 0
        return jnp.where(sampling, gumbel(self._keys(use, steps)), 0)

    def _keys(self, use: _Use, steps: Int[Array, " width"]) -> Key[Array, "rows width"]:
        """Threefry gives unrelated streams for keys that differ at all, so none is hashed here."""
        options, lengths = self.rows.randomness, self.rows.lengths
        assert options is not None
        occasion = jnp.where(options.seeded, 0, lengths * len(_Use) + use)
        words = jnp.broadcast_arrays(occasion[:, None], lengths[:, None] + steps[None])
        data = options.keys[:, None] + jnp.stack(words, axis=-1).astype(jnp.uint32)
        return jax.random.wrap_key_data(data, impl="threefry2x32")
