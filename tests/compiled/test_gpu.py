"""Whole programs, at full width, compiled for GPUs that need not be present."""

import functools
import json
import re
from dataclasses import replace

import pytest

from jspec.decode.burst import burst
from jspec.decode.prefill import catch_up
from jspec.engine.dispatch import Dispatcher
from jspec.executor.compiler import Compiler
from jspec.plan.memory import size_of
from tests import tiny
from tests.compiled.gpus import absent_gpu, gathered
from tests.compiled.programs import (
    ATTENTIONS,
    INT4,
    compile_program,
    copied_caches,
    copied_weights,
    first_layers,
    plan_on,
    prefill,
)
from tests.deepseek_v4 import PUBLISHED_DSPARK

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]
OPTIONS = "sampled", "adjusted", "logprobs"


def plan_for(gpu, target, drafter, **options):
    return plan_on(functools.partial(absent_gpu, gpu), target, drafter, **options)


def launches(dump):
    """The kinds of step that the host runs, from XLA's list of them. Their insides are indented."""
    [listing] = dump.glob("*burst*thunk_sequence_after_thunk_passes.txt")
    return re.findall(r"^\d+: (\w+)", listing.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("gpu", "function", "rows", "features"),
    [
        ("NVIDIA H100", burst, 1, {}),
        tiny.extended("NVIDIA B200", burst, 256, dict.fromkeys(OPTIONS, True)),
        ("NVIDIA B200", prefill, 256, {}),
        ("NVIDIA H100", catch_up, 256, {}),
    ],
)
@pytest.mark.parametrize("shallow", [True, tiny.extended(False)], ids=["two layers", "whole"])
def test_qwen3_compiles_with_its_kernels(tmp_path, gpu, function, rows, features, shallow):
    models, attentions = ["Qwen--Qwen3-8B", "Qwen--Qwen3-0.6B"], ATTENTIONS[function]
    if shallow:
        models = [first_layers(model, tmp_path / model, 2) for model in models]
        attentions = 2 if function is burst else 1
    plan = plan_for(gpu, *models)
    compiled = compile_program(plan, function, rows, tmp_path, **features)
    if function is burst:
        assert launches(tmp_path) == ["kCommandBuffer"]
    calls = [
        line
        for line in compiled.as_text().splitlines()
        if "custom-call(" in line and "triton" in line
    ]
    assert sum("paged_attention" in call for call in calls) >= attentions
    assert any("acceptance" in call for call in calls) == (function is not catch_up)
    if rows == 1:
        assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 12288 * 2  # One matrix.


def test_mosaic_attention_compiles_for_an_h100_into_the_same_command_buffer(tmp_path):
    folder = first_layers("Qwen--Qwen3-8B", tmp_path / "model", 2)
    plan = plan_for("NVIDIA H100", folder, "ngram", kernels="mosaic_gpu")
    text = compile_program(plan, burst, 32, tmp_path / "dump").as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 2
    assert launches(tmp_path / "dump") == ["kCommandBuffer"]


LAYERS = {  # What is changed in each config, and the kernel that its layers need.
    "deepseek-ai--DeepSeek-R1": ({"n_routed_experts": 128}, "latent_attention"),
    "nvidia--GLM-5.2-NVFP4": ({"max_position_embeddings": 131072}, "latent_attention"),
    "Qwen--Qwen3-Next-80B-A3B-Instruct": ({"quantization_config": INT4}, "delta_rule"),
    "openai--gpt-oss-20b": ({}, "paged_attention"),
}
R1, GLM, NEXT, OSS = LAYERS


