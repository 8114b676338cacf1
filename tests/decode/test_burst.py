"""The whole engine with each kind of kernel, in 16 bits, and what its programs allocate."""

import re

import jax
import numpy as np
import pytest
import torch

from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from tests import tiny

PROMPTS = [tiny.prompt(40), tiny.prompt(1), tiny.prompt(17)]


def test_kernels_give_the_targets_output(make_llm, sibling, oracle, plain, kernels):
    llm = make_llm(sibling, kernels=kernels)
    greedy = [oracle.greedy(prompt, 12) for prompt in PROMPTS]
    outputs = tiny.run(llm, PROMPTS, tiny.params(12))
    assert [output.token_ids for output in outputs] == greedy

    seeded = tiny.params(12, temperature=1, seed=4)
    mixed = tiny.run(
        llm, PROMPTS, [tiny.params(12, temperature=1, top_k=1), seeded, tiny.params(12)]
    )
    expected = [greedy[0], tiny.run_one(plain, PROMPTS[1], seeded).token_ids, greedy[2]]
    assert [output.token_ids for output in mixed] == expected
    assert all(0 < o.speculation.accepted < o.speculation.drafted for o in (outputs[0], mixed[0]))

    programs = [compiled.as_text() for compiled in tiny.bursts(llm).values()]
    for name in ("paged_attention", "acceptance"):
        found = {bool(re.search(f'op_name="[^"]*/{name}[/"]', text)) for text in programs}
        assert found == {kernels != "reference"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_sixteen_bits_every_token_is_the_best_or_a_near_tie(make_llm, target, sibling, dtype):
    outputs = tiny.run(make_llm(sibling, dtype=dtype), PROMPTS, tiny.params(40))
    exact, rounded = (tiny.Oracle(target, d) for d in (torch.float64, getattr(torch, dtype)))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens = (prompt + output.token_ids)[:-1]
        logits = exact.logits(tokens)[len(prompt) - 1 :]
        rounding = np.abs(rounded.logits(tokens)[len(prompt) - 1 :] - logits).max()
        assert (logits.max(-1) - logits[np.arange(40), output.token_ids]).max() <= 2 * rounding
        assert output.speculation.accepted > 0


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU backend's traps")
@pytest.mark.as_shipped("sizes", "optimised")
def test_no_program_copies_a_cache_or_a_weight(make_llm, checkpoint):
    wide = checkpoint(
        hidden_size=256, intermediate_size=2048, vocab_size=4096, tie_word_embeddings=True
    )
    llm = make_llm(wide, model=wide, dtype="bfloat16", max_num_seqs=1, num_gpu_blocks_override=4096)
    tiny.run_one(llm, PROMPTS[2], tiny.params(2))
    ready = tiny.engine(llm).runner.ready
    used = {str(key): each.memory_analysis().temp_size_in_bytes for key, each in ready.items()}
    assert len(tiny.bursts(llm)) == 2 and any("catch_up" in name for name in used)
    assert max(used.values()) < llm._plan.memory.parts["target cache"] / 4  # One layer's keys.
    assert used["burst (1 row, 4 drafts)"] < 256 * 2048 * 2  # One of its matrices.


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU backend's traps")
@pytest.mark.as_shipped
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        tiny.slow("qwen3_next", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
        tiny.extended("glm_moe_dsa", {}),
        tiny.extended("qwen4_moe_text", {}),
        tiny.extended("deepseek_v4", {}),
        tiny.extended("glm5_next_text", {}),
        tiny.extended("nemotron_h", {}),
        tiny.slow("gpt_oss", {"quantization": "fp8"}),
    ],
)
def test_no_round_unpacks_its_weights_or_copies_its_state(
    checkpoint, tmp_path, model_type, options
):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 1024}
    folder = tiny.copy(checkpoint(model_type), tmp_path, **sizes)
    options = options | {"load_format": "dummy", "dtype": "bfloat16", "max_num_seqs": 4096}
    options |= {"spec_model": "ngram" if model_type == "gpt_oss" else folder, "spec_tokens": 4}
    plan = make_plan(
        EngineConfig.from_keywords({"model": folder, "max_model_len": tiny.CONTEXT, **options})
    )
    used = tiny.decoding_burst(plan).memory_analysis()
    assert used.temp_size_in_bytes < 512 * 1024 * 2  # One expert's matrix.
    assert plan.memory.parts["target cache"] > 16 * 2**20
