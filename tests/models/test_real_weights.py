"""Published checkpoints against transformers."""

import functools

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

from jspec import LLM
from jspec.protocol.output_parser import OutputParser
from jspec.protocol.tools import FORMATS
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped("optimised")]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.3-2b-instruct"
PROMPTS = ["The capital of France is", "def add(a, b):\n    return a + b\n\ndef subtract(a, b):"]


@functools.cache
def expected(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(name), []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        tokens = tokens[0, inputs.input_ids.shape[1] :].tolist()
        outputs.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))
    return outputs


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        tiny.extended(SMALL, None),
        (GPT2, {"model": "distilbert/distilgpt2"}),
        tiny.extended(GPT2, {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
    ],
)
def test_in_float32_greedy_output_is_that_of_transformers(name, drafter):
    config = drafter and {**drafter, "num_speculative_tokens": 4}
    options = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1}
    with LLM(name, speculative_config=config, **options) as llm:
        outputs = [r.outputs[0] for r in llm.generate(PROMPTS, tiny.params(32, ignore_eos=False))]
    assert [(output.token_ids, output.text) for output in outputs] == expected(name)
    if drafter:
        assert all(output.speculation.accepted for output in outputs)
        assert any(o.speculation.accepted < o.speculation.drafted for o in outputs)


def test_in_bfloat16_the_error_is_within_twice_that_of_transformers():
    """Every token is the best or a near-tie, at drafted positions too."""
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4}
    with LLM(SMALL, speculative_config=lookup, max_model_len=64, max_num_seqs=2) as llm:
        assert llm._plan.place.dtype == "bfloat16"
        results = llm.generate(PROMPTS, tiny.params(32, logprobs=0))
    oracles = [tiny.Oracle(SMALL, dtype) for dtype in (torch.float32, torch.bfloat16)]
    for result in results:
        [output] = result.outputs
        text, chosen = result.prompt_token_ids + output.token_ids, (range(32), output.token_ids)
        exact, rounded = (log_softmax(o.logits(text[:-1])[-32:], -1) for o in oracles)
        ours = [step[t].logprob for step, t in zip(output.logprobs, output.token_ids, strict=True)]
        bound = 2 * np.abs(rounded[chosen] - exact[chosen]).max()
        assert 0 < np.abs(ours - exact[chosen]).max() <= bound
        assert (exact.max(-1) - exact[chosen]).max() <= bound
    assert 0 < results.speculation.accepted < results.speculation.drafted


@pytest.mark.extended
def test_granite_calls_a_tool_with_the_logprobs_of_transformers():
    """It takes 10 GB, first in the engine and then in the oracle."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4}
    options = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 1}
    params = tiny.params(32, ignore_eos=False, skip_special_tokens=False, logprobs=0)
    with LLM(GRANITE, speculative_config=lookup, **options) as llm:
        [result] = llm.chat(
            [{"role": "user", "content": "Is it cold in Oslo?"}], params, tools=tools
        )
    [output] = result.outputs
    tokens = output.token_ids
    logits = tiny.Oracle(GRANITE).logits(result.prompt_token_ids + tokens[:-1])[-len(tokens) :]
    assert tokens == logits.argmax(-1).tolist() and output.speculation.accepted > 0
    ours = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
    np.testing.assert_allclose(ours, log_softmax(logits, -1).max(-1), atol=1e-3)
    parts = OutputParser(None, FORMATS["granite"], {}).feed(output.text, final=True)
    assert parts.calls == [("get_weather", {"city": "Oslo"})], output.text
