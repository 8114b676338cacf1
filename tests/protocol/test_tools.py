"""Every parser reads back any call that is written as its models' templates write it."""

import functools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec.protocol.output_parser import REASONING_PARSERS, OutputParser, thinking_after
from jspec.protocol.tools import FORMATS
from jspec.protocol.tools.values import Parameters


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def qwen(name, arguments):
    def bare(value):
        return dumps(value) if isinstance(value, list | dict) else str(value)

    lines = "".join(f"<parameter={k}>\n{bare(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>\n"


def glm(name, arguments, gap=""):
    bare = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
    pairs = "".join(
        f"<arg_key>{k}</arg_key>{gap}<arg_value>{bare[k]}</arg_value>{gap}" for k in bare
    )
    return f"<tool_call>{name}{gap}{pairs}</tool_call>"


def deepseek(name, arguments):
    begin, separator, end = (
        f"<\uff5ctool\u2581{tag}\uff5c>" for tag in ("call\u2581begin", "sep", "call\u2581end")
    )
    return f"{begin}function{separator}{name}\n```json\n{dumps(arguments)}\n```{end}"


def invoke(outer, mark, name, arguments):
    def parameter(key, value):
        kind = f' string="{dumps(isinstance(value, str))}"' if mark else ""
        bare = value if isinstance(value, str) else dumps(value)
        return f'<{mark}parameter name="{key}"{kind}>{bare}</{mark}parameter>\n'

    lines = "".join(parameter(*pair) for pair in arguments.items())
    call = f'<{mark}invoke name="{name}">\n{lines}</{mark}invoke>'
    return f"<{mark}{outer}>\n{call}\n</{mark}{outer}>"


def gemma(value):
    if isinstance(value, dict):
        pairs = (f"{k if k.isalnum() else gemma(k)}:{gemma(v)}" for k, v in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def kimi(name, arguments):
    call = f"functions.{name}:0<|tool_call_argument_begin|>{dumps(arguments)}<|tool_call_end|>"
    return f"<|tool_calls_section_begin|><|tool_call_begin|>{call}<|tool_calls_section_end|>"


def olmo(name, arguments):
    given = ", ".join(f"{key}={dumps(value)}" for key, value in arguments.items())
    return f"<function_calls>{name}({given})</function_calls>"


def muse(name, arguments):
    body = invoke("function_calls", "atem:", name, arguments)
    return f"<|start|>assistant to={name}<|message|>" + re.sub(' string="(true|false)"', "", body)


WRITERS = {
    "muse_glimmer": muse,
    "granite_toolcall_parser": qwen,
    "deepseek_v32": functools.partial(invoke, "function_calls", "\uff5cDSML\uff5c"),
    "deepseek_v4": functools.partial(invoke, "tool_calls", "\uff5cDSML\uff5c"),
    "minimax_m2": functools.partial(invoke, "minimax:tool_call", ""),
    "gemma4": lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>",
    "granite": lambda n, a: f"<|tool_call|>{dumps([{'name': n, 'arguments': a}])}",
    "granite4": lambda n, a: f"<tool_call>{dumps({'name': n, 'arguments': dumps(a)})}</tool_call>",
    "phi4_mini_json": lambda n, a: f"functools{dumps([{'name': n, 'arguments': a}])}",
    "kimi_k2": kimi,
    "mistral": lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}",
    "olmo3": olmo,
    "hermes": lambda n, a: f"<tool_call>\n{dumps({'name': n, 'arguments': a})}\n</tool_call>",
    "qwen3_xml": qwen,
    "qwen3_coder": qwen,
    "qwen4": qwen,
    "glm47": glm,
    "glm45": lambda n, a: glm(n, a, "\n"),
    "deepseek_v3": deepseek,
    "llama3_json": lambda n, a: dumps({"name": n, "parameters": a}) + "; ",
    "openai": lambda n, a: f"<|channel|>commentary to=functions.{n}<|message|>{dumps(a)}",
}
TAGS = "tool_call function parameter think arg_key arg_value".split()
SCRAPS = [f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")]
SCRAPS += ["<function=g>", "<parameter=z>", "```", "null", "true", "None", *' \n"\\{};2é🙂']
# Nothing can tell a value that holds its own end and the start of the next from two values.
AMBIGUOUS = re.compile(r"</(parameter|arg_value)>\s*(<parameter=|<arg_key>|</.*<(func|tool))", re.S)
STRINGS = st.lists(st.sampled_from(SCRAPS), max_size=6).map("".join)
STRINGS = STRINGS.filter(lambda text: not AMBIGUOUS.search(text))
NESTED = st.dictionaries(STRINGS, st.lists(STRINGS | st.integers(), max_size=2), max_size=2)
VALUES = STRINGS | st.integers() | st.floats(-9, 9) | st.booleans() | st.none() | NESTED
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
SPELLINGS = [
    lambda kind, value: {"type": kind},
    lambda kind, value: {"type": [kind]},
    lambda kind, value: {"const": value},
    lambda kind, value: {"enum": [value, "other"]},
    lambda kind, value: {"$ref": f"#/$defs/{kind}"},
    lambda kind, value: {"allOf": [{"$ref": f"#/$defs/{kind}"}, {"title": "t"}]},
    lambda kind, value: {"oneOf": [{"const": "other"}, {"anyOf": [{"type": kind}]}]},
]
DEFINITIONS = {kind: {"type": kind} for kind in [*KINDS.values(), "null"]}
CALLS = st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=2)


def read(parser, text, schemas, thinking=None, step=7, **marks):
    reader = OutputParser(thinking, FORMATS[parser], schemas, **marks)
    parts = [reader.feed(text[at : at + step]) for at in range(0, len(text), step)]
    parts.append(reader.feed("", final=True))
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), parts[-1].calls


