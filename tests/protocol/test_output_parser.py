"""Every parser gives one result, however its text is split."""

import itertools

import numpy as np
import pytest

from jspec.protocol.output_parser import OutputParser, thinking_after
from jspec.protocol.tools import FORMATS, forced

PROPERTIES = {
    "n": {"type": "integer"},
    "s": {"type": "string"},
    "b": {"type": "boolean"},
    "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
SCHEMAS = {"f": {"properties": PROPERTIES}}
F, G = ("f", {"n": 3}), ("g", {})
HERMES = '<tool_call>\n{"name": "f", "arguments": {"n": 3}}\n</tool_call>'
XML = "<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>f<arg_key>n</arg_key><arg_value>3</arg_value></tool_call>"
LLAMA = '{"name": "f", "parameters": {"n": 3}}'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


ONE = '<|tool_call_begin|>function<|tool_sep|>f\n```json\n{"n":\n3}\n```<|tool_call_end|>'
CASES = [  # The reasoning's state, the tool parser and the text; reasoning, content and calls.
    (None, None, " a <think>b</think> ", "", " a <think>b</think> ", []),
    ("may", None, "<think>\nwhy\n</think>\n\nanswer ", "why", "answer ", []),
    ("may", None, " <thin, and no more", "", " <thin, and no more", []),
    ("may", None, "\n<think></think>a</think>", "", "a</think>", []),
    ("open", None, "why \n not\n</think>\n\nanswer", "why \n not", "answer", []),
    ("open", None, "<think>\nwhy</think>a", "why", "a", []),
    ("open", None, "cut </thi", "cut </thi", "", []),
    ("open", None, "", "", "", []),
    ("open", "hermes", f"why\n{HERMES}", "why", "", [F]),
    (None, "hermes", f'Wait.\n{HERMES}\n<tool_call>{{"name": "g"}}', "", "Wait.", [F, G]),
    (None, "hermes", f"{HERMES} Done.\n", "", " Done.", [F]),
    (None, "hermes", 'a <tool_call>{"name": "f", "ar', "", 'a <tool_call>{"name": "f", "ar', []),
    (None, "hermes", "a < b <tool ", "", "a < b <tool ", []),
    (
        None,
        "hermes",
        '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}</tool_call>',
        *("", "", [("f", {"s": "</tool_call>"})]),
    ),
    ("may", "qwen3_xml", f"<think>a</think>b\n{XML}\n{HERMES}", "a", "b", [F, F]),
    (
        None,
        "qwen3_coder",
        "<function=f><parameter=s>\n\n  3\n\n<parameter=b>\nTrue\n</parameter>"
        "<parameter=o>null</parameter><parameter=x>[1]</parameter></function>",
        *("", "", [("f", {"s": "\n  3\n", "b": True, "o": None, "x": [1]})]),
    ),
    ("open", "glm47", f"why</think>{GLM}<tool_call>g</tool_call>", "why", "", [F, G]),
    (
        None,
        "glm45",
        "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value> 3 </arg_value>\n</tool_call>",
        *("", "", [("f", {"s": " 3 "})]),
    ),
    (None, "glm47", GLM[:-9], "", GLM[:-9], []),
    (
        "open",
        "deepseek_v3",
        deepseek(f"w</think>a<|tool_calls_begin|>{ONE}\n{ONE}<|tool_calls_end|>"),
        *("w", "a", [F, F]),
    ),
    (None, "llama3_json", f"<|python_tag|>{LLAMA}; {LLAMA}<|eom_id|>", "", "", [F, F]),
    (None, "llama3_json", f" {LLAMA}", "", "", [F]),
    (None, "llama3_json", '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    (None, "llama3_json", f"Say {LLAMA}", "", f"Say {LLAMA}", []),
    ("open", "forced", f"w</think>[{LLAMA}, {LLAMA}]", "w", "", [F, F]),
]


def split(thinking, parser, pieces):
    format = forced.FORMAT if parser == "forced" else FORMATS.get(parser)
    splitter = OutputParser(thinking, format, SCHEMAS)
    parts = [splitter.feed(piece, final=n == len(pieces)) for n, piece in enumerate(pieces, 1)]
    texts = ("".join(getattr(part, name) for part in parts) for name in ("reasoning", "content"))
    return *texts, [call for part in parts for call in part.calls]


@pytest.mark.parametrize(("thinking", "parser", "text", "reasoning", "content", "calls"), CASES)
def test_any_split_gives_the_expected_parts(thinking, parser, text, reasoning, content, calls):
    halves = ([text[:at], text[at:]] for at in range(len(text) + 1))
    for pieces in [text], [*text, ""], *halves:
        assert split(thinking, parser, pieces) == (reasoning, content, calls)


@pytest.mark.parametrize("parser", [None, *FORMATS])
def test_and_so_does_any_split_of_a_jumble(parser):
    rng = np.random.default_rng(0)
    scraps = [
        *" \n<{a",
        "<think>",
        "</think>",
        "<tool_call>",
        HERMES,
        XML,
        GLM,
        LLAMA,
        deepseek(ONE),
    ]
    for thinking in [None, "open", "may"] * 100:
        text = "".join(rng.choice(scraps, rng.integers(8)))
        cuts = [0, *sorted(rng.integers(len(text) + 1, size=rng.integers(30))), len(text)]
        pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
        assert split(thinking, parser, pieces) == split(thinking, parser, [text])


def test_a_continued_message_goes_on_where_it_is():
    assert thinking_after("<think>a</think>It is", "deepseek_r1", continued=True) is None
    assert thinking_after("<think>Well, it", "qwen3", continued=True) == "open"


def test_text_is_not_held_back_without_cause():
    splitter = OutputParser("open", FORMATS["hermes"], {})
    assert splitter.feed("a b </").reasoning == "a b"
    assert splitter.feed("think> c <d").content == "c <d"


@pytest.mark.parametrize(
    ("prompt", "parser", "expected"),
    [
        ("bot:<think>\n", "qwen3", "open"),
        ("<think>a</think>b user: bot:", "glm45", "may"),
        ("bot:<think>\n\n</think>\n\n", "qwen3", None),
        ("bot:", "deepseek_r1", "open"),
        ("bot:<think>", None, None),
    ],
)
def test_the_prompt_says_where_an_answer_begins(prompt, parser, expected):
    assert thinking_after(prompt, parser) == expected
