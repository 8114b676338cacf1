"""Qwen4's language model: Qwen3.5 with gated residual streams, and with sparse attention.

Its sizes with experts also add embeddings of n-grams before some layers.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jspec.layers import Block, LayerOutput, Linear, Placement, RMSNorm
from jspec.layers.gated_residual import GatedLayer, GatedRead, Streams
from jspec.layers.ngram_embedding import NgramEmbedding, NgramMixer, primes_from
from jspec.layers.sparse_attention import MeanIndexer, SparseAttention
from jspec.models._model import ALL_STREAMS, Config
from jspec.models._mtp import MTPHead
from jspec.models._stored import Source
from jspec.models.qwen3_5 import Qwen35
from jspec.utils.errors import SetupError

_DERIVED = re.compile(r"\.(ngram_heads_(offsets|vocab_sizes)|hashstats_\w+|token_lookup)$")


class Qwen4Head(MTPHead):
    """It reads all the streams, and passes them all from one draft to the next.

    Its first norm takes them as one vector, as in vLLM. transformers normalises each by itself.
    """

    checkpoint_prefix = "mtp."
    renamed = {
        "embedding_norm": "pre_fc_norm_embedding",
        "hidden_norm": "pre_fc_norm_hidden",
        "projection": "fc_hidden",
        "decoder": "layers.0",
    }

    def __init__(
        self, decoder: GatedLayer, norm: Callable[[int], RMSNorm], place: Placement, selected: int
    ) -> None:
        self.streams = streams = decoder.streams
        self.embedding_norm, self.hidden_norm = norm(streams.embed), norm(streams.size)
        self.fc_embedding, self.projection = (
            Linear((streams.embed,) * 2, (None, "embed"), place, packable=False) for _ in range(2)
        )
        self.decoder, self.hyper_connection_mixer = decoder, GatedRead(streams, place)
        self.hidden_size, self.selected = streams.size, selected

    def __call__(
        self,
        embedded: Float[Array, "rows width embed"],
        hidden: Float[Array, "rows width streams*embed"],
        block: Block,
        cache: PyTree,
    ) -> LayerOutput:
        x = self.projection(self.streams.apart(self.hidden_norm(hidden)), jnp.float32)
        x += self.fc_embedding(self.embedding_norm(embedded), jnp.float32)[:, :, None]
        return self.decoder(x.reshape(hidden.shape), block, cache)

    @property
    def taps(self) -> tuple[int, ...]:
        return (ALL_STREAMS,)

    def leave(self, x: Float[Array, "rows streams*embed"]) -> Float[Array, "rows embed"]:
        return self.hyper_connection_mixer(x)


class Qwen4(Qwen35):
    attention = SparseAttention

    def __init__(self, config: Config, place: Placement) -> None:
        if config.indexer_n_heads is None:
            raise SetupError("Its attention needs indexer_n_heads. Correct config.json.")
        super().__init__(config, place)
        self.streams, self.norm = config.hc_count, None
        self.hyper_connection_mixer = GatedRead(_streams(config), place)

    def make_layer(self, config: Config, place: Placement, index: int) -> GatedLayer:
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        return GatedLayer(
            mixer, mlp, self.make_ngrams(config, place, index), _streams(config), place
        )

    def make_ngrams(self, config: Config, place: Placement, index: int) -> NgramMixer | None:
        """The heads of all the layers take consecutive primes."""
        if index + 1 not in getattr(config, "ple_layer_ids", ()):
            return None
        heads, end = (config.ngram_size - 1) * config.heads_per_ngram, config.eos_token_id
        first = heads * config.ple_layer_ids.index(index + 1)
        primes = itertools.islice(primes_from(config.ngram_vocab_size_base), first, first + heads)
        embedding = NgramEmbedding(
            place,
            embed=config.ple_embed_dim,
            length=config.ngram_size,
            primes=tuple(primes),
            multiple=config.make_ngram_vocab_size_divisible_by,
            boundary=end[0] if isinstance(end, list) else end,
        )
        return NgramMixer(embedding, _streams(config), config.ple_conv_kernel_size, place)

    def delta_gate(self, config: Config) -> str:
        return str(config.output_gate_type or config.hidden_act)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        rope = self.make_rope(config, config.head_dim, index)
        assert rope is not None
        indexer = MeanIndexer(
            place,
            embed=config.hidden_size,
            heads=config.indexer_n_heads,
            head_dim=config.indexer_head_dim,
            budget=config.indexer_budget,
            group=config.indexer_compress_ratio,
            rope=rope,
            norm=functools.partial(self.make_norm, config, place),
        )
        is_head = index >= config.num_hidden_layers
        shares = is_head and bool(getattr(config, "index_share_for_mtp_iteration", False))
        options = super().attention_options(config, place, index)
        return options | {"indexer": indexer, "shares": shares}

    def make_mtp_head(self, config: Config, place: Placement) -> MTPHead:
        layer = self.make_layer(config, place, config.num_hidden_layers)
        mixer = layer.self_attn
        assert isinstance(mixer, SparseAttention)
        norm = functools.partial(self.make_norm, config, place)
        return Qwen4Head(layer, norm, place, mixer.shares * mixer.indexer.selected)

    def leave(
        self, x: Float[Array, "rows width streams*embed"]
    ) -> Float[Array, "rows width embed"]:
        return self.hyper_connection_mixer(x)

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        if parameter.endswith(".layer_multipliers"):
            return [Source(self.tensor_name(parameter), halved=True)]
        if parameter.endswith(".ple.conv1d"):
            return [Source(f"{self.tensor_name(parameter)}.weight")]
        return super().sources(parameter, outputs)

    def needs(self, tensor: str) -> bool:
        return super().needs(tensor) and not _DERIVED.search(tensor)


def _streams(config: Config) -> Streams:
    return Streams(
        count=config.hc_count,
        embed=config.hidden_size,
        rank=config.hc_lowrank,
        eps=config.rms_norm_eps,
    )


ARCHITECTURE = Qwen4
