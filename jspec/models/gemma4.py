"""Gemma 4's language model. Its full layers have wider heads than its sliding ones.

By size, it may also have experts beside each MLP, an embedding for each layer, and later layers
that read an earlier one's cache.
"""

import functools
import re
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.layers import (
    AnyBlock,
    Embedding,
    FeedForward,
    GatedMLP,
    Linear,
    Mixer,
    Placement,
    RMSNorm,
    TransformerLayer,
)
from jspec.models._gemma4_layers import BorrowingAttention, Gemma4Layer, NormedValueAttention
from jspec.models._model import Config
from jspec.models.gemma3 import Gemma3
from jspec.utils.errors import SetupError


class LayerEmbeddings(nnx.Module):
    """For each layer, a row of a second table plus a projection of the token's usual embedding."""

    def __init__(self, config: Config, place: Placement) -> None:
        self.size = config.hidden_size_per_layer_input
        width, rows = config.num_hidden_layers * self.size, config.vocab_size_per_layer_input
        self.embed_tokens_per_layer = Embedding((rows, width), ("vocab", None), place)
        self.per_layer_model_projection = Linear(
            (width, config.hidden_size), (None, "embed"), place
        )
        self.per_layer_projection_norm = RMSNorm(self.size, config.rms_norm_eps, place)
        self.gain = float(place.dtype.type(self.size**0.5))

    def __call__(
        self, tokens: Int[Array, "rows width"], x: Float[Array, "rows width embed"]
    ) -> list[Float[Array, "rows width size"]]:
        shape = *tokens.shape, -1, self.size
        projected = self.per_layer_model_projection(x, jnp.float32) * x.shape[-1] ** -0.5
        both = self.per_layer_projection_norm(projected.reshape(shape))
        both += self.embed_tokens_per_layer(tokens).reshape(shape) * self.gain
        return list(jnp.unstack(both * 2**-0.5, axis=2))


class Gemma4(Gemma3):
    norm_offset = 0.0
    checkpoint_prefix = "model.language_model."
    renamed = {
        "side.router_norm.weight": "router.scale",
        "side.moe.gate.weight": "router.proj.weight",
        "side.moe.gate.": "router.",
        "side.moe.": "",
        "side.": "",
        "inlet.": "",
        "layer_embeddings.": "",
    }
    borrowing: ClassVar[type[BorrowingAttention]] = BorrowingAttention

    def __init__(self, config: Config, place: Placement) -> None:
        self.kinds = tuple(config.layer_types)
        self.caching = config.num_hidden_layers - config.num_kv_shared_layers
        """So many layers have a cache. The rest borrow that of the last of their kind."""
        self.check_borrowers()
        super().__init__(config, place)
        self.has_layer_inputs = bool(getattr(config, "hidden_size_per_layer_input", 0))
        self.layer_embeddings = LayerEmbeddings(config, place) if self.has_layer_inputs else None

    def check_borrowers(self) -> None:
        if missing := set(self.kinds) - set(self.kinds[: max(self.caching, 0)]):
            raise SetupError(
                f"num_kv_shared_layers leaves no {min(missing)} layer a cache. Correct config.json."
            )

    def lender(self, kind: str) -> int:
        return max(index for index in range(self.caching) if self.kinds[index] == kind)

    def cache_owner(self, index: int) -> int:
        return index if index < self.caching else self.lender(self.kinds[index])

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        norm = functools.partial(self.make_norm, config, place)
        return Gemma4Layer(config, place, mixer, mlp, norm)

    def make_mixer(self, config: Config, place: Placement, index: int) -> Mixer:
        own = config.per_layer_config[index]
        options = self.attention_options(config, place, index) | {
            "embed": config.hidden_size,
            "heads": own.num_attention_heads,
            "kv_heads": own.num_key_value_heads,
            "head_dim": own.head_dim,
            "rope": self.make_rope(config, own.head_dim, index),
        }
        if index >= self.caching:
            return self.borrowing(place, **options)
        shared = config.attention_k_eq_v and not options["window"]
        return NormedValueAttention(
            place, eps=config.rms_norm_eps, keys_as_values=shared, **options
        )

    def scoring(self, config: Config) -> dict[str, Any]:
        return {"scale": 1.0}

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        doubled = config.use_double_wide_mlp and index >= self.caching
        sizes = config.hidden_size, config.intermediate_size * (1 + doubled)
        return GatedMLP(*sizes, config.hidden_activation, place, bias=False)

    def layer_inputs(
        self, block: AnyBlock, x: Float[Array, "rows width embed"]
    ) -> list[Float[Array, "rows width size"]] | list[None]:
        if self.layer_embeddings is None:
            return super().layer_inputs(block, x)
        return self.layer_embeddings(block.tokens, x)

    def owns(self, tensor: str) -> bool:
        """Layers that borrow a cache are published with key and value weights that nothing uses.

        Scales for an fp8 cache are left out too, since borrowers would need them as well. Keys
        and values are normalised, so they fit it as they are.
        """
        layer = re.search(r"layers\.(\d+)\.self_attn\.[kv]_", tensor)
        unused = layer and self.caching <= int(layer[1]) < self.num_layers
        is_scale = re.search(r"\.(k|v|kv)_scale$", tensor)
        return super().owns(tensor) and not (unused or is_scale)


ARCHITECTURE = Gemma4