@pytest.mark.parametrize("parser", FORMATS)
@settings(max_examples=40)
@given(CALLS, st.sampled_from(SPELLINGS), st.booleans(), st.booleans())
def test_any_call_is_read_back(parser, given, spelling, is_referred, reasons):
    calls, schemas = [(f"f{n}", arguments) for n, arguments in enumerate(given)], {}
    for name, arguments in calls:
        kinds = {k: spelling(KINDS.get(type(v), "null"), v) for k, v in arguments.items()}
        root = {"$ref": "#/$defs/root"} if is_referred else {"properties": kinds}
        schemas[name] = root | {"$defs": DEFINITIONS | {"root": {"properties": kinds}}}
    thought = f"I need a <tool_call> tag, as in {WRITERS[parser]('g', {})}.".strip() * reasons
    text = f"<think>{thought}</think>" + "".join(WRITERS[parser](*call) for call in calls)
    assert dumps(read(parser, text, schemas, "may")) == dumps([thought, "", calls])


@pytest.mark.parametrize("parser", FORMATS)
def test_an_argument_may_quote_a_whole_call(parser):
    write = WRITERS[parser]
    calls = [("f", {"a": f"Write {write('g', {'x': 1, 'y': 2})}, then stop.", "b": 1})] * 2
    schemas = {"f": {"properties": {"a": {"type": "string"}}}}
    assert read(parser, "".join(write(*call) for call in calls), schemas) == ("", "", calls)


def test_a_forgotten_closing_tag_swallows_no_other_call():
    text = qwen("f", {"a": "x"}).replace("</parameter>\n", "") + qwen("g", {"b": "y"})
    assert read("qwen3_xml", text, {}) == ("", "", [("f", {"a": "x"}), ("g", {"b": "y"})])


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "glm47"])
def test_a_tag_that_the_content_mentions_hides_no_call(parser):
    text = "Use the <tool_call> tag."
    assert read(parser, text + WRITERS[parser]("f", {}), {}) == ("", text, [("f", {})])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"enum": ["auto"]}, {"type": "integer"}]}, "2", 2),
        ({"anyOf": [{"enum": ["None"]}, {"type": "null"}]}, "None", "None"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "integer"], "allOf": [{"type": "string"}]}, "2", "2"),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "2", 2),
        ({"type": "number"}, "1e999", "1e999"),
    ],
)
def test_the_schema_decides_a_type(schema, text, expected):
    for root in {"properties": {"x": schema}}, {"additionalProperties": schema}:
        assert dumps(Parameters(root).typed("x", text)) == dumps(expected)


