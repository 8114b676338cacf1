"""The template that stands in for DeepSeek-V4's encoder. The texts are what that encoder gives."""

import pytest

from jspec import RequestError
from jspec.api.config import EngineConfig
from jspec.loader.tokenizer import load_tokenizer
from jspec.text.chat import render_chat
from tests import tiny

CALLS = [
    {"id": "1", "function": {"name": "f", "arguments": '{"s": "é\\"", "n": [1, null]}'}},
    {"id": "2", "function": {"name": "g", "arguments": "{}"}},
]
TALK = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": "u"},
    {"role": "assistant", "content": "a", "reasoning": "r"},
    {"role": "user", "content": "v"},
]
OPENING = "<|begin▁of▁sentence|>s"


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """With ordinary bars in place of DeepSeek's wide ones."""
    tokenizer, folder = tiny.tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    repository = EngineConfig(model=str(folder)).open(str(folder))
    tokenizer = load_tokenizer(repository, {"model_type": "deepseek_v4"}, False)

    def render(messages, **options):
        text = render_chat(tokenizer, messages, {"add_generation_prompt": True, **options})
        return text.replace("\uff5c", "|")

    return render


def test_it_reasons_unless_told_not_to_and_forgets_earlier_reasoning(render):
    rest = "<|User|>u<|Assistant|></think>a<|end▁of▁sentence|><|User|>v<|Assistant|>"
    assert render(TALK, reasoning_effort="low") == f"{OPENING}{rest}<think>"
    assert render(TALK, enable_thinking=False) == f"{OPENING}{rest}</think>"
    assert render(TALK, reasoning_effort="none") == f"{OPENING}{rest}</think>"
    assert render(TALK).endswith(f"left unchecked.\n\ns{rest}<think>")
    assert "Effort: Beyond maximum" in render(TALK, reasoning_effort="max")


def test_with_tools_reasoning_is_kept_and_results_follow_the_order_of_their_calls(render):
    results = [{"role": "tool", "tool_call_id": id, "content": f"t{id}"} for id in "21"]
    messages = [*TALK[:2], TALK[2] | {"tool_calls": CALLS}, *results, TALK[3]]
    tools = [{"type": "function", "function": {"name": "f"}}]
    opening, rest = render(messages, tools=tools, reasoning_effort="low").split("<|User|>", 1)
    assert opening.startswith(f"{OPENING}\n\n## Tools\n\nYou have access")
    assert 'Schemas\n\n{"name": "f"}\n\nYou MUST' in opening
    assert rest == (
        'u<|Assistant|><think>r</think>a\n\n<|DSML|tool_calls>\n<|DSML|invoke name="f">\n'
        '<|DSML|parameter name="s" string="true">é"</|DSML|parameter>\n'
        '<|DSML|parameter name="n" string="false">[1, null]</|DSML|parameter>\n</|DSML|invoke>\n'
        '<|DSML|invoke name="g">\n\n</|DSML|invoke>\n</|DSML|tool_calls><|end▁of▁sentence|>'
        "<|User|><tool_result>t1</tool_result>\n\n<tool_result>t2</tool_result>\n\nv"
        "<|Assistant|><think>"
    )


def test_an_unknown_role_is_refused(render):
    with pytest.raises(RequestError, match="The role critic is unknown"):
        render([{"role": "critic", "content": "c"}])
