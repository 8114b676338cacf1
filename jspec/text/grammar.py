"""Follows one sequence through its grammar, and says which tokens may come next.

llguidance is imported late: only requests with a grammar need it.
"""

import copy
import functools
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32

from jspec.api.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text import schemas
from jspec.text.masks import Budget, Mask, Matcher, Scout
from jspec.text.reasoning import THINK, UNTHINK, Channels, Thinking
from jspec.text.spelling import Spelling, spelling_of
from jspec.utils.errors import RequestError

ANY = np.uint32(2**32 - 1)
"""A word of a mask that allows its 32 tokens."""

Check = Callable[[Any], str]
"""Says what is wrong with a whole answer, which it is given as parsed JSON."""

_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^]\\]){0,99}]|\{(\d{1,10})(?:,\d*)?}|.", re.DOTALL)
_STACK_BYTES = 2**29
_stack_size = threading.Lock()  # The setting is the whole process's.


class _Preamble:
    """The reasoning before an answer, which no grammar constrains."""

    def __init__(self, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._spelling: Spelling = spelling_of(tokenizer)
        tag = tokenizer.encode(THINK, add_special_tokens=False)[-1:] if thinking == "may" else []
        self.opener = next((t for t in tag if self._spelling[t] == THINK.encode()), None)
        """A token that may come first, and open the reasoning."""
        self._channels = Channels(is_shaped=True) if thinking == "channels" else None
        self.is_open = thinking in ("open", "channels")
        self._ending = b""  # Enough to hold a part of the closing tag.

    def copy(self) -> Self:
        other = copy.copy(self)
        other._channels = copy.copy(self._channels)
        return other

    def takes(self, token: int) -> bool:
        """Whether the token belongs to it, and not to the answer."""
        opener, self.opener = self.opener, None
        if not self.is_open:
            self.is_open = token == opener
            return self.is_open
        if self._channels:
            piece = self._spelling.text(token, b"")
            self._channels.sort(piece, is_special=token in self._spelling.special)
            self.is_open = not self._channels.is_answering
        else:
            self._ending = self._ending[-len(UNTHINK) :] + self._spelling[token]
            self.is_open = UNTHINK.encode() not in self._ending
        return True


class Grammar:
    """Its own matcher only takes tokens, which is cheap. A `Scout` computes masks on a copy."""

    def __init__(
        self,
        form: StructuredOutputsParams,
        plan: Plan,
        thinking: Thinking,
        check: Check | None = None,
    ) -> None:
        """Waits for the first mask, which all forks share. Raises `RequestError`."""
        if plan.text.tokenizer is None:
            raise RequestError("structured_outputs needs a tokenizer. Load one.")
        vocab, self._ends = plan.target.vocab_size, plan.text.end_tokens
        self.words = -(-vocab // 32)
        try:
            self._tokenizer = _tokenizer(plan.text.tokenizer, vocab, self._ends)
            self._matcher = _compile(self._tokenizer, _grammar(form))
        except (ValueError, RecursionError) as error:
            raise _refusal(str(error)) from error
        self._check = check or _check_for(form, self._matcher)
        self._preamble = _Preamble(thinking, plan.text.tokenizer)
        self._answer: list[int] = []
        self._budget, self._violation = Budget(), ""
        self._scout: Scout | None = None
        self._next: Future[Mask | None] | None = None
        """The answer's next mask, once it has been asked for."""
        if self.prepare().result() is None:
            raise _refusal(self.problem)

    @property
    def is_complete(self) -> bool:
        is_answering = not self._preamble.is_open and self._preamble.opener is None
        return is_answering and self._matcher.is_stopped()

    @property
    def problem(self) -> str:
        scouted = self._scout.error if self._scout else ""
        return _brief(self._violation or self._matcher.get_error() or scouted)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._scout = self._matcher.deep_copy(), None
        other._preamble, other._answer = self._preamble.copy(), self._answer[:]
        return other

    def prepare(self) -> Future[Mask | None]:
        """Start on the next mask, unless that has been done since the last `advance`."""
        if self._next is None:
            self._next = self._usable_scout().next_mask()
        return self._next

    def advance(self, token: int) -> bool:
        """False if the grammar does not allow the token, or has failed. `problem` may say why."""
        if self.problem:
            return False
        if self._preamble.takes(token):
            return True
        if token in self._ends:
            return self._matcher.is_accepting() and self._passes_check()
        if not self._matcher.consume_token(token):
            return False
        self._answer.append(token)
        self._next = None
        if self._scout:
            self._scout.behind.append(token)
        return not self._matcher.is_stopped() or self._passes_check()

    def masks(self, drafts: list[int]) -> UInt32[np.ndarray, "kept+1 words"]:
        """What may follow the text, and each draft up to the first that is forbidden or costly.

        It waits for `prepare`. A grammar that has failed allows anything, and `advance` refuses it.
        """
        if (first := self.prepare().result()) is None:
            return np.full((1, self.words), ANY)
        drafts = drafts[: next((n for n, t in enumerate(drafts) if t in self._ends), None)]
        preamble = self._preamble.copy()
        masks = [self._widened(first, preamble)]
        while drafts and preamble.takes(drafts[0]):
            drafts = drafts[1:]
            masks.append(self._widened(first, preamble))
        if drafts:
            masks += self._usable_scout().look_ahead(drafts, first)
        return np.stack(masks)

    def _widened(self, mask: Mask, preamble: _Preamble) -> Mask:
        if preamble.is_open:
            return np.full(self.words, ANY)
        if preamble.opener is not None:
            mask = mask.copy()
            mask[preamble.opener // 32] |= 1 << preamble.opener % 32
        return mask

    def _usable_scout(self) -> Scout:
        if self._scout is None or not self._scout.is_usable:
            is_costly = bool(self._scout and self._scout.is_costly)
            self._scout = Scout(self._matcher.deep_copy(), self.words, self._budget)
            self._scout.is_costly = is_costly
        return self._scout

    def _passes_check(self) -> bool:
        if self._check:
            try:
                self._violation = self._check(json.loads(self._tokenizer.decode_str(self._answer)))
            except (ValueError, RecursionError) as error:
                self._violation = f"the answer cannot be checked against the schema: {error}"
        return not self._violation


def _brief(problem: str) -> str:
    return " ".join(problem.partition("<state>")[0][:1000].split())[:300]


def _refusal(problem: str) -> RequestError:
    return RequestError(f"Cannot follow structured_outputs: {_brief(problem)}. Correct it.")


def _check_for(form: StructuredOutputsParams, matcher: Matcher) -> Check | None:
    """For a schema of which the grammar enforces only a part."""
    kind, text = form.source
    skipped = [w for w in matcher.get_grammar_warnings() if not w.startswith("Unknown format")]
    if kind == "json" and (skipped or schemas.has_lookaround(text)):
        return functools.partial(schemas.violation, json.loads(text))
    return None


def _compile(tokenizer: Any, grammar: str) -> Matcher:
    """llguidance recurses along references. A long chain of them would overflow a usual stack."""
    import llguidance

    with ThreadPoolExecutor(1) as deep:
        with _stack_size:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = deep.submit(llguidance.LLMatcher, tokenizer, grammar, log_level=0)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _grammar(form: StructuredOutputsParams) -> str:
    import llguidance

    kind, text = form.source
    if kind == "regex" and _most_repeats(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it repeats a part more than {MAX_GRAMMAR_CHARACTERS:,} times")
    if kind != "json":
        return llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
    spacing: Any = {"whitespace_flexible": not form.disable_any_whitespace}
    if form.whitespace_pattern is not None:
        spacing["whitespace_pattern"] = form.whitespace_pattern
    schema = json.dumps(schemas.loosened(json.loads(text)))
    return llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=spacing)


def _most_repeats(pattern: str) -> int:
    """The largest product of nested counts. llguidance would take seconds to spell them out."""
    groups, last = [1], 1
    for part in _REGEX_PART.finditer(pattern):
        if part[0] == "(":
            groups.append(1)
        if part[0] == ")" and len(groups) > 1:
            last = groups.pop()
        else:
            last = min(last * int(part[1]), 2**32) if part[1] else 1
        groups[-1] = max(groups[-1], last)
    return max(groups)


@functools.lru_cache(maxsize=2)
def _tokenizer(tokenizer: Tokenizer, vocab: int, ends: frozenset[int]) -> Any:
    import llguidance.hf

    return llguidance.hf.from_tokenizer(tokenizer, max(vocab, len(tokenizer)), sorted(ends) or None)