@pytest.mark.parametrize("step", [1, 7, 999])
@pytest.mark.parametrize(
    ("parser", "prompt", "text"),
    [
        ("gemma4", "<|turn>model\n", "<|channel>thought\nwhy<channel|>so"),
        ("gemma4", "<|channel>thought\n", "why\n<channel|>so"),
        ("mistral", "[/INST]", "[THINK]why[/THINK]so"),
        ("kimi_k2", "<think>", "why</think>so"),
    ],
)
def test_a_family_has_its_own_marks_for_reasoning(parser, prompt, text, step):
    marks, call = REASONING_PARSERS[parser], WRITERS[parser]("f", {"a": 1})
    options = {"thinking": thinking_after(prompt, parser), "step": step, "marks": marks}
    assert read(parser, text + call, {}, **options) == ("why", "so", [("f", {"a": 1})])
    unfinished = text.partition(marks.closers[0])[0]
    assert read(parser, unfinished + call, {}, **options) == ("why", "", [("f", {"a": 1})])


@pytest.mark.parametrize("step", [1, 7, 999])
@pytest.mark.parametrize(
    "text",
    [
        "<think>why</think><response>so</response>{}",
        "<think>\nwhy\n</think>\n<response>\nso{}</response>",
        "Here is my thought process:\nwhy\nHere is my response:\nso{}",
        "Here's my thought process: why Here's my response: so{}",
    ],
)
def test_granite_has_two_ways_to_reason(text, step):
    options = {"thinking": "may", "step": step, "marks": REASONING_PARSERS["granite"]}
    call = WRITERS["granite"]("f", {})
    assert read("granite", text.format(""), {}, **options) == ("why", "so", [])
    assert read("granite", text.format(call), {}, **options) == ("why", "so", [("f", {})])
    plain = "Here is a </response> tag."
    assert read("granite", plain, {}, **options) == ("", plain, [])


@pytest.mark.parametrize(
    ("written", "tools", "meant"),
    [("f.f", "f f.g", "f"), ("f.get", "f", "f"), ("f.get", "f f.g", "f.get"), ("g.f", "f", "g.f")],
)
def test_muse_glimmer_may_add_to_a_tools_name(written, tools, meant):
    schemas = {name: {"properties": {"a": {"type": "string"}}} for name in tools.split()}
    [call] = read("muse_glimmer", muse(written, {"a": "1"}), schemas)[2]
    assert call == (meant, {"a": "1" if meant == "f" else 1})


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (
            "muse_glimmer",
            '<|start|>assistant to=f<|message|><atem:function_calls><atem:invoke name="f">'
            '<atem:parameter name="a" string="true">1</atem:parameter></atem:invoke>\n'
            '<atem:invoke name="g"></atem:invoke></atem:function_calls>',
        ),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "1"}}, {"name": "g", "arguments": {}}]',
        ),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "1"}[TOOL_CALLS]g{}'),
        ("olmo3", "<function_calls>\nf(a='1')\ng()\n</function_calls>"),
        (
            "minimax_m2",
            '<minimax:tool_call><invoke name="f"><parameter name="a" string="true">'
            '1</parameter></invoke>\n<invoke name="g"></invoke></minimax:tool_call>',
        ),
    ],
)
def test_other_ways_to_write_two_calls(parser, text):
    assert read(parser, text, {}) == ("", "", [("f", {"a": "1"}), ("g", {})])


@pytest.mark.parametrize(
    "call", ["f(a=open('x'))", "f(1)", "f(**{})", "f(a={1})", "f(a=1e999)", "f("]
)
def test_python_that_is_no_plain_call_stays_text(call):
    text = f"<function_calls>{call}</function_calls>"
    assert read("olmo3", text, {}) == ("", text, [])