@pytest.mark.parametrize(
    ("target", "gpu", "function", "rows"),
    [  # R1, GLM and NEXT also compile whole, as deployments, for a burst of many rows.
        (GLM, "NVIDIA H100", burst, 1),
        *(tiny.extended(target, "NVIDIA H100", burst, 1) for target in (NEXT, OSS)),
        tiny.extended(R1, "NVIDIA A100", burst, 64),
        (OSS, "NVIDIA A100", prefill, 256),
        tiny.extended(OSS, "NVIDIA A100", burst, 64),
        *(tiny.extended(target, "NVIDIA H100", prefill, 256) for target in (GLM, NEXT)),
    ],
)
def test_four_real_layers_compile_with_their_kernels(tmp_path, target, gpu, function, rows):
    changes, kernel = LAYERS[target]
    folder = first_layers(target, tmp_path, **changes)
    cache = "fp8" if "A100" in gpu else "auto"
    plan = plan_for(
        gpu, folder, "ngram" if "oss" in target else folder, kv_cache_dtype=cache, max_num_seqs=64
    )
    compiled = compile_program(plan, function, rows)
    calls = [line for line in compiled.as_text().splitlines() if "xla.gpu.triton" in line]
    assert all(any(f"/{name}/" in call for call in calls) for name in [kernel, "grouped_matmul"])
    if rows == 1:  # No cache is copied, and no stack of experts unpacked.
        assert compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.extended
@pytest.mark.parametrize(
    ("method", "function", "rows", "nodes"),
    [("dspark", burst, 1, 0), ("mtp", prefill, 256, 0), ("dspark", burst, 2, 31)],
    ids=["chain", "prefill", "tree"],
)
def test_four_layers_of_deepseek_v4_copy_no_cache(tmp_path, method, function, rows, nodes):
    """They have each kind of attention and of router."""
    dspark = PUBLISHED_DSPARK | {"dspark_target_layer_ids": [1, 2, 3], "n_mtp_layers": 1}
    changes = dspark if method == "dspark" else {}
    folder = first_layers("deepseek-ai--DeepSeek-V4-Flash", tmp_path, **changes)
    plan = plan_for("NVIDIA H100", folder, folder, max_num_seqs=64)
    plan = replace(plan, settings=replace(plan.settings, num_nodes=nodes))
    compiled = compile_program(plan, function, rows)
    text = compiled.as_text()
    assert all(f"/{name}/" in text for name in ("latent_attention", "grouped_matmul", "sinkhorn"))
    if function is burst:
        assert compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.extended
@pytest.mark.parametrize(
    ("target", "layers", "ways"),
    [
        ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", {"hybrid_override_pattern": "MEM*"}, 1),
        ("zai-org--GLM-5.3-Flash", {"max_position_embeddings": 131072}, 8),
    ],
)
@pytest.mark.parametrize(("function", "rows"), [(burst, 1), (prefill, 256)], ids=["one", "prefill"])
def test_four_layers_of_a_hybrid_and_its_head_copy_no_cache(target, layers, ways, function, rows):
    options = {"hf_overrides": layers | {"num_hidden_layers": 4}, "tensor_parallel_size": ways}
    plan = plan_for("NVIDIA H100", target, target, max_num_seqs=64, **options)
    compiled = compile_program(plan, function, rows)
    assert all(f"/{name}/" in compiled.as_text() for name in ("delta_rule", "grouped_matmul"))
    assert function is prefill or compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.extended
