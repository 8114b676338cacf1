"""Pages as they lie in a TPU's memory, and how a kernel gets one head out of them.

XLA lays an array out so that its tiles need the least padding, whatever the order of its axes, and
a kernel that asks for another order has the whole cache copied. So kernels take a view that is the
same bytes. With 4 heads of bfloat16, a page is `[token, head, 128]`, and two heads share each
32-bit word. With 1 or 3 heads that would need padding, and a page is `[head, token, 128]`.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Shaped

from jspec.pallas_kernels.storage import LANES

Ref = Any
_SUBLANES = 8


def is_readable(pages: Shaped[Array, "pages page_size heads dim"]) -> bool:
    _, page_size, heads, dim = pages.shape
    if pages.dtype not in (jnp.float32, jnp.bfloat16, jnp.uint8):
        return False
    if dim > LANES and is_interleaved(pages):  # For some of these, XLA copies to make the view.
        one_word = heads * pages.dtype.itemsize == 4
        if heads > _SUBLANES or (one_word and pages.dtype != jnp.bfloat16):
            return False
    return dim % LANES == 0 and page_size % _SUBLANES == 0


def is_interleaved(pages: Shaped[Array, "pages page_size heads dim"]) -> bool:
    """Whether a TPU holds a page token by token, rather than head by head."""
    heads = pages.shape[2]
    return heads % _SUBLANES == 0 or (heads in (1, 2, 4) and heads * pages.dtype.itemsize >= 4)


def as_laid_out(pages: Shaped[Array, "pages page_size heads dim"]) -> Shaped[Array, "pages ..."]:
    """`[pages, lines, 128]` if heads are interleaved, or else `[pages, heads, page_size, dim]`."""
    if not is_interleaved(pages):
        return pages.swapaxes(1, 2)
    lines = pages.reshape(*pages.shape[:3], -1, LANES).swapaxes(2, 3)
    return lines.reshape(len(pages), -1, LANES)


def read_heads(
    pages_ref: Ref, words_ref: Ref, heads: int, tokens: int
) -> list[Float[Array, "tokens dim"]]:
    """Each head of some pages from `as_laid_out`, in float32. `words_ref` is scratch space."""
    if len(pages_ref.shape) == 4:
        return [_widen(pages_ref[:, head]).reshape(tokens, -1) for head in range(heads)]

    # Only whole words can be loaded with a stride.
    dtype, packing = pages_ref.dtype, 4 // pages_ref.dtype.itemsize
    words_ref[...] = pltpu.bitcast(pages_ref[...].reshape(-1, LANES), jnp.uint32)
    stride = words_ref.shape[0] // tokens
    lines = [
        _field(words, index, dtype)
        for words in (words_ref[pl.ds(first, tokens, stride), :] for first in range(stride))
        for index in range(packing)
    ]
    return [jnp.concatenate(lines[head::heads], 1) for head in range(heads)]


def _field(words: Array, index: int, dtype: Any) -> Array:
    if dtype == jnp.uint8:
        return _widen((words >> 8 * index).astype(jnp.uint8))
    if dtype == jnp.bfloat16:
        words = (words >> 16 * index) << 16
    return lax.bitcast_convert_type(words, jnp.float32)


def _widen(stored: Array) -> Array:
    if stored.dtype == jnp.uint8:
        stored = lax.bitcast_convert_type(stored, jnp.float8_e4m3fn)
    return stored.astype(jnp.float32)
