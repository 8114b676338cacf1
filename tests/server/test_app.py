"""The routes, through the official client."""

import asyncio
import contextlib
import http.client
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jspec import SamplingParams
from jspec.engine.metrics import Metrics
from jspec.engine.request import make_requests
from jspec.server import sending
from jspec.server.app import MAX_BODY_BYTES
from jspec.server.driver import Driver
from jspec.text import grammar
from jspec.text.prompts import Prompt
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, on completions.
MESSAGES = [{"role": "user", "content": "a bad face, faced by a cafe"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 20}
HEADERS = {"Authorization": "Bearer key", "Content-Type": "application/json"}
NUMBER = {"$defs": {"digit": {"enum": [1, 2]}}, "x-guidance": {"whitespace_flexible": False}} | {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/digit"}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": NUMBER}} for n in ("f", 'g"')]


@pytest.fixture(scope="module")
def llm(make_llm, sibling):
    return make_llm(sibling)


@pytest.fixture
def client(serve, llm):
    with serve(llm) as client:
        yield client


def connect(client):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, 300))


def ask(client, path, body=None, headers=HEADERS):
    with connect(client) as link:
        link.request("GET" if body is None else "POST", path, body, headers)
        response = link.getresponse()
        return response.status, response.read()


def metrics(client):
    families = text_string_to_metric_families(ask(client, "/metrics")[1].decode())
    return {
        (s.name.removeprefix("vllm:"), s.labels.get("finished_reason")): s.value
        for family in families
        for s in family.samples
    }


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_chat_whole_and_streamed_is_the_engines_answer(client, plain):
    options = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 20}
    [expected] = plain.chat(MESSAGES, SamplingParams(logprobs=2, **options), use_tqdm=False)
    request = {
        "model": "alias",
        "messages": MESSAGES,
        "logprobs": True,
        "top_logprobs": 2,
    } | options
    whole = client.chat.completions.create(**request)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
    for choice, output in zip(whole.choices, expected.outputs, strict=True):
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert (
            choice.message.content == output.text == "".join(p.delta.content or "" for p in parts)
        )
        assert len(parts) > 1 and parts[0].delta.role == "assistant"
        assert choice.finish_reason == output.finish_reason == parts[-1].finish_reason
        for entries in choice.logprobs.content, [e for p in parts for e in p.logprobs.content]:
            assert sum(e.logprob for e in entries) == pytest.approx(
                output.cumulative_logprob, abs=1e-3
            )
            assert {len(entry.top_logprobs) for entry in entries} == {2}
    generated = sum(len(output.token_ids) for output in expected.outputs)
    assert whole.usage.total_tokens == len(expected.prompt_token_ids) + generated
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 16

    figures = metrics(client)
    assert figures["generation_tokens_total", None] == 2 * generated
    assert figures["time_to_first_token_seconds_count", None] == 2
    drafts = (figures[f"spec_decode_num_{k}_tokens_total", None] for k in ("accepted", "draft"))
    assert 0 < next(drafts) < next(drafts)
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]


def test_completions_take_several_prompts_and_echo(client, plain):
    prompts = ["abc", tiny.prompt(5)]
    expected = plain.generate(prompts, tiny.params(ignore_eos=False), use_tqdm=False)
    texts = [result.outputs[0].text for result in expected]
    assert [c.text for c in client.completions.create(prompt=prompts, **GREEDY).choices] == texts
    chunks = client.completions.create(prompt="abc", stream=True, stop=texts[0][9:12], **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0].split(texts[0][9:12])[0]

    sampled = GREEDY | {"temperature": 1}
    [echoed] = client.completions.create(prompt="xyz", echo=True, logprobs=1, **sampled).choices
    assert echoed.text.startswith("xyz") and echoed.logprobs.tokens[:3] == [*"xyz"]
    assert echoed.logprobs.token_logprobs[0] is None and echoed.logprobs.token_logprobs[1] < 0


def test_formats_and_forced_tools(client):
    def chat(**options):
        request = GREEDY | {"messages": MESSAGES, "max_tokens": 50} | options
        return client.chat.completions.create(**request).choices[0]

    shaped = chat(response_format={"type": "json_schema", "json_schema": {"schema": NUMBER}})
    assert json.loads(shaped.message.content)["n"] in (1, 2)
    named = chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": 'g"'}})
    [call] = named.message.tool_calls
    assert (named.finish_reason, named.message.content, call.function.name) == (
        "tool_calls",
        None,
        'g"',
    )
    assert json.loads(call.function.arguments)["n"] in (1, 2)
    any_one = chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert any_one.message.tool_calls[0].function.name in ("f", 'g"')
    turn = [named.message.model_dump(), {"role": "tool", "content": "1", "tool_call_id": call.id}]
    assert chat(messages=MESSAGES + turn, tools=TOOLS, tool_choice="none").message.content


