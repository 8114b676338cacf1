"""What the layers share that have a recurrence in place of attention."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.layers.block import Block, CacheLayout
from jspec.layers.mlp import Activation
from jspec.layers.weight import Placement
from jspec.pallas_kernels import DeltaWeights, Recurrence, Rule, Spans, gated_delta_rule, keep_path
from jspec.utils.errors import SetupError


class Recurrent(nnx.Module):
    """It keeps one state for each sequence, and can go back over rejected drafts.

    Its `channels` go key head by key head: its query, its key, then its heads' values.
    """

    def __init__(
        self,
        place: Placement,
        rule: Rule,
        *,
        key_heads: int,
        heads: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        activation: str,
        eps: float,
    ) -> None:
        if heads % key_heads:
            raise SetupError(
                f"{heads} value heads cannot share {key_heads} key heads. Correct config.json."
            )
        place.share(key_heads, "heads", "recurrent key heads")
        b_size, a_size = rule.gate_sizes(heads, key_dim)
        self.A_log = place.exact.weight((heads,), ("heads",))
        self.dt_bias = place.exact.weight((a_size,), ("heads",))
        self.key_heads, self.heads = key_heads, heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.channels, self.gates = 2 * key_heads * key_dim + heads * value_dim, b_size + a_size
        self.rule, self.taps, self.activation, self.eps = rule, taps, Activation(activation), eps
        self.place, self.widest = place, 2 * self.channels // place.split.ways()

    def init_cache(self, layout: CacheLayout) -> Recurrence:
        slots, ring = layout.num_slots, layout.rewind + self.taps - 1
        state = slots, self.heads, self.key_dim, self.value_dim
        recent = slots, ring, self.key_heads, (self.channels + self.gates) // self.key_heads
        return Recurrence(
            self.place.exact.zeros(state, ("slots", "heads", None, None)),
            jnp.zeros(slots, jnp.int32),
            self.place.zeros(recent, ("slots", None, "heads", None)),
        )

    def keep_path(
        self, block: Block, cache: Recurrence, path: Int[Array, "rows steps"]
    ) -> Recurrence:
        assert block.slots is not None
        return keep_path(cache, block.slots, block.starts, block.counts, path)

    def _own_weights(self) -> dict[str, Array]:
        """The `DeltaWeights` that each kind holds in its own way."""
        raise NotImplementedError

    def _mix(
        self,
        block: Block,
        cache: Recurrence,
        qkvz: Float[Array, "rows width channels+heads*value_dim"],
        ba: Float[Array, "rows width gates"],
    ) -> tuple[Float[Array, "rows width heads*value_dim"], Recurrence]:
        assert block.slots is not None
        weights = DeltaWeights(
            **self._own_weights(),
            log_rates=self.A_log.get_value(),
            rate_biases=self.dt_bias.get_value(),
            rule=self.rule,
            eps=self.eps,
            activation=self.activation,
        )
        spans = Spans(block.slots, block.starts, block.counts, *block.extent)
        # The exact GELU needs `erf`, which Pallas cannot lower to Triton.
        exact = Activation("gelu") in (self.activation, self.rule.gate)
        kernels = "reference" if exact else block.kernels
        return gated_delta_rule(
            qkvz, ba, weights, cache, spans, self.place.dtype, kernels, block.branches
        )
