"""The engine as users run it: adapting, in programs of many sizes, compiled in the background."""

import threading
from concurrent.futures import wait

import pytest

from jspec.engine import buckets
from jspec.engine.draft_control import DraftControl
from jspec.executor.compiler import Compiler
from jspec.executor.runner import Runner
from tests import tiny

pytestmark = [pytest.mark.adaptive, pytest.mark.as_shipped, pytest.mark.background]
PROMPTS = [tiny.prompt(length) for length in (33, 1, 60, 16, 17, 2)]


@pytest.fixture
def launched(monkeypatch):
    """The capacity of each program that runs, and how many sequences it decodes."""
    launch, seen = Runner.launch, []

    def spy(self, program, batches, rounds):
        seen.append((program.capacity, len(batches[0].decoding)))
        return launch(self, program, batches, rounds)

    monkeypatch.setattr(Runner, "launch", spy)
    return seen


def staggered(llm, params):
    """Each request arrives after a step of the one before."""
    streams, tokens = [], []
    for prompt in PROMPTS:
        streams.append(llm.stream({"prompt_token_ids": prompt}, params))
        tokens.append(next(streams[-1]).outputs[0].token_ids)
    for own, stream in zip(tokens, streams, strict=True):
        own += [token for result in stream for token in result.outputs[0].token_ids]
    return tokens


def test_requests_never_wait_for_a_second_program(make_llm, sibling, oracle, monkeypatch, launched):
    allowed, compile_, bursts = threading.Event(), Compiler.compile, []

    def held(self, program):
        if program.settings and (bursts.append(program) or len(bursts) > 1):
            assert allowed.wait(600)
        return compile_(self, program)

    monkeypatch.setattr(Compiler, "compile", held)
    monkeypatch.setattr(buckets, "_PACKED_ROWS_ON_CPU", 4)
    monkeypatch.setattr(DraftControl, "is_long_job", True)  # The sibling is too large to pay.
    expected = [oracle.greedy(prompt, 30) for prompt in PROMPTS]
    with make_llm(sibling, 1, max_num_seqs=6, max_num_batched_tokens=32) as llm:
        try:
            assert staggered(llm, tiny.params(30)) == expected
            assert [o.token_ids for o in tiny.run(llm, PROMPTS, tiny.params(30))] == expected
            assert {capacity for capacity, _ in launched} == {bursts[0].capacity}
            assert max(decoded for _, decoded in launched) == 4  # The six took turns.
        finally:
            allowed.set()

        compiler = tiny.engine(llm).runner.compiler
        while not compiler.is_idle or compiler._wishes:
            wait(compiler.started.values())
        launched.clear()
        monkeypatch.setattr(compiler, "wish", lambda _: None)  # They would outlast the test.
        assert staggered(llm, tiny.params(30)) == expected
        assert any(capacity.drafts and decoded for capacity, decoded in launched)
        assert any(decoded == 6 and not capacity.tokens for capacity, decoded in launched)
        tiny.assert_idle(llm)
