"""Whole programs, at full size, compiled for GPUs that need not be present."""

import functools
import math
import re

import pytest
from jax.experimental.topologies import get_topology_desc

from jspec.decode.burst import burst
from jspec.decode.prefill import catch_up, prefill
from jspec.plan.hardware import Hardware
from tests import tiny
from tests.compiling import ATTENTIONS, INT4, compile_program, first_layers, plan_on

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]

GPUS = {  # Compute capability, shared memory per block, memory.
    "NVIDIA H100": ("major:9 feature_extension:ACCELERATED_FEATURES", 232448, 80e9),
    "NVIDIA B200": ("major:10 feature_extension:ACCELERATED_FEATURES", 232448, 180e9),
    "NVIDIA A100": ("major:8", 166912, 80e9),
    "NVIDIA L4": ("major:8 minor:9", 101376, 24e9),
    "Tesla T4": ("major:7 minor:5", 65536, 16e9),
}


def absent_gpu(name, count=1):
    pytest.importorskip("jax_cuda13_plugin", reason="needs the compile extra")
    capability, shared, memory = GPUS[name]
    limits = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 49152,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 2,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 10**6,
        "device_memory_size": int(memory),
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "cuda_compute_capability": f"{{{capability}}}",
    }
    info = " ".join(f"{key}:{value}" for key, value in limits.items())
    target = f'platform_name:"CUDA" device_description_str:"{name}" gpu_device_info{{{info}}}'
    devices = get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}").devices
    return Hardware(devices[0], int(0.9 * memory), count=count, devices=tuple(devices))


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
        ("NVIDIA B200", burst, 256, {"sampled": True, "adjusted": True, "logprobs": True}),
        ("NVIDIA H100", prefill, 256, {}),
        ("NVIDIA H100", catch_up, 256, {}),
    ],
)
def test_qwen3_compiles_with_its_kernels(tmp_path, gpu, function, rows, features):
    plan = plan_for(gpu, "Qwen--Qwen3-8B", "Qwen--Qwen3-0.6B")
    compiled = compile_program(plan, function, rows, tmp_path, **features)
    if function is burst:
        assert launches(tmp_path) == ["kCommandBuffer"]
    calls = [
        line
        for line in compiled.as_text().splitlines()
        if "custom-call(" in line and "triton" in line
    ]
    assert sum("paged_attention" in call for call in calls) >= ATTENTIONS[function]
    assert any("acceptance" in call for call in calls) == (function is burst)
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
    [  # R1, GLM and NEXT also compile whole below, for a burst of many rows.
        *((target, "NVIDIA H100", burst, 1) for target in (GLM, NEXT, OSS)),
        *((target, "NVIDIA H100", prefill, 256) for target in (R1, GLM, NEXT)),
        *((target, "NVIDIA A100", burst, 64) for target in (R1, OSS)),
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


def assert_as_planned(plan):
    """For the burst with the most rows and features. It gathers logits, and nothing else."""
    rows, features = (
        plan.memory.layout.num_slots,
        {"sampled": True, "adjusted": True, "logprobs": True},
    )
    compiled = compile_program(plan, burst, rows, **features)
    used = compiled.memory_analysis()
    reported = used.argument_size_in_bytes + used.temp_size_in_bytes
    assert reported <= plan.memory.total <= reported * 1.1
    logits = rows * plan.target.vocab_size
    drafts = plan.settings.num_drafts  # A block drafter has the logits of all its drafts at once.
    assert set(gathered(compiled)) <= {logits, logits * drafts, logits * (drafts + 1)}


def gathered(compiled):
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather(?:-start)?\(", compiled.as_text())
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


def test_llama_70b_compiles_for_sixteen_h100s_with_a_drafter_on_each(tmp_path):
    models = "meta-llama--Llama-3.1-70B-Instruct", "meta-llama--Llama-3.2-1B-Instruct"
    options = {"tensor_parallel_size": 16, "speculative_draft_tensor_parallel_size": 1}
    assert_as_planned(plan_for("NVIDIA H100", *models, **options))
    short = [first_layers(model, tmp_path / model, 3) for model in models]
    compiled = compile_program(plan_for("NVIDIA H100", *short, **options), burst, 1)
    assert gathered(compiled) == [3 * 6 * 16]  # Each device's best token.
    assert len(re.findall(r" all-reduce(-start)?\(", compiled.as_text())) == 2 * 3 + 1


def test_deepseek_r1_compiles_for_sixteen_h100s_with_its_head():
    model, sizes = "deepseek-ai--DeepSeek-R1", {"max_model_len": 65536, "max_num_seqs": 200}
    plan = plan_for("NVIDIA H100", model, model, spec_tokens=1, tensor_parallel_size=16, **sizes)
    assert_as_planned(plan)


def test_qwen3_next_compiles_for_five_small_gpus_with_its_head(tmp_path):
    experts_only = INT4 | {"dynamic": {r"-:.*(attn|shared_expert|mtp).*": {}}}
    folder = tiny.copy(
        tiny.CONFIGS / "Qwen--Qwen3-Next-80B-A3B-Instruct",
        tmp_path,
        quantization_config=experts_only,
    )
    options = {"pipeline_parallel_size": 5, "kv_cache_dtype": "fp8", "dtype": "float16"}
    plan = plan_for("NVIDIA L4", folder, folder, spec_tokens=7, **options)
    assert_as_planned(plan)


def test_glm_compiles_for_eight_b200s_with_dspark():
    models = "nvidia--GLM-5.2-NVFP4", "RedHatAI--GLM-5.2-speculator.dspark"
    options = {"tensor_parallel_size": 8, "enable_expert_parallel": True, "spec_method": "dspark"}
    sizes = {"kv_cache_dtype": "fp8_e4m3", "max_model_len": "auto", "max_num_seqs": 20}
    plan = plan_for("NVIDIA B200", *models, spec_tokens=7, **options, **sizes)
    assert plan.drafting.drafter.fc.weight.stored_shape == (6144, 5 * 6144)
    assert_as_planned(plan)


def test_opt_compiles_for_an_a100():
    plan = plan_for("NVIDIA A100", "facebook--opt-6.7b", "facebook--opt-125m")
    assert "paged_attention" in compile_program(plan, burst, 4, sampled=True).as_text()


def test_a_t4_compiles_the_reference_in_float16():
    plan = plan_for("Tesla T4", "meta-llama--Llama-3.2-1B-Instruct", "ngram", max_num_seqs=16)
    assert (plan.place.dtype, plan.settings.kernels) == ("float16", "reference")
    text = compile_program(plan, burst, 2, sampled=True).as_text()
    assert "pallas_call" not in text
    assert "bf16" not in text