def test_prefixes_are_shared_only_within_one_key_and_one_salt(serve, llm):
    def cached(key, **fields):
        request = GREEDY | {"prompt": tiny.prompt(40, seed=77), "extra_body": fields}
        usage = client.with_options(api_key=key).completions.create(**request).usage
        return usage.prompt_tokens_details.cached_tokens

    with serve(llm, keys=["a", "b"]) as client:
        assert [cached(key) for key in "abab"] == [0, 0, 32, 32]
        assert [cached(k, cache_salt=s) for k, s in ("ax", "ay", "bx", "ax")] == [0, 0, 0, 32]


def test_a_server_with_no_key_answers_only_to_its_own_names(serve, llm):
    names = "other.example:80", "127.0.0.1.example", "localhost:80", "[::1]:80", "Mine"
    with serve(llm, keys=[], hosts=["mine"]) as client:
        for path in "/v1/models", "/metrics":
            statuses = [ask(client, path, headers={"Host": name})[0] for name in names]
            assert statuses == [403, 403, 200, 200, 200]


def test_harmless_fields_and_huge_numbers_harm_nothing(client):
    request = GREEDY | {"messages": MESSAGES}
    expected = client.chat.completions.create(**request).choices[0].message.content
    fields = {"priority": 0, "verbosity": "low", "prompt_cache_retention": "24h"}
    fields |= {"prompt_cache_options": {}, "add_special_tokens": False}
    fields |= {"top_k": 10**99, "seed": -(10**99)}
    assert (
        client.chat.completions.create(**request, extra_body=fields).choices[0].message.content
        == expected
    )


def test_a_reader_that_stalls_is_sent_one_piece_late_and_then_dropped(llm, monkeypatch):
    driver, outputs = Driver(tiny.engine(llm), Metrics(tiny.engine(llm), "m")), queue.SimpleQueue()
    requests = make_requests([Prompt(None, [5])], tiny.params(60), llm._plan, llm._entropy)
    try:
        driver.submit(requests, outputs.put, streamed=True, is_behind=lambda: True)
        assert len(outputs.get(timeout=120).outputs[0].token_ids) == 60
    finally:
        driver.stop()

    async def events():
        yield "data"

    async def never(_=None):
        await asyncio.Event().wait()

    ended = threading.Event()
    monkeypatch.setattr(sending, "STALLED_SECONDS", 0)
    stream = sending.EventStream(events(), ended.set)({"type": "http"}, never, never)
    asyncio.run(asyncio.wait_for(stream, 60))
    assert ended.is_set()


def test_a_large_response_is_encoded_in_slices():
    entries = [{"token": f"é{n}", "bytes": (n,)} for n in range(200)]
    body = {"choices": [{"logprobs": {"content": entries}, "none": {}}] * 2, "usage": None}
    assert sending.encode(body) == json.dumps(body)


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "other"}, 404, "Use tiny"),
        ({"temprature": 1}, 400, "Did you mean 'temperature'"),
        ({"temperature": "hot"}, 400, "temperature is 'hot'"),
        ({"messages": "hi"}, 400, "must be list"),
        ({"messages": [3]}, 400, "A conversation must be"),
        ({"messages": None}, 400, "needs messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, 400, "max_model_len"),
        ({"logit_bias": {"1" * 5000: 1}}, 400, "token ids"),
        (dict.fromkeys(map(str, range(20_000)), 1), 400, "no option '0'"),
        ({"priority": 1}, 400, "set it to 0"),
        ({"n": 129}, 400, "at most 128"),
        ({"stop": ["x" * 300]}, 400, "stop strings"),
        ({"tools": TOOLS}, 400, "--enable-auto-tool-choice"),
        ({"tools": [{}]}, 400, "A tool must have"),
        ({"tool_choice": "required"}, 400, "tool_choice is"),
        ({"response_format": {"type": "xml"}}, 400, "response_format is"),
        ({"guided_regex": "a" * 300_000}, 400, "Shorten it"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, 400, "Keep one"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot set"),
    ],
)
def test_a_bad_request_gets_openais_error(client, changes, status, message):
    body = json.dumps(GREEDY | {"messages": MESSAGES} | changes)
    got, answer = ask(client, "/v1/chat/completions", body)
    assert got == status and message in json.loads(answer)["error"]["message"]