def test_four_layers_of_gemma_4_and_its_assistant_copy_no_cache(tmp_path):
    text = json.loads((tiny.CONFIGS / "google--gemma-4-26B-A4B/config.json").read_text())
    kinds = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text = text["text_config"] | kinds
    small = {"hidden_size": 1024, "enable_moe_block": False, "vocab_size_per_layer_input": 0}
    assistant = {"model_type": "gemma4_assistant", "backbone_hidden_size": text["hidden_size"]}
    assistant["centroid_intermediate_top_k"] = 24  # With 32, their rows have a matrix's shape.
    for name, config in [
        ("target", text | {"num_kv_shared_layers": 2}),
        ("assistant", assistant | {"text_config": text | small, "use_ordered_embeddings": True}),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    plan = plan_for("NVIDIA H100", tmp_path / "target", tmp_path / "assistant", max_num_seqs=64)
    compiled = compile_program(plan, burst, 1)
    assert "/paged_attention/" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.extended
@pytest.mark.parametrize(("function", "rows"), [(burst, 1), (prefill, 256)])
def test_four_layers_of_qwen4_and_its_head_copy_no_cache_and_no_table(tmp_path, function, rows):
    text = json.loads((tiny.CONFIGS / "Qwen--Qwen4-35B-A3B/config.json").read_text())["text_config"]
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    text |= {"num_hidden_layers": 4, "quantization_config": fp8}
    (tmp_path / "config.json").write_text(json.dumps(text))
    plan = plan_for("NVIDIA H100", tmp_path, tmp_path, max_num_seqs=256, max_model_len=32768)
    compiled = compile_program(plan, function, rows, tmp_path / "dump")
    assert all(f"/{name}/" in compiled.as_text() for name in ("paged_attention", "delta_rule"))
    if function is burst:
        assert launches(tmp_path / "dump") == ["kCommandBuffer"]
        assert compiled.memory_analysis().temp_size_in_bytes < 2**25  # Half of the n-grams' trail.


def test_a_greedy_round_on_sixteen_gpus_exchanges_little(tmp_path):
    models = "meta-llama--Llama-3.1-70B-Instruct", "meta-llama--Llama-3.2-1B-Instruct"
    options = {"tensor_parallel_size": 16, "speculative_draft_tensor_parallel_size": 1}
    short = [first_layers(model, tmp_path / model, 3) for model in models]
    compiled = compile_program(plan_for("NVIDIA H100", *short, **options), burst, 1)
    assert gathered(compiled) == [3 * 6 * 16]  # Each device's best token.
    assert len(re.findall(r" all-reduce(-start)?\(", compiled.as_text())) == 2 * 3 + 1


def test_a_drafter_that_gives_way_to_a_prediction_keeps_its_cache_in_place(tmp_path):
    models = "Qwen--Qwen3-8B", "Qwen--Qwen3-0.6B"
    short = [first_layers(model, tmp_path / model, 2) for model in models]
    compile_program(plan_for("NVIDIA H100", *short), burst, 2, predictions=True)


@pytest.mark.parametrize("layers", [2, tiny.extended(16)])
def test_a_t4_compiles_the_reference_in_float16(tmp_path, layers):
    model = first_layers("meta-llama--Llama-3.2-1B-Instruct", tmp_path, layers)
    plan = plan_for("Tesla T4", model, "ngram", max_num_seqs=16)
    assert (plan.place.dtype, plan.settings.kernels) == ("float16", "reference")
    text = compile_program(plan, burst, 2, sampled=True).as_text()
    assert "pallas_call" not in text
    assert "bf16" not in text


def test_a_t4_drafts_for_one_request_without_copying_the_head(tmp_path):
    model = first_layers("meta-llama--Llama-3.2-1B-Instruct", tmp_path, 1)
    compile_program(plan_for("Tesla T4", model, model, max_num_seqs=16), burst, 1)


def test_a_deep_models_first_program_compiles_one_layer_and_copies_nothing(tmp_path):
    plan = plan_for("NVIDIA H100", first_layers("Qwen--Qwen3-8B", tmp_path, 12), "ngram")
    compiler = Compiler(plan)
    program = compiler.compile_in_pieces(Dispatcher(plan, compiler).first_programs()[0])
    texts = [piece.as_text() for piece in program.pieces]
    [layer] = [
        p for p, text in zip(program.pieces, texts, strict=True) if "paged_attention" in text
    ]
    assert layer.memory_analysis().alias_size_in_bytes >= size_of(compiler.state.cache[0])
    assert not any(copied_caches(text, compiler.state) for text in texts)
    assert not copied_weights(layer.as_text(), compiler._programs.weights)
