"""Each architecture against transformers, through prefill and paged decoding."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jspec.config import EngineConfig
from jspec.layers import Block, CacheLayout
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from pallas_kernels import compiler_options
from tests import tiny

_STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": _STRETCHED | _LLAMA3, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
    "mistral-windowed": ("mistral", {"sliding_window": 7}),
    "qwen2-windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "mixtral": ("mixtral", {}),
    "qwen3-moe": ("qwen3_moe", {}),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
    "deepseek": ("deepseek_v3", {}),
    "deepseek-lite": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "glm": ("glm_moe_dsa", {}),
    "gemma3": ("gemma3_text", {}),
    "gpt-oss": ("gpt_oss", {}),
}
TOKENS = tiny.prompt(46)


def paged_logits(folder, **options):
    """Logits for TOKENS: 36 in one block, then 5 and 5, with a rejected block in between."""
    plan = make_plan(EngineConfig.from_keywords({"model": folder, **options}))
    load_weights(plan)
    table = jnp.asarray(np.random.default_rng(0).permutation(20)[None, :12])

    def run(model):
        cache, logits = model.init_cache(CacheLayout(20, 4, 1, rewind=5)), []
        for start, tokens in [
            (0, TOKENS[:36]),
            (36, TOKENS[36:41]),
            (41, [9] * 5),
            (41, TOKENS[41:]),
        ]:
            where = jnp.array([start]), jnp.array([len(tokens)]), table
            hidden, _, cache = model(
                Block(jnp.array([tokens]), *where, plan.settings.kernels, jnp.array([0])), cache
            )
            logits.append(model.logits(hidden)[0])
        return jnp.concatenate([logits[0], logits[1], logits[3]])

    return jax.jit(run, compiler_options=compiler_options(plan.hardware.platform))(plan.target)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    model_type, options = CASES[case]
    folder = tiny.save(tmp_path, model_type, **json.loads(json.dumps(options)))
    np.testing.assert_allclose(paged_logits(folder), tiny.Oracle(folder).logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("llama", "bfloat16"), ("gpt2", "bfloat16"), ("opt", "float16")]
)
def test_sixteen_bit_error_is_within_twice_that_of_transformers(model_type, dtype, tmp_path):
    tiny.build(model_type).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    exact = tiny.Oracle(tmp_path, torch.float64).logits(TOKENS)
    theirs = tiny.Oracle(tmp_path, getattr(torch, dtype)).logits(TOKENS) - exact
    ours = paged_logits(tmp_path, skip_tokenizer_init=True) - exact
    assert 1e-4 < np.abs(ours).max() <= 2 * np.abs(theirs).max()


def test_rope_reads_the_older_config_keys():
    folder = tiny.CONFIGS / "meta-llama--Llama-3.2-1B-Instruct"
    plan = make_plan(EngineConfig.from_keywords({"model": folder, "load_format": "dummy"}))
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(folder))
    np.testing.assert_allclose(
        plan.target.layers[0].self_attn.rope.frequencies, expected, rtol=1e-5
    )


@pytest.mark.parametrize(("model_type", "drafter_type"), [("opt", "opt"), ("qwen3", "gpt2")])
def test_any_model_drafts_for_any_other(make_llm, checkpoint, model_type, drafter_type):
    folder = checkpoint(model_type)
    llm = make_llm(checkpoint(drafter_type, noise=0.1), model=folder)
    output = tiny.run_one(llm, TOKENS[:9], tiny.params())
    assert output.token_ids == tiny.Oracle(folder).greedy(TOKENS[:9], 20)
    assert output.speculation.drafted > 0
    assert output.speculation.accepted > 0 or model_type != drafter_type
