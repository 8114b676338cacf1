"""Follows one sequence through its grammar, and says which tokens may come next.

llguidance is imported late: only servers, and requests with a grammar, need it.
"""

import contextlib
import copy
import functools
import json
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32

from jspec.api.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text import schemas
from jspec.text.masks import Budget, Mask, Matcher, Scout
from jspec.text.preamble import Preamble
from jspec.text.prompts import Prompt
from jspec.utils.errors import RequestError

ANY = np.uint32(2**32 - 1)
"""A word of a mask that allows its 32 tokens."""

_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^]\\]){0,99}]|\{(\d{1,10})(?:,\d*)?}|.", re.DOTALL)
_STACK_BYTES = 2**29
_stack_size = threading.Lock()  # The setting is the whole process's.


class Grammar:
    """Its own matcher only takes tokens, which is cheap. A `Scout` computes masks on a copy."""

    def __init__(self, form: StructuredOutputsParams, plan: Plan, prompt: Prompt) -> None:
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
        self._check = prompt.check or _check_for(form, self._matcher)
        self._preamble = Preamble(prompt, plan.text.tokenizer)
        self._answer: list[int] = []
        self._budget, self._violation = Budget(), ""
        self._scout: Scout | None = None
        self._next: Future[Mask | None] | None = None
        """The answer's next mask, once it has been asked for."""
        if self.prepare().result() is None:
            raise _refusal(self.problem)

    @property
    def is_complete(self) -> bool:
        return not self._preamble.is_open and self._matcher.is_stopped()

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

    def masks(
        self, drafts: list[int], parents: list[int] | None = None
    ) -> UInt32[np.ndarray, "kept+1 words"]:
        """What may follow the text, and each draft of a chain or a tree, while that is affordable.

        It waits for `prepare`. A grammar that has failed allows anything, and `advance` refuses it.
        So does the mask after a forbidden draft, which nothing can reach.
        """
        anything = np.full(self.words, ANY)
        if (first := self.prepare().result()) is None:
            return anything[None]
        masks, preambles = {-1: self._widened(first, self._preamble)}, {-1: self._preamble}
        answers: dict[int, tuple[int, ...]] = {-1: ()}  # What each draft's path adds to the answer.
        links = zip(drafts, parents or range(-1, len(drafts)), strict=False)
        for node, (token, parent) in enumerate(links):
            if parent not in answers or token in self._ends:  # Nothing follows the end.
                continue
            preambles[node] = preambles[parent].copy()
            if not answers[parent] and preambles[node].takes(token):
                answers[node], masks[node] = (), self._widened(first, preambles[node])
            else:
                answers[node] = (*answers[parent], token)
        ahead = {node: tokens for node, tokens in answers.items() if tokens}
        found = self._usable_scout().look_ahead([*ahead.values()], first) if ahead else []
        masks |= {node: mask for node, mask in zip(ahead, found, strict=False) if mask is not None}
        unknown = min([*ahead][len(found) :], default=len(drafts))
        last = max(node for node in masks if node < unknown)
        return np.stack([masks.get(node, anything) for node in range(-1, last + 1)])

    def _widened(self, mask: Mask, preamble: Preamble) -> Mask:
        if preamble.is_open:
            return np.full(self.words, ANY)
        mask = mask.copy()
        for token in preamble.openers:
            mask[token // 32] |= 1 << token % 32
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


def index_vocabulary(plan: Plan) -> None:
    """The first grammar would do this, and stop every Python thread for about a second."""
    if plan.text.tokenizer is not None:
        with contextlib.suppress(Exception):  # A request with a grammar is told of it.
            _tokenizer(plan.text.tokenizer, plan.target.vocab_size, plan.text.end_tokens)


def _brief(problem: str) -> str:
    return " ".join(problem.partition("<state>")[0][:1000].split())[:300]


def _refusal(problem: str) -> RequestError:
    return RequestError(f"Cannot follow structured_outputs: {_brief(problem)}. Correct it.")


def _check_for(form: StructuredOutputsParams, matcher: Matcher) -> schemas.Check | None:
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
