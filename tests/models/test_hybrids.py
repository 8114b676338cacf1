"""Nemotron 3 and GLM-5.3 against transformers, and their MTP heads against our own oracle."""

import functools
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
from tests import tiny
from tests.drafters.spy import PROMPTS, draft_logits
from tests.drafters.test_trees import TREE, node_logits, texts_of
from tests.models.paged import TOKENS, packed_logits, paged_logits
from tests.models.test_relatives import _planned
from tests.quantizers import quantize_checkpoint
from tests.restated_heads import Head
from tests.sharding.test_meshes import mesh

NEMOTRON, GLM = tiny.HYBRIDS
EXTENDED = [tiny.extended(model_type) for model_type in tiny.HYBRIDS]


@pytest.fixture(scope="module")
def headed(checkpoint, tmp_path_factory):
    @functools.cache
    def make(model_type, **options):
        folder = tmp_path_factory.mktemp("head")
        return Head(checkpoint(model_type, **options), folder, model_type, **options)

    return make


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in tiny.HYBRIDS),
        tiny.extended(
            NEMOTRON,
            {"layers_block_type": ("linear_attention", "mlp", "full_attention", "moe")}
            | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "n_groups": 1}
            | {"time_step_limit": (0.3, 1.0), "moe_latent_size": None},
        ),
        tiny.extended(
            GLM,
            {"layer_types": ("indexed_attention", "indexed_attention", "linear_attention")}
            | {"indexer_types": ("full", "shared", "full"), "mlp_layer_types": ("dense",) * 3}
            | {"num_hidden_layers": 3, "linear_lower_bound": None, "index_kpool": 3},
        ),
    ],
)
def test_logits_match_transformers(checkpoint, model_type, options):
    expected = tiny.Oracle(folder := checkpoint(model_type, **options)).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(folder), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", EXTENDED)
def test_so_do_the_kernels_in_a_shared_pass(checkpoint, model_type):
    expected = tiny.Oracle(folder := checkpoint(model_type)).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(folder, kernels="interpret"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "format_", "only"),
    [
        tiny.extended(NEMOTRON, "modelopt-nvfp4", ".*"),
        tiny.extended(NEMOTRON, "modelopt-fp8", ".*"),
        tiny.extended(GLM, "fp8-block", r"mlp|1\.self_attn\.(q_|kv_a|o_)"),
        tiny.extended(GLM, "ct-nvfp4", r"\.experts"),
    ],
)
def test_so_do_the_published_formats(checkpoint, tmp_path, model_type, format_, only):
    twin = quantize_checkpoint(checkpoint(model_type), tmp_path, format_, only)
    expected = tiny.Oracle(twin).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(tmp_path, dtype="float32"), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_glm_with_its_tower(checkpoint, tmp_path):
    text = json.loads((checkpoint(GLM) / "config.json").read_text())
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    tower |= {"out_hidden_size": 32, "projection_intermediate_size": 8}

    def build(**changes):
        config = transformers.Glm5NextConfig(text_config=text | changes, vision_config=tower)
        model = tiny.randomise(transformers.Glm5NextForConditionalGeneration(config).eval())
        return model, model(torch.tensor([TOKENS])).logits[0].detach().numpy()

    (model, expected), (_, dense) = build(), build(index_topk=48)
    assert np.abs(expected - dense)[:15].max() < 1e-4 < 0.1 < np.abs(expected - dense)[15:].max()
    model.save_pretrained(tmp_path)
    actual = paged_logits(tmp_path, skip_tokenizer_init=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_nemotron_omni_runs_its_language_model(checkpoint, tmp_path):
    source = checkpoint(NEMOTRON)
    tensors = {f"language_model.{n}": t for n, t in load_file(source / "model.safetensors").items()}
    tensors |= {f"{part}.0.weight": torch.ones(2) for part in ("mlp1", "vision_model.blocks")}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"llm_config": json.loads((source / "config.json").read_text())}
    config["model_type"] = "NemotronH_Nano_Omni_Reasoning_V3"
    (tmp_path / "config.json").write_text(json.dumps(config))
    actual = paged_logits(tmp_path, skip_tokenizer_init=True)
    np.testing.assert_allclose(actual, tiny.Oracle(source).logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        tiny.slow(NEMOTRON, {}),
        tiny.slow(GLM, {"index_share_for_mtp_iteration": True}),
    ],
)
def test_draft_logits_match_the_restated_head(make_llm, headed, monkeypatch, model_type, options):
    """After chunked prefill, any number of accepted drafts, preemption and a slot's reuse."""
    head = headed(model_type, **options)
    make = functools.partial(make_llm, "auto", 3, model=head.folder)
    records, _ = draft_logits(make, monkeypatch, texts_of(head.folder))
    for text, drafts, logits in records[::3]:
        np.testing.assert_allclose(logits, head.logits(text, drafts), atol=1e-4)


