"""Published checkpoints, in float32, against transformers' own generate."""

import functools

import pytest
import torch
import transformers

from jspec import LLM
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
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
        (SMALL, None),
        (GPT2, {"model": "distilbert/distilgpt2"}),
        (GPT2, {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
    ],
)
def test_greedy_output_is_that_of_transformers(name, drafter):
    config = drafter and {**drafter, "num_speculative_tokens": 4}
    options = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1}
    with LLM(name, speculative_config=config, **options) as llm:
        outputs = [r.outputs[0] for r in llm.generate(PROMPTS, tiny.params(32, ignore_eos=False))]
    assert [(output.token_ids, output.text) for output in outputs] == expected(name)
    if drafter:
        assert all(output.speculation.accepted for output in outputs)
        assert any(o.speculation.accepted < o.speculation.drafted for o in outputs)
