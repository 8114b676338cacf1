"""The families that are built from other families' layers, against transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from tests import tiny
from tests.models.paged import TOKENS, packed_logits, paged_logits

_QUICK = "gemma2", "gemma4_text", "olmo3", "phi3"
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 7.0],
}


@pytest.mark.parametrize("model_type", [t if t in _QUICK else tiny.slow(t) for t in tiny.RELATIVES])
def test_logits_match_transformers(model_type, checkpoint):
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(folder), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", map(tiny.extended, ["gemma4_text", "mistral4"]))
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


def test_stages_do_not_separate_layers_from_their_embeddings(checkpoint):
    folder = checkpoint("gemma4_text", num_kv_shared_layers=0)
    with pytest.raises(SetupError, match="share an embedding"):
        make_plan(EngineConfig(model=str(folder), pipeline_parallel_size=2))
