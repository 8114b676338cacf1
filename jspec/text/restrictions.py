"""`allowed_token_ids` and `bad_words`, as the tokens that they rule out."""

import functools
from array import array
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jspec.api.sampling_params import SamplingParams
from jspec.loader.tokenizer import Tokenizer
from jspec.sampling.bans import MAX_PHRASE_LENGTH, MAX_PHRASE_TOKENS
from jspec.utils.errors import RequestError


class Restrictions(NamedTuple):
    """One row of `jspec.sampling.bans.Bans`."""

    banned: Collection[int] = ()
    phrases: Collection[int] = ()
    distances: Collection[int] = ()


def restrictions_of(
    params: SamplingParams, tokenizer: Tokenizer | None, vocab: int
) -> Restrictions | None:
    """Requests with the same options share the result."""
    if params.allowed_token_ids is None and not params.bad_words:
        return None
    if params.bad_words and tokenizer is None:
        raise RequestError("bad_words needs a tokenizer. Load one, or use logit_bias.")
    allowed, words = frozenset(params.allowed_token_ids or ()), frozenset(params.bad_words or ())
    return _restrict(allowed, words, tokenizer, vocab)


@functools.lru_cache(maxsize=32)
def _restrict(
    allowed: frozenset[int], words: frozenset[str], tokenizer: Tokenizer, vocab: int
) -> Restrictions:
    banned = np.full(vocab + -vocab % 32, bool(allowed))
    banned[list(allowed)] = False
    phrases, distances = array("i"), array("i")
    for tokens in sorted({form for word in words for form in _forms(word, tokenizer)}):
        if len(tokens) > 1:
            phrases.extend(tokens)
            distances.extend(reversed(range(len(tokens))))
        elif tokens[0] < vocab:
            banned[tokens[0]] = True
    if len(phrases) > MAX_PHRASE_TOKENS:
        raise RequestError(
            f"The bad_words of several tokens have {len(phrases):,} tokens in all, with and "
            f"without a space before them. Give at most {MAX_PHRASE_TOKENS:,}."
        )
    if banned[:vocab].all():
        raise RequestError("bad_words rules out all of allowed_token_ids. Allow another token.")
    return Restrictions(
        array("I", np.packbits(banned, bitorder="little").tobytes()), phrases, distances
    )


def _forms(word: str, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Its tokens at the start of a text, and after a space."""
    texts = word.lstrip(), f" {word.lstrip()}"
    forms = [tuple(tokenizer.encode(t, add_special_tokens=False, verbose=False)) for t in texts]
    if not all(0 < len(tokens) <= MAX_PHRASE_LENGTH for tokens in forms):
        raise RequestError(
            f"The bad word {word!r:.80} has {max(map(len, forms)):,} tokens. "
            f"Give words of 1 to {MAX_PHRASE_LENGTH}."
        )
    return forms