def test_and_so_does_bad_http(client):
    too_large = HEADERS | {"Content-Length": str(MAX_BODY_BYTES + 1)}
    for expected, *request in [
        (401, "/v1/models", None, {"Authorization": "Bearer wrong"}),
        (401, "/v1/completions", "{}", {}),
        (400, "/v1/completions", "{"),
        (400, "/v1/completions", "[" * 100_000),
        (415, "/v1/completions", "{}", HEADERS | {"Content-Type": "text/plain"}),
        (413, "/v1/completions", "", too_large),
        (405, "/v1/completions"),
        (404, "/v1/nothing"),
    ]:
        status, answer = ask(client, *request)
        assert (status, set(json.loads(answer)["error"])) == (
            expected,
            {"message", "type", "param", "code"},
        )
    assert ask(client, "/health", headers={})[0] == 200


def test_a_full_queue_refuses_and_a_dead_engine_fails_all_who_wait(serve, make_llm, monkeypatch):
    llm, die = make_llm(), threading.Event()

    def step(**_):
        die.wait(120)
        raise MemoryError

    def status(_=None):
        return ask(client, "/v1/completions", json.dumps({"prompt": "a"}))[0]

    monkeypatch.setattr(tiny.engine(llm), "step", step)
    with serve(llm, max_queued=1) as client, ThreadPoolExecutor(5) as pool:
        stream = client.completions.create(prompt="a", stream=True, **GREEDY)
        waiting = [pool.submit(status) for _ in range(5)]
        wait_until(lambda: any(future.done() for future in waiting))
        die.set()
        assert sorted(future.result() for future in waiting) == [429, 500, 500, 500, 500]
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        assert ask(client, "/health")[0] == status() == 503


@pytest.mark.slow
def test_two_hundred_at_once_with_preemption_and_clients_that_leave(serve, make_llm, with_head):
    folder = with_head("deepseek_v3")
    llm = make_llm(
        folder, 2, model=folder, max_num_seqs=16, block_size=4, num_gpu_blocks_override=60
    )
    prompts = [tiny.prompt(12)[: n % 13] + tiny.prompt(1 + n % 20, seed=n) for n in range(200)]
    options = [
        {"temperature": n % 2, "seed": n, "max_tokens": 5 + n % 13 if n % 10 else 50}
        for n in range(200)
    ]
    options = [each | {"ignore_eos": True} for each in options]
    staying = [n for n in range(200) if n % 10]
    solo = make_llm(model=folder, max_num_seqs=1, enable_prefix_caching=False)
    expected = tiny.run(
        solo, [prompts[n] for n in staying], [SamplingParams(**options[n]) for n in staying]
    )
    together = threading.Barrier(200)

    def request(n):
        body = json.dumps({"prompt": prompts[n], "stream": n % 3 == 0, **options[n]})
        together.wait(120)
        with connect(client) as link:
            link.request("POST", "/v1/completions", body, HEADERS)
            if n % 10 == 0:  # A stream leaves after its first chunk, and another while it waits.
                return link.getresponse().readline() if n % 3 == 0 else time.sleep(2)
            text = link.getresponse().read().decode()
        parts = [part.removeprefix("data: ") for part in text.split("\n\n")]
        answers = (json.loads(part) for part in parts if part not in ("", "[DONE]"))
        return "".join(answer["choices"][0]["text"] for answer in answers)

    with serve(llm) as client, ThreadPoolExecutor(200) as pool:
        texts = list(pool.map(request, range(200)))
        wait_until(lambda: metrics(client)["num_requests_running", None] == 0)
        figures = metrics(client)
    assert [texts[n] for n in staying] == [output.text for output in expected]
    assert figures["request_success_total", "abort"] > 0
    for name in "num_preemptions", "prefix_cache_hits", "spec_decode_num_draft_tokens":
        assert figures[f"{name}_total", None] > 0
    assert figures["kv_cache_usage_perc", None] == 0
    tiny.assert_idle(llm)


def test_no_stream_has_to_wait_while_the_first_grammar_indexes_the_vocabulary(serve, plain):
    grammar._tokenizer.cache_clear()
    with serve(plain) as client:
        assert grammar._tokenizer.cache_info().misses == 1
        options = {"model": "tiny", "prompt": "a", "extra_body": {"guided_regex": "xy"}}
        assert client.completions.create(**options).choices[0].text == "xy"
    assert grammar._tokenizer.cache_info().misses == 1
