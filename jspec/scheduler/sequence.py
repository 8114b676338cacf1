"""One sample of one request, from arrival to its last token."""

import math
import time
from array import array
from dataclasses import dataclass, field

from jspec.api.outputs import DraftTree, FinishReason, Logprob, Speculation
from jspec.api.sampling_params import SamplingParams
from jspec.loader.adapters import Adapter
from jspec.plan.processors import Arguments
from jspec.text.detokenizer import Detokenizer
from jspec.text.grammar import Grammar
from jspec.text.restrictions import Restrictions


@dataclass(eq=False, kw_only=True)
class Sequence:
    """While it runs, `num_computed_tokens < len(tokens) < max_length`, and it has pages for all."""

    tokens: list[int]
    """The prompt, then the output."""
    prompt_length: int
    max_length: int
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    key: tuple[int, int] = (0, 0)
    coupled: bool = False
    """Drafter and target share their noise, so its text does not depend on what is drafted."""
    noise_seen: int = 0
    """Trees have been shaped by the shared noise of positions before this one."""
    detokenizer: Detokenizer | None = None
    grammar: Grammar | None = None
    restrictions: Restrictions | None = None
    arguments: Arguments = ()
    """For the engine's logits processors."""
    reports_logits: bool = False
    """In place of logprobs."""
    scoring_temperature: float = 1.0
    """Of its prompt's logprobs."""
    prediction: "array[int]" = field(default_factory=lambda: array("i"))
    cursor: int = 0
    """How far into `prediction` the output has come. It is kept here to outlast preemption."""
    cache_salt: bytes = b""
    """It shares prefixes only with sequences that have the same."""
    adapter: Adapter | None = None
    streamed: bool = False
    """Someone is waiting for each token."""
    news: dict["Sequence", None] = field(default_factory=dict)
    """An ordered set, shared by the sequences of one call, of those with something to report."""

    # The scheduler's.
    slot: int | None = None
    adapter_number: int = 0
    """Where the device holds its adapter, from 1."""
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    """How many tokens the target has run on."""
    observed: int = 0
    """How many a drafter with deferred prefill has."""
    turn: int = 0
    """When it last decoded, by the scheduler's count."""
    ahead: int = 0
    """The most tokens that bursts in flight can add."""
    keys: list[bytes] = field(default_factory=list)
    """Of its pages, for prefix caching."""
    published: int = 0
    """How many of them other sequences can find."""
    snapshot_positions: list[int] = field(default_factory=list)
    """The positions at which prefill is still to stop for a snapshot."""

    # The result so far.
    reused: int = 0
    """How many of its prompt's tokens it found cached."""
    from_drafter: list[bool] = field(default_factory=list)
    """For each token of the output."""
    text_ends: "array[int]" = field(default_factory=lambda: array("i"))
    """The length of the text after each, if there is a tokenizer."""
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    speculation: Speculation = field(default_factory=Speculation)
    tree: DraftTree | None = None
    weight_versions: dict[int, str] = field(default_factory=dict)
    """Each version that it has run on, by the index in the output at which that took over."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    preemptions: int = 0
    # By `time.monotonic`, or 0 until they have happened.
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def unscored(self) -> float:
        """The first position of the prompt whose logprobs are still wanted, or infinity."""
        known = self.prompt_length if self.prompt_logprobs is None else len(self.prompt_logprobs)
        return known if known < self.prompt_length else math.inf

    @property
    def is_coupled(self) -> bool:
        """Where a tree stops depends on its deeper noise. Fresh noise there would bias samples."""
        return self.coupled or len(self.tokens) < self.noise_seen

    @property
    def prefilled(self) -> bool:
        return self.generated > 0 and self.num_computed_tokens == len(self.tokens) - 1

    @property
    def drafter_lags(self) -> bool:
        """Behind by more than the newest two tokens, which it runs itself when it drafts."""
        return self.params.speculate and self.observed < self.num_computed_tokens - 1

    @property
    def awaits_mask(self) -> bool:
        """Its grammar has yet to see its newest token, or to say what may follow."""
        return self.grammar is not None and bool(self.ahead or not self.grammar.prepare().done())

    @property
    def weight_version(self) -> str | None:
        return next(reversed(self.weight_versions.values()), None)

    def append(self, token: int, logprobs: dict[int, Logprob] | None = None) -> None:
        """Take one token. Stopping is decided here, so it never depends on how tokens arrive."""
        if self.params.max_tokens == 0:
            self.finish("length")
            return
        if self.grammar and not self.grammar.advance(token):
            cause = self.grammar.problem or "no token was left"
            self.fail(f"Cannot follow structured_outputs ({cause}). Simplify the request.")
            return
        self.tokens.append(token)
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self.from_drafter.append(False)
        self.num_computed_tokens += 1
        self.news[self] = None
        if logprobs is not None:
            self.logprobs.append(logprobs)
            self.cumulative_logprob += logprobs[token].logprob

        stops, stop_string = token in self.stop_tokens, None
        if self.detokenizer and (not stops or self.params.include_stop_str_in_output):
            may_stop = self.generated > self.params.min_tokens
            stop_string = self.detokenizer.add(token, may_stop=may_stop)
        if self.detokenizer:
            self.text_ends.append(len(self.detokenizer.text))
        if stop_string is not None:
            self.finish("stop", stop_string)
        elif stops:
            self.finish("stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif self.grammar and self.grammar.is_complete:
            self.finish("stop")
        elif len(self.tokens) == self.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        self.news[self] = None
        if self.detokenizer:
            self.detokenizer.finish()

    def fail(self, error: str) -> None:
        self.error = error
        self.finish("error")

    def abort(self) -> None:
        """Leaves the text alone, since a step may be adding to it."""
        if not self.finished:
            self.finish_reason = "abort"
            self.news[self] = None
