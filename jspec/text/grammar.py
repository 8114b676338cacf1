"""Follows one sequence through its grammar, and says which tokens may come next.

llguidance is imported late: only requests with a grammar need it.
"""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32

from jspec.api.structured import StructuredOutputsParams
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.text.prompts import THINK, UNTHINK, Thinking
from jspec.utils.errors import RequestError

ANY = np.uint32(2**32 - 1)
"""A word of a mask that allows its 32 tokens."""

_STACK_BYTES = 2**29
_stack_size = threading.Lock()  # The setting is the whole process's.


class Grammar:
    """A model that reasons first is left alone until it has closed its reasoning."""

    def __init__(self, form: StructuredOutputsParams, plan: Plan, thinking: Thinking) -> None:
        if plan.text.tokenizer is None:
            raise RequestError("structured_outputs needs a tokenizer. Load one.")
        vocab, self._ends = plan.target.vocab_size, plan.text.end_tokens
        self.words = -(-vocab // 32)
        try:
            self._tokenizer = _tokenizer(plan.text.tokenizer, vocab, self._ends)
            self._matcher = _compile(self._tokenizer, _grammar(form))
            problem = self.problem
        except ValueError as error:
            problem = str(error)[:300]
        if problem:
            raise RequestError(f"Cannot follow structured_outputs: {problem}. Correct it.")
        opener = plan.text.tokenizer.encode(THINK, add_special_tokens=False)
        self._opener: int | None = opener[0] if thinking == "may" and len(opener) == 1 else None
        self._thought: bytes | None = b"" if thinking == "open" else None
        """While it reasons: enough of the end to hold a part of the closing tag."""

    @property
    def is_complete(self) -> bool:
        return self._thought is None and self._opener is None and self._matcher.is_stopped()

    @property
    def problem(self) -> str:
        return " ".join(self._matcher.get_error().partition("<state>")[0].split())[:300]

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> bool:
        """False if the grammar does not allow the token, or has failed."""
        opener, self._opener = self._opener, None
        if token == opener:
            self._thought = b""
        elif self._thought is not None:
            text = self._thought + self._tokenizer.decode_bytes([token])
            self._thought = None if UNTHINK.encode() in text else text[-len(UNTHINK) :]
        elif token in self._ends:
            return bool(self._matcher.is_accepting())
        else:
            return bool(self._matcher.consume_token(token))
        return True

    def masks(self, drafts: list[int]) -> UInt32[np.ndarray, "legal+1 words"]:
        """What may follow the text, and each draft up to the first that may not."""
        masks, consumed, before = [self._mask()], 0, (self._opener, self._thought)
        for token in drafts:
            if token in self._ends or not masks[-1][token // 32] >> token % 32 & 1:
                break
            consumed += self._thought is None and token != self._opener
            self.advance(token)
            masks.append(self._mask())
        if consumed:
            self._matcher.rollback(consumed)
        self._opener, self._thought = before
        return np.stack(masks)

    def _mask(self) -> UInt32[np.ndarray, " words"]:
        if self._thought is not None:
            return np.full(self.words, ANY)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self.words).copy()
        if self._opener is not None:
            mask[self._opener // 32] |= 1 << self._opener % 32
        return mask


def _compile(tokenizer: Any, grammar: str) -> Any:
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
    if kind != "json":
        return llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
    spacing: Any = {"whitespace_flexible": not form.disable_any_whitespace}
    if form.whitespace_pattern is not None:
        spacing["whitespace_pattern"] = form.whitespace_pattern
    return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=spacing)


@functools.lru_cache(maxsize=2)
def _tokenizer(tokenizer: Tokenizer, vocab: int, ends: frozenset[int]) -> Any:
    import llguidance.hf

    return llguidance.hf.from_tokenizer(tokenizer, max(vocab, len(tokenizer)), sorted(ends) or None)
