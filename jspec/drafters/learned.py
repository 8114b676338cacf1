"""What drafters that read the target's states have in common.

Their attributes carry the names that the `speculators` layout gives their tensors.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import Drafter, Observation
from jspec.layers import (
    Attention,
    Embedding,
    GatedMLP,
    Linear,
    Placement,
    RMSNorm,
    Rope,
)
from jspec.models import Model, StoredModule

# May be stored and not needed: maps for a whole vocabulary, and copies of the target's tables.
_SPARE = ("t2d", "d2t", "token_map", "embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """What every learned drafter is built from."""

    config: Any
    """A transformers config, for its layers."""
    place: Placement
    taps: tuple[int, ...]
    target_size: int
    """The width of the target's states."""
    draft_vocab_size: int
    max_length: int
    own_embedding: bool
    own_head: bool
    renamed: Mapping[str, str]

    def norm(self, size: int | None = None) -> RMSNorm:
        return RMSNorm(size or self.config.hidden_size, self.config.rms_norm_eps, self.place)

    def mlp(self) -> GatedMLP:
        config = self.config
        sizes, bias = (config.hidden_size, config.intermediate_size), getattr(config, "mlp_bias", 0)
        return GatedMLP(*sizes, config.hidden_act, self.place, bias=bool(bias))

    def slides(self, layer: int) -> bool:
        kinds = getattr(self.config, "layer_types", None) or []
        return kinds[layer : layer + 1] == ["sliding_attention"]

    def attention(
        self,
        layer: int,
        kind: Callable[..., Attention] = Attention,
        /,
        *,
        qk_norm: bool,
        qkv_bias: bool = False,
        **options: Any,
    ) -> Attention:
        config, rope = self.config, self.config.rope_parameters
        heads, bias = config.num_attention_heads, config.attention_bias
        head_dim = config.head_dim or config.hidden_size // heads
        return kind(
            self.place,
            embed=config.hidden_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            qkv_bias=bias or qkv_bias,
            output_bias=bias,
            rope=Rope.from_parameters(rope, int(head_dim * rope.get("partial_rotary_factor", 1))),
            qk_norm=self.norm if qk_norm else None,
            window=getattr(config, "sliding_window", None) if self.slides(layer) else None,
            **options,
        )

    def linear(self, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """A small matrix, which every device holds whole."""
        return Linear((outputs, inputs), (None, None), self.place, bias=bias, packable=False)


class LearnedDrafter(Drafter, StoredModule):
    """It borrows the target's embedding and head, unless its checkpoint has its own.

    Its head may cover fewer tokens than the target's. Output j is then the token `j + d2t[j]`.
    """

    checkpoint_prefix = ""
    most_drafts: int | None = None
    """How many drafts it can make in a round, if there is a limit."""

    def __init__(self, blueprint: Blueprint) -> None:
        config, place, size = blueprint.config, blueprint.place, blueprint.draft_vocab_size
        self.taps, self.max_length = blueprint.taps, blueprint.max_length
        self.hidden_size, self.vocab_size = config.hidden_size, config.vocab_size
        self.draft_vocab_size, self.split = size, place.split
        self.spellings = tuple(blueprint.renamed.items())
        axes = "vocab", "embed"
        shapes = (config.vocab_size, config.hidden_size), (size, config.hidden_size)
        self.embed_tokens = Embedding(shapes[0], axes, place) if blueprint.own_embedding else None
        self.lm_head = Linear(shapes[1], axes, place) if blueprint.own_head else None
        ids = replace(place, dtype=np.dtype(np.int32)).weight((size,), ("whole_vocab",))
        self.d2t = None if size == config.vocab_size else ids

    def tensor_name(self, parameter: str) -> str:
        for ours, theirs in self.spellings:
            if parameter.startswith(ours):
                return super().tensor_name(theirs + parameter.removeprefix(ours))
        return super().tensor_name(parameter)

    def owns(self, tensor: str) -> bool:
        return not tensor.startswith("verifier_")

    def needs(self, tensor: str) -> bool:
        """A tensor that is left out would go unnoticed but for poor drafts."""
        return not tensor.endswith(_SPARE)

    @property
    def token_ids(self) -> Int[Array, " draft_vocab"]:
        return jnp.arange(self.draft_vocab_size) + (0 if self.d2t is None else self.d2t.get_value())

    def embed(self, target: Model, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        """The table's rows as they are, without the gain that some targets give them."""
        return (self.embed_tokens or target.embed_tokens)(tokens)

    def head(
        self, target: Model, hidden: Float[Array, "*batch embed"]
    ) -> Float[Array, "*batch draft_vocab"]:
        return target.logits(hidden) if self.lm_head is None else self.through(self.lm_head, hidden)

    def through(self, head: Linear, hidden: Array) -> Float[Array, "*batch draft_vocab"]:
        return self.split.gather(head(hidden, jnp.float32))[..., : self.draft_vocab_size]

    def by_target_id(self, logits: Float[Array, "rows draft_vocab"]) -> Float[Array, "rows vocab"]:
        if self.d2t is None:
            return logits
        nothing = jnp.full((len(logits), self.vocab_size), -jnp.inf)
        return nothing.at[:, self.token_ids].set(logits, mode="drop")


def keep_newest(held: PyTree, new: PyTree, seen: Observation) -> PyTree:
    """Store each sequence's last position of `new[rows, width]` in `held[slots, 1]`."""
    block = seen.block
    is_last = (block.counts > 0) & (block.starts + block.counts == block.extent[1])

    def keep(held: Array, new: Array) -> Array:
        newest = new[jnp.arange(len(new)), block.counts - 1]
        return held.at[jnp.where(is_last, seen.slots, len(held)), 0].set(newest, mode="drop")

    return jax.tree.map(keep, held, new)
