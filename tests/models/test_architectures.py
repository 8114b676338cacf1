"""Each architecture against transformers, through prefill and paged decoding."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jspec.api.config import EngineConfig
from jspec.pallas_kernels import has_pallas
from jspec.plan import make_plan
from tests import tiny
from tests.models.paged import TOKENS, packed_logits, paged_logits

_STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SOME_SLIDE = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
CASES = {
    "llama": ("llama", _SOME_SLIDE),
    "llama3": ("llama", {"rope_parameters": _STRETCHED | _LLAMA3, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "smollm3": ("smollm3", {"use_sliding_window": True, "sliding_window": 7}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
    "mistral-windowed": ("mistral", {"sliding_window": 7}),
    "qwen2-windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "ministral": (
        "mistral",
        {
            "sliding_window": 7,
            "head_dim": 8,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "mixtral": ("mixtral", _SOME_SLIDE),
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


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    model_type, options = CASES[case]
    folder = tiny.save(tmp_path, model_type, **json.loads(json.dumps(options)))
    np.testing.assert_allclose(paged_logits(folder), tiny.Oracle(folder).logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "qwen3_next", "glm_moe_dsa"])
def test_blocks_that_share_a_pass_give_the_same_logits(model_type, checkpoint):
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(folder), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma3_text", tiny.slow("gpt2"), tiny.slow("qwen3_next")])
def test_the_kernels_give_the_same_logits_in_a_shared_pass(model_type, checkpoint):
    kernels = "pallas" if has_pallas(jax.devices()[0]) else "interpret"
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(folder, kernels=kernels), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "text_type"), [("gemma3", "gemma3_text"), ("qwen3_5_moe", "qwen3_5_moe_text")]
)
def test_the_language_model_of_a_multimodal_checkpoint(model_type, text_type, tmp_path):
    """Its config and tensors are nested, and Qwen's experts are fused on disk."""
    model = tiny.build(text_type)
    prefix = "language_model.model." if model_type == "gemma3" else "model.language_model."
    tensors = {n.replace("model.", prefix, 1): t.clone() for n, t in model.state_dict().items()}
    tower = "vision_tower" if model_type == "gemma3" else "model.visual"
    save_file(tensors | {f"{tower}.blocks.0.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    config = {"model_type": model_type, "text_config": model.config.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(
        paged_logits(tmp_path, skip_tokenizer_init=True), expected, atol=1e-4
    )


def test_glm_is_not_dense_attention(checkpoint):
    """So the comparison above does test the indexer."""
    sparse, dense = (
        tiny.Oracle(checkpoint("glm_moe_dsa", index_topk=k)).logits(TOKENS) for k in (12, 99)
    )
    assert np.abs(sparse - dense)[:12].max() < 1e-4 < 0.1 < np.abs(sparse - dense)[12:].max()


@pytest.mark.parametrize("model_type", ["llama", tiny.slow("deepseek_v3")])
def test_an_fp8_cache_is_as_one_that_transformers_rounds(checkpoint, model_type):
    folder = checkpoint(model_type)
    oracle, expected = tiny.Oracle(folder), tiny.Oracle(folder, fp8_cache=True).logits(TOKENS)
    assert np.abs(expected - oracle.logits(TOKENS)).max() > 0.01
    np.testing.assert_allclose(paged_logits(folder, kv_cache_dtype="fp8"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        pytest.param("llama", "bfloat16", marks=pytest.mark.as_shipped("optimised")),
        ("gpt2", "bfloat16"),
        ("opt", "float16"),
        *(tiny.extended(model_type, "bfloat16") for model_type in tiny.HYBRIDS),
        *(
            tiny.slow(t, "bfloat16")
            for t in ("qwen3_next", "deepseek_v3", "gemma3_text", "gpt_oss")
        ),
    ],
)
def test_sixteen_bit_error_is_within_twice_that_of_transformers(model_type, dtype, tmp_path):
    tiny.build(model_type).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    exact = tiny.Oracle(tmp_path, torch.float64).logits(TOKENS)
    theirs = tiny.Oracle(tmp_path, getattr(torch, dtype)).logits(TOKENS) - exact
    ours = paged_logits(tmp_path, quick=False, skip_tokenizer_init=True) - exact
    assert 1e-4 < np.abs(ours).max() <= 2 * np.abs(theirs).max()


def test_linear_rope_scaling_stretches_the_context(checkpoint, tmp_path):
    scaling = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
    folder = tiny.copy(checkpoint(), tmp_path, max_position_embeddings=32, rope_parameters=scaling)
    assert len(TOKENS) > 32
    assert make_plan(EngineConfig(model=str(folder))).memory.max_model_len == 128
    np.testing.assert_allclose(paged_logits(folder), tiny.Oracle(folder).logits(TOKENS), atol=1e-4)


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
