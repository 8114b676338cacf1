"""Tokens to text, a token at a time, watching for stop strings.

It joins the tokens' bytes. Decoding a window of tokens, as `tokenizers.decoders.DecodeStream` does,
fails with byte tokens: one stray byte there spoils the characters before it.
"""

from collections.abc import Sequence

from jspec.api.sampling_params import SamplingParams
from jspec.loader.tokenizer import Tokenizer
from jspec.text.reasoning import Channels
from jspec.text.spelling import UTF8Decoder, spelling_of


class _Watch:
    """Looks for stop strings in a stream of pieces, some of which the text may leave out."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._room = stops, max(map(len, stops)) - 1
        self._tail = ""
        self._places: list[int] = []  # For each character of the tail, where it is in the text.

    @property
    def unsettled(self) -> int | None:
        """Where in the text something begins that may turn out to be a stop string."""
        for start, place in enumerate(self._places):
            if any(stop.startswith(self._tail[start:]) for stop in self._stops):
                return place
        return None

    def add(self, piece: str, at: int, *, is_hidden: bool) -> tuple[int, str] | None:
        """The first stop string that the piece completes, and where in the text that begins."""
        known, tail = len(self._tail), self._tail + piece
        places = self._places + ([at] * len(piece) if is_hidden else [*range(at, at + len(piece))])
        kept = max(len(tail) - self._room, 0)
        self._tail, self._places = tail[kept:], places[kept:]
        found = [
            (start + len(stop), places[start], stop)
            for stop in self._stops
            if (start := tail.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        return min(found)[1:] if found else None


class Detokenizer:
    """A special token that the text leaves out counts only for stop strings that name it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        channels: Channels | None = None,
    ) -> None:
        self._spelling, self._params, self._channels = spelling_of(tokenizer), params, channels
        self.text = self.reasoning = ""
        self._decoder = UTF8Decoder("replace")
        self._decoder.decode(begun := self._spelling.unfinished(prompt))
        self._is_mid_character = bool(begun)
        groups: dict[frozenset[str], list[str]] = {}
        for stop in params.stop or ():
            groups.setdefault(self._spelling.specials_in(stop), []).append(stop)
        self._watches = {named: _Watch(stops) for named, stops in groups.items()}

    @property
    def settled(self) -> int:
        """How much of `text` cannot turn out to be the start of a stop string."""
        starts = (watch.unsettled for watch in self._watches.values())
        return min((start for start in starts if start is not None), default=len(self.text))

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Extend `text`. If that completes a stop string, end the text there and return it."""
        name = self._spelling.special.get(token) if self._params.skip_special_tokens else None
        piece = "" if name else self._decode(self._spelling[token])
        if self._channels:
            thought, piece = self._channels.sort(name or piece, is_hidden=bool(name))
            self.reasoning += thought
        before = len(self.text)
        self.text += piece
        found = [
            watch.add(name if name in named else piece, before, is_hidden=name in named)
            for named, watch in self._watches.items()
        ]
        if not (may_stop and any(found)):
            return None
        start, stop = min(filter(None, found), key=lambda f: (f[0] + len(f[1]), f))
        self.text = self.text[:start] + stop * self._params.include_stop_str_in_output
        self._decoder.reset()
        return stop

    def finish(self) -> None:
        """Add a last character that was never completed."""
        piece = self._decode(b"", final=True)
        if self._channels:
            thought, piece = self._channels.sort(piece)
            self.reasoning, piece = self.reasoning + thought, piece + self._channels.stray()
        self.text += piece

    def _decode(self, data: bytes, *, final: bool = False) -> str:
        piece = self._decoder.decode(data, final)
        if piece and self._is_mid_character:  # If it is never completed, it is the prompt's.
            piece, self._is_mid_character = piece.removeprefix("\ufffd"), False
        return piece
