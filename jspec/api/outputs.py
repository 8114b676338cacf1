"""What generation returns."""

import math
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal

from jspec.api.display import html, plots, trees

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """By default under the target's own distribution. `logprobs_mode` chooses another."""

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
    trees: int = field(default=0, compare=False, repr=False)
    """The rounds that verified a tree. Each adds its depth to `drafted`."""
    branched: int = field(default=0, compare=False, repr=False)
    """Those of them that accepted a draft which was not the drafter's first choice."""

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
            self.trees + other.trees,
            self.branched + other.branched,
        )


def count_rounds(rounds: list[tuple[int, int]]) -> Speculation:
    """From each round's numbers of drafts made and accepted."""
    drafted, accepted = [n for n, _ in rounds], [n for _, n in rounds]
    made, kept = (
        tuple(sum(n > position for n in counts) for position in range(max(counts, default=0)))
        for counts in (drafted, accepted)
    )
    return Speculation(len(rounds), sum(drafted), sum(accepted), made, kept)


def _add(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(a, b, fillvalue=0)))


@dataclass(frozen=True, repr=False)
class DraftTree:
    """The drafts of one round. Printed or shown, it is drawn with the accepted path marked."""

    token_ids: list[int]
    parents: list[int]
    """The node that each follows, or -1 for the text before the round."""
    accepted: list[int]
    """The nodes that were accepted, in order."""
    texts: list[str]
    """Each node's token as text, or its id if there is no tokenizer."""

    def __repr__(self) -> str:
        return trees.as_text(self)

    def _repr_html_(self) -> str:
        return html.tree(trees.lines(self))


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
    """What a model that answers in messages, as gpt-oss does, has written before its `text`."""
    tree: DraftTree | None = field(default=None, compare=False, repr=False)
    """If rounds have verified trees: the first of those in which most drafts were accepted."""
    weight_versions: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    """Each version of the weights that wrote some of it, by the index of its first token."""

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _repr_html_(self) -> str:
        return html.completion(self)


@dataclass(frozen=True)
class RequestMetrics:
    """Of a request's first sample. A `_ts` is by `time.monotonic`, or 0 if it is yet to come."""

    arrival_time: float
    """By `time.time`."""
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    num_generation_tokens: int
    num_preemptions: int

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts and self.first_token_ts - self.queued_ts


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
    metrics: RequestMetrics | None = field(default=None, compare=False, repr=False)
    weight_version: str | None = field(default=None, compare=False, repr=False)
    """Of the weights that made its newest token."""
    _is_cumulative: bool = field(default=False, compare=False, repr=False)

    def _repr_html_(self) -> str:
        return html.results([self])


@dataclass(frozen=True)
class ChoiceOutput:
    """How likely each choice is to follow one prompt."""

    logprobs: dict[str, float]
    """Each is the sum over all of the choice's tokens. There are none if there is an `error`."""
    error: str | None = None

    @property
    def choice(self) -> str | None:
        """The most likely."""
        return max(self.logprobs, key=self.logprobs.__getitem__, default=None)

    @property
    def probabilities(self) -> dict[str, float]:
        """Scaled to add up to 1."""
        best = max(self.logprobs.values(), default=0)
        weights = {choice: math.exp(value - best) for choice, value in self.logprobs.items()}
        total = sum(weights.values())
        return {choice: weight / total for choice, weight in weights.items()}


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
    if chunk._is_cumulative:
        return chunk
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
