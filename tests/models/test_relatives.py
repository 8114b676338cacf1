"""The families that are built from other families' layers, against transformers."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from tests import muse, tiny
from tests.models.paged import TOKENS, packed_logits, paged_logits

_QUICK = "gemma2", "gemma4_unified_text", "olmo3", "phi3"
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 7.0],
}


def _later(model_type):
    return (tiny.extended if model_type in ("glm4_moe_lite", "ministral3") else tiny.slow)(
        model_type
    )


@pytest.mark.parametrize("model_type", [t if t in _QUICK else _later(t) for t in tiny.RELATIVES])
def test_logits_match_transformers(model_type, checkpoint):
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(folder), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", [tiny.extended("gemma4_text"), tiny.extended("mistral4")])
def test_so_do_the_kernels_in_a_shared_pass(model_type, checkpoint):
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(folder, kernels="interpret"), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "options"), [(64, {}), (32, {"max_model_len": 50})])
def test_max_model_len_picks_longropes_frequencies(tmp_path, trained, options):
    """transformers picks by the length of the text, which lies between the two."""
    rope = {"rope_parameters": _LONGROPE, "original_max_position_embeddings": trained}
    folder = tiny.save(tmp_path, "phi3", **rope)
    assert make_plan(EngineConfig(model=str(folder))).memory.max_model_len == trained
    expected = tiny.Oracle(folder).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(folder, **options), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("wrapper", "model_type", "prefix", "spare"),
    [
        tiny.slow("mistral3", "ministral3", "language_model.model.", "vision_tower.layers.0.w"),
        tiny.extended("kimi_k25", "deepseek_v3", "language_model.model.", "mm_projector.proj.0.w"),
        tiny.extended(
            "gemma4",
            "gemma4_text",
            "model.language_model.",
            "model.language_model.layers.3.self_attn.k_proj.weight",
        ),
    ],
)
def test_a_multimodal_checkpoint(checkpoint, tmp_path, wrapper, model_type, prefix, spare):
    source = checkpoint(model_type)
    tensors = load_file(source / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
    save_file(tensors | {spare: torch.ones(2)}, tmp_path / "model.safetensors")
    text = json.loads((source / "config.json").read_text())
    text |= {"model_type": "kimi_k2"} if wrapper == "kimi_k25" else {}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    actual = paged_logits(tmp_path, skip_tokenizer_init=True)
    np.testing.assert_allclose(actual, tiny.Oracle(source).logits(TOKENS), atol=1e-4)


@pytest.mark.slow
def test_muse_glimmer(tmp_path):
    expected = tiny.Oracle(muse.save_target(tmp_path)).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(tmp_path), expected, atol=1e-4)
    transformers.MuseGlimmerConfig(dtype="bfloat16").save_pretrained(tmp_path / "whole")
    assert 27e9 < _planned(tmp_path / "whole", 4).weights.count < 30e9


def test_stages_do_not_separate_layers_from_their_embeddings(checkpoint):
    folder = checkpoint("gemma4_text", num_kv_shared_layers=0)
    with pytest.raises(SetupError, match="share an embedding"):
        make_plan(EngineConfig(model=str(folder), pipeline_parallel_size=2))


@pytest.mark.parametrize(
    ("name", "billions"),
    [  # The sizes that their makers give, less what is not for text.
        tiny.slow("google--gemma-4-26B-A4B", 25.2),
        tiny.slow("nvidia--Qwen3.6-35B-A3B-NVFP4", 35),
        tiny.extended("nvidia--Gemma-4-31B-IT-NVFP4", 30.7),
        tiny.extended("deepseek-ai--DeepSeek-V3.2", 671),
        tiny.extended("moonshotai--Kimi-K2.5", 1026),
        tiny.extended("MiniMaxAI--MiniMax-M2.5", 229),
    ],
)
def test_a_published_config_is_planned_at_full_size(name, billions):
    plan = _planned(tiny.CONFIGS / name, 8)
    assert math.isclose(plan.weights.count, billions * 1e9, rel_tol=0.02)


@pytest.mark.parametrize(
    "model_type",
    [tiny.extended(t) for t in tiny.RELATIVES if t not in ("deepseek_v32", "minimax_m2")],
)
def test_so_is_the_default_config_of_transformers(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, dtype="bfloat16")
    if model_type == "glm4_moe":
        config.head_dim = 128  # As published. The default would be 42.
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = tiny.class_of(config)(config).num_parameters()
    assert math.isclose(_planned(tmp_path, 4).weights.count, expected, rel_tol=1e-6)


def _planned(folder, ways):
    keywords = {"load_format": "dummy", "tensor_parallel_size": ways, "max_model_len": 2048}
    config = EngineConfig.from_keywords({"model": folder, "speculative_config": "auto", **keywords})
    return make_plan(config, Hardware.named(f"{ways}xH200", 0.9))
