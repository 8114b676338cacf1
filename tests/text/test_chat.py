"""Small templates with the habits of published ones."""

import json

import pytest
from transformers import AutoTokenizer

from jspec import RequestError
from jspec.loader.hf import read_tokenizer
from jspec.protocol.dialect import Dialect
from jspec.protocol.requests import CHAT, COMPLETIONS, read_call
from jspec.text.prompts import PromptReader
from tests import reciter

READER = PromptReader(reciter.tokenizer("llama_2"), 200)
USER = {"role": "user", "content": "u"}
SYSTEM, DEVELOPER = {"role": "system", "content": "s"}, {"role": "developer", "content": "d"}
KNOWN_ROLES = (
    "{% for m in messages if m.role in ['system', 'user'] %}"
    "{{ m.role }}={{ m.content }} {% endfor %}"
)
ONE_INSTRUCTION = (
    "{% if messages[0].role in ['system', 'developer'] %}[{{ messages[0].content }}]{% endif %}"
    "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
)
BESIDE_THE_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content }} {% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def with_calls(expression):
    return (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        f"{{% set given = c.function.arguments %}}{expression}{{% endfor %}}{{% endfor %}}"
    )


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.fixture(params=["python", "protocol"])
def render(request):
    def python(template, messages, **options):
        return READER.chat(messages, chat_template=template, **options).text

    def protocol(template, messages, **options):
        body = {"messages": messages, "tool_choice": "none", **options}
        return read_call(CHAT, body, READER, Dialect(template), {}).prompts[0].text

    return python if request.param == "python" else protocol


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (KNOWN_ROLES, [DEVELOPER, USER], "system=d user=u "),
        (
            KNOWN_ROLES.replace("'user'", "'developer'"),
            [SYSTEM, DEVELOPER],
            "system=s developer=d ",
        ),
        (ONE_INSTRUCTION, [SYSTEM, DEVELOPER, USER], "[s\n\nd]u"),
        (BESIDE_THE_QUESTION, [SYSTEM, USER, USER], "u s\n\nu "),
        (
            BESIDE_THE_QUESTION,
            [SYSTEM, USER, USER, {"role": "tool", "content": "t"}],
            "u s\n\nu t ",
        ),
    ],
)
def test_instructions_reach_the_model(render, template, messages, expected):
    assert render(template, messages) == expected


@pytest.mark.parametrize("arguments", ['{"x": "é"}', {"x": "é"}])
@pytest.mark.parametrize(
    "expression",
    [
        "{{ given | tojson }}",
        "{{ '' + given }}",
        "{{ given }}",
        '{% for key, value in given.items() %}{{ "{" }}"{{ key }}": "{{ value }}"}{% endfor %}',
    ],
)
def test_an_earlier_call_is_rendered_as_json(render, expression, arguments):
    assert render(with_calls(expression), called(arguments)) == 'u{"x": "é"}'


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (KNOWN_ROLES, [USER], {"tools": TOOLS}, "does not use tools"),
        (KNOWN_ROLES, [USER, {"role": "tool", "content": "u"}], {}, "leaves out .* role 'tool'"),
        (ONE_INSTRUCTION, [USER, SYSTEM], {}, "leaves out .* role 'system'"),
        (with_calls(""), called("{}"), {}, "leaves out an earlier tool call"),
        (KNOWN_ROLES, [USER] * 400_000, {}, "400,000 messages"),
        (KNOWN_ROLES, [{"role": "user", "content": "~" * 10**6}], {}, "characters, too many"),
    ],
)
def test_nothing_is_dropped_in_silence(render, template, messages, options, message):
    with pytest.raises(RequestError, match=message):
        render(template, messages, **options)


def test_reasoning_effort_switches_thinking_unless_the_request_does(render):
    template = "{{ messages[0].content }}{{ enable_thinking }}"
    assert render(template, [USER], reasoning_effort="none") == "uFalse"
    assert render(template, [USER], reasoning_effort="low") == "uTrue"
    named = template.replace("enable_thinking", "reasoning_strength")
    assert render(named, [USER], reasoning_effort="high") == "uhigh"
    assert render(template, [USER]) == "u"
    dialect = Dialect(template, {"enable_thinking": True})
    for variables, expected in ({}, "uFalse"), ({"enable_thinking": True}, "uTrue"):
        body = {"messages": [USER], "reasoning_effort": "none", "chat_template_kwargs": variables}
        assert read_call(CHAT, body, READER, dialect, {}).prompts[0].text == expected


@pytest.mark.parametrize("added", [False, True])
def test_add_special_tokens_is_honoured(added):
    for route, body in (CHAT, {"messages": [USER]}), (COMPLETIONS, {"prompt": "u"}):
        call = read_call(route, body | {"add_special_tokens": added}, READER, Dialect(), {})
        assert (call.prompts[0].tokens[0] == 1) == added


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tmp_path, monkeypatch):
    tokenizer = reciter.tokenizer("byte_level")
    tokenizer.save_pretrained(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    named = json.loads(settings.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    settings.write_text(json.dumps(named))
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)  # Some versions of it are wrong.
    loaded = read_tokenizer(tmp_path, {"model_type": "llama"}, False)
    assert loaded.encode("a big cat") == tokenizer.encode("a big cat")
