"""Quantised checkpoints from the files to the logits, and quantising while loading."""

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec import LLM, SetupError
from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.pallas_kernels import Packed
from jspec.plan import make_plan
from jspec.plan.memory import size_of
from tests import tiny
from tests.models.paged import TOKENS, paged_logits
from tests.quantizers import FORMATS, quantize_checkpoint

# The model that each format is tried on, where it is not Qwen3-MoE.
QUICK = {"ct-int4": "qwen3_next", "fp8-block": "deepseek_v3", "mxfp4": "gpt_oss"}
OTHERS = {"modelopt-nvfp4": "glm_moe_dsa", "awq": "mixtral", "gptq": "qwen3_5_moe_text"}


def plan(folder, **options):
    return make_plan(EngineConfig.from_keywords({"model": folder, **options}))


@pytest.mark.parametrize(
    ("model_type", "format_"),
    [
        (QUICK[name], name) if name in QUICK else tiny.slow(OTHERS.get(name, "qwen3_moe"), name)
        for name in FORMATS
    ],
)
def test_logits_are_those_of_the_dequantised_model(checkpoint, tmp_path, model_type, format_):
    twin = quantize_checkpoint(checkpoint(model_type), tmp_path, format_)
    expected = tiny.Oracle(twin).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(tmp_path, dtype="float32"), expected, atol=1e-4)
    assert np.abs(expected - tiny.Oracle(checkpoint(model_type)).logits(TOKENS)).max() > 0.01

    target = plan(tmp_path, dtype="float32").target
    [joined] = target.layers[-1].mlp.experts.gate_and_up.joined
    assert isinstance(joined.weight.get_value(), Packed)
    assert size_of(target) < size_of(plan(twin).target)


@pytest.mark.parametrize(
    ("model_type", "format_"),
    [
        ("qwen3_moe", "gptq-sorted"),
        tiny.extended("phi3", "gptq-sorted"),  # Its checkpoint has fused projections.
        tiny.extended("deepseek_v3", "ct-sorted"),  # It unpacks one of its weights.
    ],
)
def test_groups_in_activation_order(checkpoint, tmp_path, model_type, format_):
    twin = quantize_checkpoint(checkpoint(model_type), tmp_path, format_)
    expected = tiny.Oracle(twin).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(tmp_path, dtype="float32"), expected, atol=1e-4)
    assert "in activation order" in tiny.described(plan(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels",
    ["reference", tiny.extended("interpret"), pytest.param("pallas", marks=pytest.mark.gpu)],
)
def test_the_kernels_run_a_converted_int4_hybrid_with_the_originals_head(
    make_llm, checkpoint, with_head, tmp_path, kernels
):
    twin = quantize_checkpoint(checkpoint("qwen3_next"), tmp_path / "int4", "ct-int4")
    assert main(["convert", str(tmp_path / "int4"), str(tmp_path / "converted")]) == 0
    options = {"model": tmp_path / "converted", "dtype": "float32", "kernels": kernels}
    output = tiny.run_one(make_llm(with_head("qwen3_next"), 7, **options), TOKENS, tiny.params(12))
    assert output.token_ids == tiny.Oracle(twin).greedy(TOKENS, 12)
    assert output.speculation.drafted > 0


@pytest.mark.parametrize(("model_type", "kind"), [("gpt2", "int8"), ("llama", "fp8")])
def test_quantising_while_loading_rounds_each_row(checkpoint, model_type, kind):
    folder = checkpoint(model_type)
    oracle, (top, dtype) = (
        tiny.Oracle(folder),
        {"int8": (127, torch.int8), "fp8": (448, torch.float8_e4m3fn)}[kind],
    )
    for name, weight in oracle.model.named_parameters():
        if weight.ndim == 2 and (".h." in name or ".layers." in name):
            scale = weight.data.abs().amax(int(model_type != "gpt2"), keepdim=True) / top
            codes = weight.data / scale
            weight.data = (codes.round() if kind == "int8" else codes).to(dtype).float() * scale
    actual = paged_logits(folder, quantization=kind)
    np.testing.assert_allclose(actual, oracle.logits(TOKENS), atol=1e-4)


def test_the_drafter_is_quantised_by_its_own_key(target, sibling):
    speculative = {"model": sibling, "num_speculative_tokens": 2, "quantization": "int8"}
    planned = plan(target, speculative_config=speculative)
    assert any(leaf.dtype == np.int8 for leaf in jax.tree.leaves(planned.drafting.drafter))
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(planned.target))


def test_the_option_must_agree_with_the_checkpoint(target, tmp_path):
    quantize_checkpoint(target, tmp_path, "gptq")
    assert "gptq" in tiny.described(plan(tmp_path, quantization="gptq_marlin"))
    for folder, name, found in [(tmp_path, "fp8", "gptq"), (target, "awq", "not quantised")]:
        with pytest.raises(SetupError, match=f"'{name}' does not fit .* which is {found}"):
            plan(folder, quantization=name)


def test_a_quantisers_extra_bias_must_be_zero(target, tmp_path):
    quantize_checkpoint(target, tmp_path, "gptq")
    path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj.bias"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.zeros(48)}, path)
    plan(tmp_path).weights.fetch()
    save_file(tensors | {name: torch.ones(48)}, path)
    with pytest.raises(SetupError, match=f"no place for: {name}"):
        LLM(tmp_path)


@pytest.mark.parametrize("format_", ["ct-int4-asymmetric", "modelopt-nvfp4", "ct-sorted"])
def test_a_config_alone_plans_the_same_bytes(checkpoint, tmp_path, format_):
    source = checkpoint("qwen3_moe")
    quantize_checkpoint(source, tmp_path, format_)
    real, dummy = (size_of(plan(tmp_path, load_format=f).target) for f in ("auto", "dummy"))
    assert real * 0.9 < dummy <= real  # The fixture's scales are wider than published ones.
