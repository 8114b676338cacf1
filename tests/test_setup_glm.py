"""GLM-5.2 in NVFP4 with its DSpark drafter on eight devices, small and whole."""

import itertools

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax

from jspec import LLM, Speculation
from jspec.flags import Parser, engine_keywords
from tests import learned, tiny
from tests.quantizers import quantize_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices"),
]

FLAGS = """--tensor-parallel-size 8 --enable-expert-parallel --spec-method dspark --spec-tokens 7
    --kv-cache-dtype fp8_e4m3 --trust-remote-code --max-model-len auto --max-num-seqs 2"""
PROMPTS = [tiny.prompt(40), tiny.prompt(7)]
SIZES = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "indexer_types": ("full", "shared") * 2,
    "index_topk": 24,
}


def drafter_for(target, folder, texts):
    """Its Markov head knows most of the pairs of tokens in `texts`."""
    sizes = {"block_size": 8, "heads": 8, "kv_heads": 8, "head_dim": 8, "markov_rank": tiny.VOCAB}
    learned.save(folder, "dspark-glm", target, taps=(0, 1, 2, 3, 4), **sizes)
    table = torch.zeros(tiny.VOCAB, tiny.VOCAB)
    for text in texts:
        for index, (first, second) in enumerate(itertools.pairwise(text)):
            table[second, first] = 30 * (index % 10 < 9)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["markov_head.markov_w1.weight"] = torch.eye(tiny.VOCAB)
    tensors["markov_head.markov_w2.weight"] = table
    tensors["confidence_head.proj.bias"] += 9
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_its_output_is_that_of_transformers_with_the_same_rounding(tmp_path):
    source, target = tiny.save(tmp_path / "source", "glm_moe_dsa", **SIZES), tmp_path / "target"
    twin = quantize_checkpoint(source, target, "modelopt-nvfp4", only=r"\.experts\.")
    oracle = tiny.Oracle(twin, fp8_cache=True)
    answers = [oracle.greedy(prompt, 20) for prompt in PROMPTS]
    drafter = drafter_for(twin, tmp_path / "drafter", answers)

    (parser := Parser("", None)).add_engine_flags()
    flags = parser.read([*FLAGS.split(), "--model", str(target), "--spec-model", str(drafter)])
    llm = LLM(**engine_keywords(flags))
    built = llm._plan.drafting.drafter
    assert (len(built.layers), len(built.taps), built.split.ways()) == (3, 5, 8)
    assert "fp4" in llm._plan.weights.quantization.lower()

    outputs = tiny.run(llm, PROMPTS, tiny.params(20, logprobs=0))
    for prompt, answer, output in zip(PROMPTS, answers, outputs, strict=True):
        assert output.token_ids == answer
        exact = log_softmax(oracle.logits(prompt + answer)[-21:-1], -1).max(-1)
        chosen = [step[token].logprob for step, token in zip(output.logprobs, answer, strict=True)]
        np.testing.assert_allclose(chosen, exact, atol=1e-4)
    total = sum((output.speculation for output in outputs), Speculation())
    assert 0.25 < total.accepted / total.drafted < 0.75
