"""Batching, preemption, cancellation and interrupts, through the real engine."""

import contextlib
import gc
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import pytest

from jspec import JspecError, RequestError
from jspec.engine import step
from jspec.engine.output_processor import OutputProcessor
from jspec.executor import runner
from jspec.executor.compiler import Compiler
from jspec.executor.runner import Runner
from jspec.executor.weights import DeviceWeights
from jspec.plan import load
from jspec.scheduler.sequence import Sequence
from tests import tiny

PROMPTS = [tiny.prompt(length) for length in (33, 1, 60, 16, 17, 2, 45)]
IDS = [{"prompt_token_ids": prompt} for prompt in PROMPTS]


@pytest.fixture(scope="module")
def solo(oracle):
    return [oracle.greedy(prompt, 30) for prompt in PROMPTS]


@pytest.fixture
def short_bursts(monkeypatch):
    monkeypatch.setattr(step.Stepper, "_burst_length", lambda *_: 1)


def tokens_of(results):
    return [token for result in results for token in result.outputs[0].token_ids]


@pytest.mark.as_shipped("sizes")
def test_requests_come_and_go_in_one_batch(speculative, solo):
    limits = [30, 3, 30, 1, 17, 30, 8]
    outputs = tiny.run(speculative, PROMPTS, [tiny.params(limit) for limit in limits])
    assert [o.token_ids for o in outputs] == [s[:n] for s, n in zip(solo, limits, strict=True)]
    tiny.assert_idle(speculative)


def test_a_burst_runs_many_rounds_in_one_call(speculative, solo, monkeypatch):
    monkeypatch.setattr(step.Stepper, "_burst_length", lambda *_: 16)
    first, second, *_ = (
        result.outputs[0] for result in speculative.stream(IDS[0], tiny.params(60))
    )
    assert (first.speculation.rounds, second.speculation.rounds) == (1, 17)
    assert (first.token_ids + second.token_ids)[:17] == solo[0][:17]


def test_preempted_requests_equal_solo_runs(make_llm, sibling, plain):
    llm = make_llm(sibling, num_gpu_blocks_override=6, max_num_batched_tokens=32)
    params = tiny.params(30, temperature=1, seed=8, frequency_penalty=1, prompt_logprobs=0)
    results = llm.generate(IDS, params)
    assert tiny.preemptions(llm) > 0
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.outputs[0].token_ids == tiny.run_one(plain, prompt, params).token_ids
        assert [next(iter(entry)) for entry in result.prompt_logprobs[1:]] == prompt[1:]
    tiny.assert_idle(llm)


def test_a_request_at_the_limit_and_one_past_it_harm_no_other(speculative, oracle, solo):
    near, full = tiny.prompt(tiny.CONTEXT - 3), tiny.prompt(tiny.CONTEXT)
    prompts = [
        {"prompt_token_ids": near},
        {"prompt_token_ids": full},
        IDS[0],
        {"prompt_token_ids": [-1]},
        "",
        5,
    ]
    at_limit, too_long, fine, *bad = speculative.generate(prompts, tiny.params(30))
    assert at_limit.outputs[0].token_ids == oracle.greedy(near, 3)
    assert at_limit.outputs[0].finish_reason == "length"
    assert fine.outputs[0].token_ids == solo[0]
    assert "max_model_len=96" in too_long.error
    assert [result.outputs[0].finish_reason for result in (too_long, *bad)] == ["error"] * 4
    with pytest.raises(RequestError, match="max_model_len=96"):
        tiny.run_one(speculative, full, tiny.params())


def test_closing_a_stream_frees_its_pages_and_spares_another(speculative, solo, short_bursts):
    dropped, kept = (
        speculative.stream(IDS[1:4], tiny.params(30)),
        speculative.stream(IDS[0], tiny.params(30)),
    )
    next(dropped)
    first = next(kept)
    assert len(tiny.engine(speculative).schedulers[0].running) == 4
    dropped.close()
    assert len(tiny.engine(speculative).schedulers[0].running) == 1
    assert tokens_of([first, *kept]) == solo[0]
    tiny.assert_idle(speculative)


