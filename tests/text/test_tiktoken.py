"""Qwen4's tokenizer from its tiktoken file, and its chats as vLLM writes them."""

import base64
import json

import pytest

from jspec import RequestError, SetupError
from jspec.convert import open_repository
from jspec.loader.tokenizer import load_tokenizer
from jspec.text.chat import render_chat
from jspec.text.spelling import spelling_of

RANKS = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"12", "é".encode()]
ADDED = {261: "<|im_start|>", 262: "<|im_end|>", 265: "<think>"}
OPENING = "<|im_start|>system\nReasoning effort is set to {}.<|im_end|>\n"
ASKED = "<|im_start|>user\nu<|im_end|>\n"
USER = {"role": "user", "content": "u"}


def load(folder, ranks):
    lines = [b"%s %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(ranks)]
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines) + b"\n")
    added = {n: {"content": text, "special": "|" in text} for n, text in ADDED.items()}
    settings = {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_qwen4.Qwen4Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(
        open_repository(str(folder), None, None), {"model_type": "qwen4_moe"}, False
    )


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(tmp_path_factory.mktemp("tiktoken"), RANKS)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    with pytest.raises(SetupError, match="has 260 tokens, and should have 261"):
        load(tmp_path, RANKS[:-1])


def test_tokens_keep_their_numbers_and_digits_stay_apart(tokenizer):
    tokens = tokenizer.encode("<think>abcab 12é<|im_end|>")
    assert tokens == [265, 258, 257, *b" 12", 260, tokenizer.eos_token_id] and tokens[-1] == 262
    assert tokenizer.decode([*tokens, 263], skip_special_tokens=True) == "<think>abcab 12é"
    assert [spelling_of(tokenizer)[token] for token in range(len(RANKS))] == RANKS


@pytest.mark.parametrize(
    ("options", "effort"),
    [
        ({}, "high"),
        ({"reasoning_effort": "low"}, "low"),
        *(({"reasoning_effort": effort}, "off") for effort in ("none", "off")),
        *(({switch: False}, "off") for switch in ("thinking", "enable_thinking")),
    ],
)
def test_the_effort_opens_a_chat(tokenizer, options, effort):
    text = render_chat(tokenizer, [USER], {"add_generation_prompt": True, **options})
    answer = "<|im_start|>assistant\n<think>" + "</think>" * (effort == "off")
    assert text == OPENING.format(effort) + ASKED + answer


def test_results_follow_the_order_of_their_calls(tokenizer):
    arguments = {"f": '{"city": "東京", "units": ["c"]}', "g": "{}"}
    calls = [{"id": n, "function": {"name": n, "arguments": a}} for n, a in arguments.items()]
    answer = {"role": "assistant", "content": " a ", "reasoning": "r\n", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    messages = [{"role": "developer", "content": "d"}, USER, answer, *results, USER]
    expected = (
        f"{OPENING.format('high')}<|im_start|>system\nd<|im_end|>\n{ASKED}"
        "<|im_start|>assistant\n<think>r</think>a<tool_call>\n<function=f>\n<parameter=city>\n東京\n"
        '</parameter>\n<parameter=units>\n["c"]\n</parameter>\n</function>\n</tool_call>'
        "<tool_call>\n<function=g>\n</function>\n</tool_call><|im_end|>\n"
        f"<|im_start|>tool\nF\n<|im_end|>\n<|im_start|>tool\nG\n<|im_end|>\n{ASKED}"
    )
    assert render_chat(tokenizer, messages, {}) == expected
    forgetful = render_chat(tokenizer, messages, {"preserve_thinking": False})
    assert forgetful == expected.replace("<think>r", "<think>")
    listed = render_chat(tokenizer, [USER], {"tools": [{"function": {"name": "東"}}]})
    assert (
        "high.\n\n# Tools\n" in listed
        and '<tools>\n{"function": {"name": "東"}}\n</tools>' in listed
    )


def test_an_effort_that_it_lacks_is_refused(tokenizer):
    with pytest.raises(RequestError, match="xhigh, high, low or none"):
        render_chat(tokenizer, [USER], {"reasoning_effort": "medium"})
