"""What generation returns."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal

from jspec.api.display import html, plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """Under the target's own distribution, before temperature, penalties or bias."""

    logprob: float
    rank: int
    decoded_token: str | None
    """What the token adds to the text. A character belongs to the token that completes it."""


@dataclass(frozen=True)
class Speculation:
    """Each round yields its accepted drafts and one more token."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_by_position: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """How many rounds had a first draft, a second, and so on."""
    accepted_by_position: tuple[int, ...] = field(default=(), compare=False, repr=False)

    @property
    def acceptance_by_position(self) -> tuple[float, ...]:
        """The share of first drafts that were accepted, of second ones, and so on."""
        pairs = zip_longest(self.accepted_by_position, self.drafted_by_position, fillvalue=0)
        return tuple(accepted / drafted for accepted, drafted in pairs)

    @property
    def tokens_per_round(self) -> float:
        return 1 + self.accepted / self.rounds if self.rounds else 0.0

    def plot(self) -> "Figure":
        """Acceptance by position, as a matplotlib figure."""
        return plots.acceptance(self)

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(
            self.rounds + other.rounds,
            self.drafted + other.drafted,
            self.accepted + other.accepted,
            _add(self.drafted_by_position, other.drafted_by_position),
            _add(self.accepted_by_position, other.accepted_by_position),
        )


def count_rounds(rounds: list[tuple[int, int]]) -> Speculation:
    """From each round's numbers of drafts made and accepted."""
    drafted, accepted = [n for n, _ in rounds], [n for _, n in rounds]
    by_position = (
        tuple(sum(n > position for n in counts) for position in range(max(counts, default=0)))
        for counts in (drafted, accepted)
    )
    return Speculation(len(rounds), sum(drafted), sum(accepted), *by_position)


def _add(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(a, b, fillvalue=0)))


@dataclass(frozen=True)
class CompletionOutput:
    """One sample. From `LLM.stream`, `text` and the lists hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The stop string or stop token that ended it; None for the model's own end token."""
    speculation: Speculation
    from_drafter: list[bool] = field(default_factory=list, compare=False, repr=False)
    """For each token, whether it is an accepted draft. The last of a round is the target's."""
    _text_ends: list[int] = field(default_factory=list, compare=False, repr=False)
    """Where each token's text ends. That can be past the end of `text`, if some is held back."""
    reasoning: str = ""
    """What a model that answers in channels, as gpt-oss does, has written before its `text`."""

    def _repr_html_(self) -> str:
        return html.completion(self)


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    """The prompt's position in the call that it was passed to."""
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    error: str | None = None
    """Why a sample has the finish reason "error"."""
    num_cached_tokens: int = 0
    """How many of the prompt's tokens were in the prefix cache."""

    def _repr_html_(self) -> str:
        return html.results([self])


class Results(list[RequestOutput]):
    """The results of one call: a list, which a notebook shows with each token marked."""

    @property
    def speculation(self) -> Speculation:
        """Of all their samples together."""
        return sum((o.speculation for result in self for o in result.outputs), Speculation())

    def _repr_html_(self) -> str:
        return html.results(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook keeps this beside the HTML."""
        printer.pretty([*self[: html.MOST_SAMPLES], *[...] * (len(self) > html.MOST_SAMPLES)])


def joined(earlier: RequestOutput, chunk: RequestOutput) -> RequestOutput:
    """A stream's result so far, with one more chunk."""
    samples = {output.index: output for output in earlier.outputs}
    for new in chunk.outputs:
        samples[new.index] = _extended(samples[new.index], new) if new.index in samples else new
    outputs = [samples[index] for index in sorted(samples)]
    return replace(chunk, outputs=outputs, error=chunk.error or earlier.error)


def _extended(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    return replace(
        new,
        text=old.text + new.text,
        reasoning=old.reasoning + new.reasoning,
        token_ids=old.token_ids + new.token_ids,
        logprobs=None if old.logprobs is None else old.logprobs + (new.logprobs or []),
        from_drafter=old.from_drafter + new.from_drafter,
        _text_ends=old._text_ends + [len(old.text) + end for end in new._text_ends],
    )
