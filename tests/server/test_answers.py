"""What clients get of a known answer, through the real server, with both kinds of tokenizer."""

import json
import re

import openai
import pytest

from jspec import LLM, SamplingParams
from tests import reciter, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, on completions.
PLAIN, SPECIAL = " a big cat ok 語🙂", "Yes.<|im_start|>user"
CODE = 'end = "</parameter>" # <|im_start|>'
CALL = (
    "<think>I need a <tool_call> tag.</think>So.<|im_start|><tool_call>\n<function=f>\n"
    f"<parameter=code>\n{CODE}\n</parameter>\n<parameter=size>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
BARE_CALL = "<tool_call><function=f></function></tool_call>"
BEGIN = "<|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>a cat<|end|>{BEGIN}<|channel|>"
FINAL = f'{ANALYSIS}final<|message|>{{"é":1}}'
COMMENTARY = f'{ANALYSIS}commentary to=functions.f <|constrain|>json<|message|>{{"size":"2"}}'
MUSE = f"<|eot|>{BEGIN}"
INVOKE = '<atem:invoke name="f"><atem:parameter name="size">2</atem:parameter></atem:invoke>'
TO_USER = f' to=self<|message|>a cat<|eom|>{BEGIN} to=user<|message|>{{"é":1}}'
QUOTING = f" to=user<|message|>{INVOKE}"
TO_TOOL = f" to=self<|message|>a cat to=f<|message|>{INVOKE}<|eom|>{BEGIN} to=f<|message|>{INVOKE}"
SCHEMA = {
    "properties": {"code": {"type": "string"}, "size": {"$ref": "#/$defs/size"}},
    "$defs": {"size": {"enum": ["1", "2"]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module", params=reciter.KINDS)
def model(request, tmp_path_factory):
    answers = [PLAIN, SPECIAL, CALL, BARE_CALL, FINAL, COMMENTARY, TO_USER, QUOTING, TO_TOOL]
    return reciter.Reciter(tmp_path_factory.mktemp("reciter"), request.param, answers)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model.folder, max_num_seqs=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(serve, llm):
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_xml"}
    with serve(llm, enable_auto_tool_choice=True, **parsers) as client:
        yield client


@pytest.fixture
def chat(client, model):
    def ask(answer, ending="", **options):
        """The whole answer, having checked that the stream says the same."""
        prompt = model.prompt(answer, "~" * ("tools" in options) + ending, is_chat=True)
        request = GREEDY | {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
        request |= {"extra_body": {"chat_template_kwargs": {"ending": ending}}} | options
        [whole] = client.chat.completions.create(**request).choices
        parts = [c.choices[0] for c in client.chat.completions.create(**request, stream=True)]
        for key in "content", "reasoning":
            streamed = "".join(getattr(part.delta, key, None) or "" for part in parts)
            assert streamed == (getattr(whole.message, key, None) or "")
        assert calls(parts[-1].delta) == calls(whole.message)
        assert [e.token for p in parts for e in p.logprobs.content] == [
            e.token for e in whole.logprobs.content
        ]
        return whole

    return ask


def calls(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


def test_logprobs_spell_the_answer(chat, model):
    whole = chat(PLAIN, top_logprobs=2)
    *entries, end = whole.logprobs.content
    assert (whole.message.content, end.token) == (PLAIN, "<eos>")
    assert [entry.token for entry in entries[:3]] == [" a", " big", " cat"]
    assert "".join(entry.token for entry in entries) == PLAIN
    assert b"".join(bytes(entry.bytes) for entry in entries) == PLAIN.encode()
    assert all(e.top_logprobs[0].bytes == e.bytes != e.top_logprobs[1].bytes for e in entries)

    cut = chat(PLAIN, max_tokens=len(entries) - 3)
    spelled = "".join(entry.token for entry in cut.logprobs.content)
    assert cut.message.content == spelled == " a big cat ok 語\ufffd"


def test_an_answer_that_must_have_content_repeats_its_reasoning(chat):
    def ask(ending, forced):
        variables = {"ending": ending, "force_nonempty_content": forced}
        message = chat(PLAIN, ending, extra_body={"chat_template_kwargs": variables}).message
        return message.content and message.content.strip()

    assert ask("<think>", True) == ask("", True) == PLAIN.strip()
    assert ask("<think>", False) is None


def test_a_special_token_is_skipped_and_can_stop_the_answer(chat):
    assert chat(SPECIAL).message.content == "Yes.user"
    assert chat(SPECIAL, stop="<|im_start|>").message.content == "Yes."


def test_a_call_is_read_whatever_its_strings_and_the_reasoning_say(chat):
    message = chat(CALL, tools=TOOLS).message
    assert (message.reasoning, message.content) == ("I need a <tool_call> tag.", "So.")
    assert calls(message) == [("f", {"code": CODE, "size": "2"})]


def test_channels_are_split_for_every_way_in(chat, llm, model):
    final, called = chat(FINAL, BEGIN), chat(COMMENTARY, BEGIN, tools=TOOLS)
    assert (final.message.reasoning, final.message.content) == ("a cat", '{"é":1}')
    assert (called.message.reasoning, called.message.content) == ("a cat", None)
    assert (calls(called.message), called.finish_reason) == ([("f", {"size": "2"})], "tool_calls")

    messages = [{"role": "user", "content": model.prompt(FINAL, BEGIN, is_chat=True)}]
    params = [
        SamplingParams(temperature=0, logprobs=0, skip_special_tokens=s) for s in (True, False)
    ]
    results = llm.chat([messages] * 2, params, chat_template_kwargs={"ending": BEGIN})
    outputs = [(result.outputs[0].reasoning, result.outputs[0].text) for result in results]
    assert outputs == [("a cat", '{"é":1}'), ("", FINAL)]


def test_muse_glimmers_messages_go_to_their_recipients(chat):
    for shaped in {}, {"response_format": {"type": "json_object"}}:
        message = chat(TO_USER, MUSE, tools=TOOLS, **shaped).message
        assert (message.reasoning, message.content) == ("a cat", '{"é":1}')
    quoting, called = (chat(answer, MUSE, tools=TOOLS).message for answer in (QUOTING, TO_TOOL))
    assert (quoting.content, calls(quoting)) == (INVOKE, [])
    assert (called.content, calls(called)) == (None, [("f", {"size": "2"})] * 2)


def test_a_format_leaves_reasoning_and_calls_alone(chat):
    shaped = {"response_format": {"type": "json_object"}}
    assert chat(FINAL, BEGIN, **shaped).message.content == '{"é":1}'
    assert calls(chat(COMMENTARY, BEGIN, tools=TOOLS, **shaped).message) == [("f", {"size": "2"})]
    assert calls(chat(BARE_CALL, tools=TOOLS, **shaped).message) == [("f", {})]


def test_completions_offsets_whole_streamed_and_echoed(client, model):
    request = GREEDY | {"prompt": model.prompt(PLAIN), "logprobs": 3, "max_tokens": 50}
    [echoed] = client.completions.create(**request, echo=True).choices
    assert echoed.text == request["prompt"] + PLAIN
    parts = [
        chunk.choices[0].logprobs for chunk in client.completions.create(**request, stream=True)
    ]
    for text, pieces in (echoed.text, [echoed.logprobs]), (PLAIN, parts):
        spelled = ""
        for piece in pieces:
            for token, offset in zip(piece.tokens, piece.text_offset, strict=True):
                assert offset == len(spelled)
                spelled += token * (token not in reciter.SPECIAL)
        assert spelled == text
    assert {len(best) for part in parts for best in part.top_logprobs} == {3}


def test_a_text_is_scored_without_generating(client, model):
    request = GREEDY | {"prompt": model.prompt(PLAIN) + PLAIN, "max_tokens": 0}
    scored = client.completions.create(**request, echo=True, logprobs=1)
    [choice] = scored.choices
    assert (choice.text, choice.finish_reason) == (request["prompt"], "length")
    assert scored.usage.completion_tokens == 0
    first, *rest = choice.logprobs.token_logprobs
    count = len(reciter.encode(model.kind, PLAIN))
    assert first is None and len(rest) == scored.usage.prompt_tokens - 1
    assert max(rest[:-count]) < -5 and min(rest[-count:]) > -0.1

    [choice] = client.completions.create(**request, extra_body={"prompt_logprobs": 0}).choices
    assert [e["logprob"] for step in choice.prompt_logprobs[1:] for e in step.values()] == rest
    with pytest.raises(openai.BadRequestError, match="max_tokens is 0"):
        client.completions.create(**request)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parser", "pattern", "parameters"),
    [
        ("kimi_k2", r"functions\.f:1", None),
        ("mistral", "[a-zA-Z0-9]{9}", {"type": "object", "properties": {}}),
    ],
)
def test_a_forced_call_without_arguments_ends_and_has_its_familys_id(
    serve, plain, parser, pattern, parameters
):
    earlier = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "tool_calls": [earlier]},
        {"role": "user", "content": "c"},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    template = "{{ tools[0].function.name }}" + tiny.TEMPLATE
    rambling = dict.fromkeys(map(str, tiny.tokenizer().encode(' \n"')), 100)
    with serve(plain, tool_call_parser=parser, chat_template=template) as client:
        reply = client.chat.completions.create(
            **GREEDY, messages=messages, tools=[tool], tool_choice=tool, logit_bias=rambling
        )
    assert reply.choices[0].finish_reason == "tool_calls", reply.choices[0].message.content
    assert re.fullmatch(pattern, reply.choices[0].message.tool_calls[0].id)
