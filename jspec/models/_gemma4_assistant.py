"""Gemma 4's assistant: a few layers with no keys or values, which read those of their target."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, PyTree

from jspec.layers import Block, Embedding, Linear, Placement
from jspec.models._gemma4_layers import BorrowingAttention
from jspec.models._model import Config
from jspec.models.gemma4 import Gemma4
from jspec.pallas_kernels import KVPages, batched_einsum, paged_attention
from jspec.utils.errors import SetupError


class _StandingAttention(BorrowingAttention):
    """All of a row's queries stand at its start, and see only the positions before it."""

    def _attend(self, projected: Array, block: Block, pages: KVPages) -> tuple[Array, KVPages]:
        (rows, width), (table, starts, counts) = block.tokens.shape, self._where(block)
        queries = self._queries(projected, starts[:, None].repeat(width, 1))
        # As further heads of one query, they share a read of the cache.
        grouped = queries.reshape(rows, width, pages.keys.shape[2], -1, self.head_dim)
        mixed = paged_attention(
            grouped.swapaxes(1, 2).reshape(rows, 1, -1, self.head_dim),
            pages,
            table,
            jnp.maximum(starts - 1, 0),
            jnp.minimum(counts, 1),
            scale=self.scale,
            kernels=block.kernels,
            window=self.window and max(self.window - 1, 1),
        )
        mixed = mixed.reshape(rows, -1, width, *grouped.shape[3:]).swapaxes(1, 2)
        return mixed.reshape(queries.shape), pages


class _Clusters(nnx.Module):
    """Scores only the tokens of the likeliest clusters, and rules out the rest."""

    def __init__(self, config: Config, place: Placement) -> None:
        text, count = config.get_text_config(), config.num_centroids
        if text.vocab_size % count or not config.tie_word_embeddings:
            raise SetupError(
                "use_ordered_embeddings needs a tied head, and a num_centroids that divides the "
                "vocabulary. Correct config.json."
            )
        self.centroids = Linear((count, text.hidden_size), (None, "embed"), place, packable=False)
        ids = replace(place, dtype=np.dtype(np.int32))
        self.token_ordering = ids.weight((text.vocab_size,), ("whole_vocab",))
        self.count, self.kept = count, config.centroid_intermediate_top_k

    def __call__(
        self, hidden: Float[Array, "rows embed"], table: Embedding
    ) -> Float[Array, "rows vocab"]:
        rows, ordering = len(hidden), self.token_ordering.get_value()
        _, best = lax.top_k(self.centroids(hidden, jnp.float32), self.kept)
        tokens = ordering.reshape(self.count, -1)[best].reshape(rows, -1)
        scores = batched_einsum("re,rte->rt", hidden, table(tokens))
        logits = jnp.full((rows, len(ordering)), -jnp.inf)
        return logits.at[jnp.arange(rows)[:, None], tokens].set(scores)


class Gemma4Assistant(Gemma4):
    """Its own table serves only as its head. Tokens come embedded by the target."""

    checkpoint_prefix = "model."
    borrowing = _StandingAttention

    def __init__(self, config: Config, place: Placement, target: Gemma4) -> None:
        text = config.get_text_config()
        text.tie_word_embeddings = config.tie_word_embeddings
        super().__init__(text, place)
        inner, outer = self.hidden_size, config.backbone_hidden_size
        self.pre_projection = Linear((inner, 2 * outer), ("embed", None), place)
        self.post_projection = Linear((outer, inner), (None, "embed"), place)
        self.masked_embedding = _Clusters(config, place) if config.use_ordered_embeddings else None
        self.logit_cap = None
        self.lenders = tuple(map(target.lender, self.kinds))
        sizes: list[tuple[Any, ...]] = [("hidden size", outer, target.hidden_size)]
        for layer, lender in zip(self.layers, self.lenders, strict=True):
            both = layer.self_attn, target.layers[lender].self_attn
            keys = "kv_heads", "head_dim", "window"
            sizes += [(key, *(getattr(attention, key) for attention in both)) for key in keys]
        for key, own, theirs in sizes:
            if own != theirs:
                raise SetupError(
                    f"It assists a model whose {key} is {own}, and the target's is {theirs}. Use "
                    "the assistant that was published with this size of Gemma 4."
                )

    def check_borrowers(self) -> None:
        """Every layer borrows, and from another model."""

    def step(
        self,
        embedded: Float[Array, "rows width outer"],
        states: Float[Array, "rows width outer"],
        block: Block,
        target_cache: PyTree,
    ) -> tuple[Float[Array, "rows width vocab"], Float[Array, "rows width outer"]]:
        """Logits for the token after each of `embedded`, and the state to pair with that one."""
        x = self.pre_projection(jnp.concatenate([embedded, states], -1), jnp.float32)
        for layer, lender in zip(self.layers, self.lenders, strict=True):
            x = layer(x, block, target_cache[lender]).x
        hidden = self.leave(x)
        if self.masked_embedding is None:
            logits = self.logits(hidden)
        else:
            logits = self.masked_embedding(hidden.reshape(-1, x.shape[-1]), self.embed_tokens)
        return logits.reshape(*x.shape[:2], -1), self.post_projection(hidden, jnp.float32)