@pytest.mark.parametrize("model_type", EXTENDED)
def test_so_do_those_of_its_trees(make_llm, headed, monkeypatch, model_type):
    head = headed(model_type)
    make = functools.partial(make_llm, head.folder, 3, model=head.folder, speculative=TREE)
    for text, path, logits in list(node_logits(make, monkeypatch, texts_of(head.folder)))[::3]:
        np.testing.assert_allclose(logits, head.logits(text, path), atol=1e-4)


@pytest.mark.parametrize("model_type", EXTENDED)
def test_a_mesh_drafts_and_reuses_a_prefix(make_llm, headed, model_type):
    folder = headed(model_type).folder
    llm, oracle = make_llm(folder, 2, model=folder, **mesh(2, 2, experts=True)), tiny.Oracle(folder)
    for ending in range(3):
        prompt = PROMPTS[0][:50] + tiny.prompt(9, ending)
        [result] = llm.generate({"prompt_token_ids": prompt}, tiny.params(9), use_tqdm=False)
        assert result.outputs[0].token_ids == oracle.greedy(prompt, 9)
        assert result.outputs[0].speculation.drafted > 0
    assert result.num_cached_tokens == 48


@pytest.mark.parametrize(
    ("name", "billions", "has_head"),
    [  # The sizes that their makers give, less what is not for text, and less the head.
        tiny.extended("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", 31.6, False),
        tiny.extended("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 120.6, True),
        tiny.extended("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-FP8", 550, True),
        tiny.extended("zai-org--GLM-5.3-Flash", 313.3, True),
    ],
)
def test_a_published_config_is_planned_at_full_size(name, billions, has_head):
    plan = _planned(tiny.CONFIGS / name, 8)
    assert math.isclose(plan.weights.count, billions * 1e9, rel_tol=0.005)
    assert ("MTP head" in tiny.described(plan)) == has_head
    assert plan.weights.quantization


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        (NEMOTRON, {"mlp_bias": True}, "mlp_bias is not supported with moe_latent_size"),
        (GLM, {"index_kpool_always_select_tail": False}, "select_tail=False is not supported"),
        (GLM, {"indexer_types": ["full", "shared"]}, "must follow one of attention"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(
    checkpoint, tmp_path, model_type, changes, message
):
    with pytest.raises(SetupError, match=message):
        make_plan(EngineConfig(model=str(tiny.copy(checkpoint(model_type), tmp_path, **changes))))


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(("stored", "drafts", "used"), [(1, 2, 1), (2, 2, 2), (2, 1, 1)])
def test_each_of_nemotrons_modules_is_two_layers(headed, tmp_path, stored, drafts, used):
    folder = tiny.copy(headed(NEMOTRON).folder, tmp_path, num_nextn_predict_layers=2)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.startswith("mtp.")] * (stored - 1):
        later = name.replace("layers.0", "layers.2").replace("layers.1", "layers.3")
        tensors[later] = tensors[name].clone()
    save_file(tensors, folder / "model.safetensors")
    keys = {"model": folder, "spec_method": "mtp", "spec_tokens": drafts}
    read = make_plan(EngineConfig.from_keywords(keys)).drafting.weights.checkpoint.tensors
    assert {name.split(".")[2] for name in read} == set("0123"[: 2 * used])


@pytest.mark.slow
def test_glms_head_can_be_told_to_share_its_selection(checkpoint, tmp_path):
    """The key belongs in `text_config`."""
    text = json.loads((checkpoint(GLM) / "config.json").read_text())
    config = {"model_type": "glm5_next", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = {"method": "mtp", "num_speculative_tokens": 2, "index_share_for_mtp_iteration": True}
    options = {"model": tmp_path, "load_format": "dummy", "speculative_config": keys}
    assert make_plan(EngineConfig.from_keywords(options)).drafting.drafter.selected == 12 + 4
