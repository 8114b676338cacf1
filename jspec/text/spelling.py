"""What each token spells: bytes, since a token can hold a part of a character."""

import codecs
import functools
import re
from collections.abc import Sequence

from jspec.loader.tokenizer import Tokenizer

UTF8Decoder = codecs.getincrementaldecoder("utf-8")

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Spelling(dict[int, bytes]):
    """Each token's bytes in the middle of a text, found when they are first asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special: dict[int, str] = {n: token.content for n, token in added if token.special}
        super().__init__({token: name.encode() for token, name in self.special.items()})

    def __missing__(self, token: int) -> bytes:
        self[token] = self._spell(token)
        return self[token]

    def unfinished(self, tokens: Sequence[int]) -> bytes:
        """The bytes of a character that `tokens` end in the middle of."""
        ending = b"".join(self[token] for token in tokens[-3:])
        return ending[codecs.utf_8_decode(ending, "replace", False)[1] :]

    def text(self, token: int, unfinished: bytes, *, is_last: bool = False) -> str:
        """What a token adds to a text. A character belongs to the token that completes it."""
        return codecs.utf_8_decode(unfinished + self[token], "replace", is_last)[0]

    def specials_in(self, text: str) -> frozenset[str]:
        return frozenset(self._names.findall(text))

    @functools.cached_property
    def _names(self) -> re.Pattern[str]:
        longest_first = sorted(self.special.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _spell(self, token: int) -> bytes:
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        alone = decode([token])
        if "\ufffd" in alone:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return decode([token, token])[len(alone) :].encode()  # A text's first space may be dropped.


@functools.lru_cache(maxsize=4)
def spelling_of(tokenizer: Tokenizer) -> Spelling:
    return Spelling(tokenizer)
