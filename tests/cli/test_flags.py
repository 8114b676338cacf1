"""Flags as vLLM's recipes write them."""

import shlex

import pytest

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.cli.flags import engine_keywords
from jspec.cli.serve import _parser


def read(line):
    return _parser().read(shlex.split(line))


def config(line):
    return EngineConfig.from_keywords(engine_keywords(read(f"--model m {line}")))


@pytest.mark.parametrize(
    "line",
    [
        "--speculative-config.method mtp --speculative_config.num_speculative_tokens=2",
        '-sc.num-speculative-tokens 2 -sc \'{"method": "mtp"}\'',
        "-sc.method=mtp --spec-tokens 2",
    ],
)
def test_dotted_keys_are_those_of_the_json(line):
    assert config(line) == config("""-sc '{"method": "mtp", "num_speculative_tokens": 2}'""")


def test_dotted_values_are_json_or_else_text():
    flag = "--default-chat-template-kwargs"
    flags = read(f"{flag}.a False our/model.v1 {flag}.b.c=[1] {flag}.b.d ./x=y.z")
    assert flags["default_chat_template_kwargs"] == {"a": False, "b": {"c": [1], "d": "./x=y.z"}}
    assert flags["target"] == "our/model.v1"


def test_flags_for_what_jspec_does_its_own_way_get_a_notice(caplog):
    line = """--language-model-only --async-scheduling --mm-encoder-tp-mode data
        --limit-mm-per-prompt.video 0 -cc.pass_config.fuse_rope_kvcache=True --moe-backend triton
        --no-enable-flashinfer-autotune"""
    assert config(line) == config("")
    assert caplog.text.count("has no meaning in jspec") == 7


@pytest.mark.parametrize(
    ("text", "count"), [("2k", 2000), ("2K", 2048), ("16.1k", 16100), ("1M", 1048576)]
)
def test_counts_with_units(text, count):
    parsed = config(f"--max-model-len {text} --max-num-batched-tokens {text}")
    assert parsed.max_model_len == parsed.max_num_batched_tokens == count
    assert EngineConfig.from_keywords({"model": "m", "max_model_len": text}).max_model_len == count


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-sc.method mtp -sc.method ngram", "method is 'mtp' already"),
        ("-sc.method --warm-up", "needs a value"),
        ("-sc.metod mtp", "Did you mean 'method'"),
        ("-sc [] -sc.method mtp", "no key of an object"),
        ("--host.name a", "takes no JSON"),
        ("--pooler-config.task embed", "pooler_config=.* is not supported"),
        ("--max-model-len 2kb", "max_model_len is '2kb'"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(SetupError, match=message):
        config(line)
