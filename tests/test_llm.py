import json

import jax
import numpy as np
import pytest

from jspec import LLM, RequestError, SamplingParams, Speculation
from tests import tiny

HELLO = [{"role": "user", "content": "héllo"}]


def test_generate_takes_text_or_token_ids(speculative, oracle):
    tokenizer = speculative.get_tokenizer()
    ids = tokenizer.encode("a café")
    results = speculative.generate(
        ["a café", {"prompt": "a café"}, {"prompt_token_ids": ids}], tiny.params()
    )
    expected = oracle.greedy(ids, 20)
    for result in results:
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (ids, expected)
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert [(r.request_id, r.prompt) for r in results] == [
        ("0", "a café"),
        ("1", "a café"),
        ("2", None),
    ]
    assert speculative.generate([]) == []


def test_chat_applies_the_template_and_runs_past_the_default_limit(speculative):
    params = SamplingParams(temperature=0, ignore_eos=True)
    [result] = speculative.chat(
        HELLO, params, tools=[{"name": "f"}], chat_template_kwargs={"mood": "!"}
    )
    assert result.prompt == "user:héllo;f;!bot:"
    assert len(result.prompt_token_ids + result.outputs[0].token_ids) == tiny.CONTEXT
    assert len(speculative.generate("abc", params)[0].outputs[0].token_ids) == 16

    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}]
    first, second = speculative.chat([HELLO, parts], tiny.params(16))
    assert first.outputs == second.outputs
    assert len(first.outputs[0].token_ids) == 16


def test_a_stream_adds_up_to_the_whole_result(speculative):
    params = tiny.params(40, n=2, temperature=1, seed=5)
    whole = speculative.generate("abc", params) + speculative.chat(HELLO, params)
    chunks = list(speculative.stream(["abc", HELLO], params))
    for request_id, result in zip("01", whole, strict=True):
        own = [chunk for chunk in chunks if chunk.request_id == request_id]
        assert [chunk.finished for chunk in own] == [False] * (len(own) - 1) + [True]
        for output in result.outputs:
            parts = [o for chunk in own for o in chunk.outputs if o.index == output.index]
            assert len(parts) > 1
            assert "".join(part.text for part in parts) == output.text
            assert [token for part in parts for token in part.token_ids] == output.token_ids


def test_generation_config_gives_end_tokens_and_defaults(make_llm, target, oracle, tmp_path):
    prompt = tiny.prompt(10)
    expected = oracle.greedy(prompt, 4)
    settings = {"eos_token_id": [tiny.EOS, expected[-1]], "top_k": 1, "temperature": 0.7}
    (tiny.copy(target, tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    output = tiny.run_one(make_llm(model=tmp_path), prompt, None)
    assert (output.token_ids, output.finish_reason) == (expected, "stop")


def test_dummy_weights_need_only_a_config(target, tmp_path):
    (tmp_path / "config.json").write_bytes((target / "config.json").read_bytes())
    llm = LLM(tmp_path, load_format="dummy", speculative_model=tmp_path, num_speculative_tokens=2)
    output = tiny.run_one(llm, [1, 2, 3], tiny.params(10))
    assert len(set(output.token_ids)) > 1
    assert output.speculation == Speculation(rounds=4, drafted=6, accepted=6)
    with pytest.raises(RequestError, match="Text needs a tokenizer"):
        llm.generate("abc")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "a list of 2"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "one SamplingParams"),
        (lambda llm: llm.generate(HELLO), "use chat"),
        (lambda llm: llm.generate("a" * 10**7), "10,000,000 characters"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate({"prompt_token_ids": [1.5]}), "list of integers"),
        (lambda llm: llm.generate("a", SamplingParams(logit_bias={300: 1})), "0 to 299"),
        (lambda llm: llm.chat("hello"), "must be a list"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"image": 1}]}]), "Only text"),
        (lambda llm: llm.chat(HELLO, chat_template="{{ raise_exception('no') }}"), "refused.*no"),
    ],
)
def test_bad_calls_are_refused(plain, call, message):
    with pytest.raises(RequestError, match=message):
        call(plain)


def test_a_notebooks_64_bit_mode_and_numpy_arguments(make_llm, sibling, oracle):
    with jax.enable_x64(True):
        llm = make_llm(sibling, max_model_len=np.int64(11), seed=np.int64(1))
        assert tiny.run_one(llm, [5], tiny.params()).token_ids == oracle.greedy([5], 10)
