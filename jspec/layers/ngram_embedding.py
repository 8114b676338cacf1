"""Embeddings of the n-grams that end at each token, which a layer adds to its residual streams.

Each n-gram is hashed to one number. Several heads then each look up its remainder by their own
prime, in their own run of one very large table.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.gated_residual import StreamNorm, Streams
from jspec.layers.linear import Embedding, Linear
from jspec.layers.trail import Trail
from jspec.layers.weight import Placement
from jspec.utils.errors import SetupError

_DIGIT = 4  # Bits. A remainder with so many more has to fit in 32.
_MOST_ROWS = 2**27  # For one head, which leaves the primes room.


def hash_ngrams(
    tokens: Int[Array, "*batch length"], multipliers: Int[Array, "length 2"], primes: np.ndarray
) -> Int[Array, "*batch length-1 heads"]:
    """For n from 2 to `length`: the first n products of token and multiplier, joined by exclusive
    or, modulo each of `primes[n - 2]`.

    The products have 64 bits, and JAX has 32 unless the whole process asks for more. So they are
    pairs of halves, the lower first, as the multipliers are.
    """
    ids = tokens.astype(jnp.uint32)
    low, high = (jnp.broadcast_to(half, ids.shape) for half in multipliers.astype(jnp.uint32).T)

    def joined(products: UInt32[Array, "*batch length"]) -> UInt32[Array, "*batch length-1 1"]:
        _, *longer = itertools.accumulate(jnp.unstack(products, axis=-1), jnp.bitwise_xor)
        return jnp.stack(longer, -1)[..., None]

    low, high = joined(ids * low), joined(ids * high + _upper_half(ids, low))
    moduli = np.expand_dims(primes.astype(np.uint32), tuple(range(tokens.ndim - 1)))
    remainder = high % moduli
    for shift in range(32 - _DIGIT, -1, -_DIGIT):
        remainder = (remainder << _DIGIT | (low >> shift) % 2**_DIGIT) % moduli
    return remainder.astype(jnp.int32)


def _upper_half(a: UInt32[Array, "*shape"], b: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Of the product, by long multiplication. `lax.mulhi` does not compile for a mesh."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    return a1 * b1 + (first >> 16) + (second >> 16)


def primes_from(least: int) -> Iterator[int]:
    if least > _MOST_ROWS:
        raise SetupError(
            f"An n-gram head can have {_MOST_ROWS:,} rows, not {least:,}. Correct config.json."
        )
    numbers = itertools.count(max(least, 2))
    return (n for n in numbers if (n % np.arange(2, math.isqrt(n) + 1)).all())


class NgramEmbedding(nnx.Module):
    """`primes` has one for each head of the 2-grams, then of the 3-grams, and so on to `length`.

    An n-gram does not reach across the token `boundary`, which also stands before the text.
    """

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        length: int,
        primes: tuple[int, ...],
        multiple: int,
        boundary: int,
    ) -> None:
        if (rows := sum(primes) + -sum(primes) % multiple) >= 2**31:
            raise SetupError(f"An n-gram table cannot have {rows:,} rows. Correct config.json.")
        self.ngram_embedding: Callable[[Array], Array] = Embedding(
            (rows, embed // len(primes)), ("vocab", None), place, packable=True
        )
        whole = replace(place, dtype=np.dtype(np.int32))
        self.layer_multipliers = whole.weight((length, 2), (None, None))
        self.embed, self.length, self.primes, self.boundary = embed, length, primes, boundary

    def init_cache(self, layout: CacheLayout) -> Trail:
        return Trail(jnp.zeros(Trail.shape(layout, self.length - 1, 1), jnp.int32))

    def __call__(
        self, block: AnyBlock, cache: Trail
    ) -> tuple[Float[Array, "rows width embed"], Trail]:
        tokens, cache = block.mix(self._ngrams, cache)
        primes = np.reshape(self.primes, (self.length - 1, -1))
        hashed = hash_ngrams(tokens, self.layer_multipliers.get_value(), primes)
        offsets = np.cumsum([0, *self.primes[:-1]], dtype=np.int32)[None, None]
        rows = self.ngram_embedding(hashed.reshape(*tokens.shape[:2], -1) + offsets)
        return rows.reshape(*tokens.shape[:2], self.embed), cache

    def _ngrams(self, block: Block, cache: Trail) -> tuple[Int[Array, "rows width length"], Trail]:
        """Each token, and then those before it."""
        own = block.tokens[..., None]
        earlier, cache = cache.look_back(block, own, range(1, self.length))
        outside = block.positions[..., None] < jnp.arange(1, self.length)[None, None]
        is_cut = (outside | (earlier[..., 0] == self.boundary)).cumsum(-1) > 0
        return jnp.concatenate([own, jnp.where(is_cut, self.boundary, earlier[..., 0])], -1), cache


class NgramCache(NamedTuple):
    tokens: Trail
    convolved: Trail


class NgramMixer(nnx.Module):
    """Each stream takes the n-grams' value as far as it agrees with their key for it.

    A convolution of that is added, whose `taps` are an n-gram's length apart.
    """

    def __init__(
        self, embedding: NgramEmbedding, streams: Streams, taps: int, place: Placement
    ) -> None:
        self.ple_embedding = embedding
        self.key_proj = Linear((streams.size, embedding.embed), (None, None), place)
        self.value_proj = Linear((streams.embed, embedding.embed), (None, None), place)
        self.projections = Fusion("key_proj", "value_proj")
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(streams, place) for _ in "kqc")
        self.conv1d = place.weight((streams.size, 1, taps), (None, None, None))
        self.distances = tuple(embedding.length * tap for tap in reversed(range(taps)))
        self.streams, self.place, self.widest = streams, place, 2 * streams.size

    def init_cache(self, layout: CacheLayout) -> NgramCache:
        shape = Trail.shape(layout, self.distances[0], self.streams.size)
        convolved = Trail(self.place.zeros(shape, ("slots", None, None)))
        return NgramCache(self.ple_embedding.init_cache(layout), convolved)

    def keep_path(
        self, block: Block, cache: NgramCache, path: Int[Array, "rows steps"]
    ) -> NgramCache:
        return NgramCache(*(trail.keep_path(block, path) for trail in cache))

    @jax.named_scope("ngrams")
    def __call__(
        self, x: Float[Array, "rows width streams*embed"], block: AnyBlock, cache: NgramCache
    ) -> LayerOutput:
        embedded, tokens = self.ple_embedding(block, cache.tokens)
        keys, value = self.projections(self, embedded)
        products = self.streams.apart(self.norm_key(keys) * self.norm_query(x))
        scores = products.sum(-1) * self.streams.embed**-0.5
        damped = jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), 1e-6))
        gated = self.streams.spread(value, jax.nn.sigmoid(damped))
        normed = self.norm_conv(gated).astype(self.place.dtype)
        mixed, convolved = block.mix(self._convolve, cache.convolved, normed)
        return LayerOutput(gated + mixed, NgramCache(tokens, convolved))

    def _convolve(self, block: Block, cache: Trail, x: Array) -> tuple[Array, Trail]:
        taps, cache = cache.look_back(block, x, self.distances)
        kernel = self.conv1d.get_value()[:, 0].T.astype(jnp.float32)
        return jax.nn.silu((taps * kernel[None, None]).sum(2)), cache