def test_cancelling_while_the_burst_is_in_flight(speculative, solo, short_bursts, monkeypatch):
    dropped, burst, held = speculative.stream(IDS[2], tiny.params(30)), runner.Runner.launch, []
    next(dropped)

    def cancel_during(self, program, sequences, rounds):
        dropped.close()
        held.extend(sequence.pages != [] for sequence in sequences[0].rows if sequence.finished)
        return burst(self, program, sequences, rounds)

    monkeypatch.setattr(runner.Runner, "launch", cancel_during)
    assert tiny.run_one(speculative, PROMPTS[0], tiny.params(30)).token_ids == solo[0]
    assert held and all(held)
    tiny.assert_idle(speculative)


@pytest.mark.parametrize(
    ("owner", "name"), [(Future, "result"), (Sequence, "append"), (runner.Runner, "start")]
)
def test_ctrl_c_leaves_the_llm_and_its_other_streams_usable(
    speculative, solo, short_bursts, monkeypatch, owner, name
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    bystander = speculative.stream(IDS[0], tiny.params(30))
    first, original = next(bystander), getattr(owner, name)

    def interrupted(*arguments):
        result = original(*arguments)
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(speculative, PROMPTS, tiny.params(30))
    assert tokens_of([first, *bystander]) == solo[0]
    tiny.assert_idle(speculative)
    assert [o.token_ids for o in tiny.run(speculative, PROMPTS, tiny.params(30))] == solo


def test_threads_share_the_engine(speculative, solo, short_bursts):
    together = threading.Barrier(len(PROMPTS))

    def generate(prompt):
        together.wait()
        chunks = list(speculative.stream(prompt, tiny.params(30)))
        return tokens_of(chunks), "".join(chunk.outputs[0].text for chunk in chunks)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        outputs = list(pool.map(generate, PROMPTS))
    decode = speculative.get_tokenizer().decode
    assert outputs == [(tokens, decode(tokens, skip_special_tokens=True)) for tokens in solo]
    tiny.assert_idle(speculative)


def live_bytes():
    """Once every engine's reading thread has let go of its last burst's outputs."""
    for reader in [held._reader for held in gc.get_objects() if type(held) is Runner]:
        with contextlib.suppress(RuntimeError):  # It is closed.
            reader.submit(int).result()
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_close_gives_all_memory_back(make_llm, sibling):
    before = live_bytes()
    with make_llm(sibling) as llm:
        stream = llm.stream(IDS[0], tiny.params(60))
        next(stream)
        unstarted = llm.stream(IDS[0], tiny.params())
        parts = llm._plan.memory.parts
        assert live_bytes() - before == sum(parts.values()) - parts["temporaries"]
    assert live_bytes() == before
    assert [result.outputs[0].finish_reason for result in stream] == ["abort"]
    with pytest.raises(JspecError, match="closed"):
        llm.generate("abc")
    with pytest.raises(JspecError, match="closed"):
        next(unstarted)


def test_an_interrupted_load_gives_all_memory_back(make_llm, sibling, monkeypatch):
    before, read, count = live_bytes(), load.read_weight, iter(range(20))

    def interrupted(*arguments):
        if next(count, None) is None:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(load, "read_weight", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        make_llm(sibling)
    assert caught.traceback  # Still held, as a notebook holds it.
    assert live_bytes() == before


def test_the_next_burst_is_launched_before_this_one_is_read(speculative, solo, monkeypatch):
    """Rows end by their limit, a stop token and a stop string, all unknown to the next launch."""
    monkeypatch.setattr(step.Stepper, "_burst_length", lambda *_: 2)
    monkeypatch.setattr(step, "_AWAITED_BURST", 1e9)  # No round is too slow for it.
    launch, unread = runner.Runner.launch, []

    def spy(self, program, sequences, rounds):
        unread.append(any(sequence.ahead for sequence in sequences[0].rows))
        return launch(self, program, sequences, rounds)

    monkeypatch.setattr(runner.Runner, "launch", spy)
    text = speculative.get_tokenizer().decode(solo[3][:14], skip_special_tokens=True)
    requests = [tiny.params(30)] * len(PROMPTS)
    requests[0], requests[2] = tiny.params(7), tiny.params(30, stop_token_ids=[solo[2][9]])
    requests[3] = tiny.params(30, stop=text)
    outputs = tiny.run(speculative, PROMPTS, requests)
    assert sum(unread) > len(unread) / 2
    assert [o.token_ids for o in outputs] == [
        tokens[: len(o.token_ids)] for o, tokens in zip(outputs, solo, strict=True)
    ]
    assert [o.finish_reason for o in outputs[2:4]] == ["stop"] * 2
    assert [len(o.token_ids) for o in outputs[:3]] == [7, 30, solo[2].index(solo[2][9]) + 1]
    tiny.assert_idle(speculative)


@pytest.mark.background
def test_programs_compile_while_weights_load(make_llm, sibling, monkeypatch):
    compiled, compile_, load = threading.Event(), Compiler.compile, DeviceWeights.load

    def spy(self, program):
        result = compile_(self, program)
        if program.function.__name__ == "burst":
            compiled.set()
        return result

    monkeypatch.setattr(Compiler, "compile", spy)
    monkeypatch.setattr(DeviceWeights, "load", lambda self: compiled.wait(300) and load(self))
    make_llm(sibling).close()
    assert compiled.is_set()


def test_each_pass_of_a_long_prompt_also_advances_every_running_request_with_drafts(
    make_llm, target, oracle, short_bursts, monkeypatch
):
    llm, passes = make_llm(target, max_num_batched_tokens=16), []
    running = llm.stream(IDS[3:6], tiny.params(60))
    pieces = [next(running) for _ in range(6)]
    record = OutputProcessor.record

    def spy(self, batch, output):
        if batch.chunks:
            passes.append((batch, output.rounds.counts[0].tolist()))
        record(self, batch, output)

    monkeypatch.setattr(OutputProcessor, "record", spy)
    long = tiny.prompt(90)
    assert tiny.run_one(llm, long, tiny.params(1)).token_ids == oracle.greedy(long, 1)
    assert [sum(chunk.size for chunk in batch.chunks) for batch, _ in passes] == [16] * 5 + [10]
    # The target drafts for itself, so all four drafts stay. The last pass yields the first token.
    assert [counts for _, counts in passes] == [[5, 5, 5, 0]] * 5 + [[5, 5, 5, 1]]
    pieces += running
    for index, prompt in enumerate(PROMPTS[3:6]):
        assert tokens_of(p for p in pieces if p.request_id == str(index)) == oracle.greedy(
            prompt, 60
        )


def test_a_request_counts_on_no_pages_for_a_neighbours_drafts(plain, monkeypatch):
    """Or the next sweep would take pages that were never reserved, and that may not be there."""
    launch, drafts = step.Stepper._launch, []

    def spy(self, *arguments):
        flight = launch(self, *arguments)
        for s in flight.decoding:
            assert min(len(s.tokens) + s.ahead, s.max_length) <= 16 * len(s.pages)
        drafts.append(flight.dispatch.choice.drafts)
        return flight

    monkeypatch.setattr(step.Stepper, "_launch", spy)
    monkeypatch.setattr(step.Stepper, "_burst_length", lambda *_: 8)
    tiny.run(plain, [[5], [6]], [tiny.params(80), tiny.params(80, prediction=[7] * 50)])
    assert len(drafts) > 1 and all(drafts)
