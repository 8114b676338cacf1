"""GPUs that are absent, and what must hold of a whole deployment compiled for them."""

import math
import re

import pytest
from jax.experimental.topologies import get_topology_desc

from jspec.decode.burst import burst
from jspec.plan.hardware import Hardware
from tests.compiled.programs import compile_program

GPUS = {  # Compute capability, shared memory per block, memory.
    "NVIDIA H100": ("major:9 feature_extension:ACCELERATED_FEATURES", 232448, 80e9),
    "NVIDIA B200": ("major:10 feature_extension:ACCELERATED_FEATURES", 232448, 180e9),
    "NVIDIA A100": ("major:8", 166912, 80e9),
    "NVIDIA L4": ("major:8 minor:9", 101376, 24e9),
    "Tesla T4": ("major:7 minor:5", 65536, 16e9),
}


def absent_gpu(name, count=1, utilization=0.9):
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
    return Hardware(devices[0], int(utilization * memory), count=count, devices=tuple(devices))


def assert_as_planned(plan):
    """For the burst with the most rows and features. It gathers logits, and nothing else."""
    rows, features = (
        plan.memory.layout.num_slots,
        {"sampled": True, "adjusted": True, "logprobs": True},
    )
    compiled = compile_program(plan, burst, rows, **features)
    used = compiled.memory_analysis()
    reported = used.argument_size_in_bytes + used.temp_size_in_bytes
    print(f"planned {plan.memory.total / 2**30:.1f} GiB, compiled {reported / 2**30:.1f} GiB")
    assert reported <= plan.memory.total <= reported * 1.1
    logits = rows * plan.target.vocab_size
    drafts = plan.settings.num_drafts  # A block drafter has the logits of all its drafts at once.
    assert set(gathered(compiled)) <= {logits, logits * drafts, logits * (drafts + 1)}
    return compiled


def gathered(compiled):
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather(?:-start)?\(", compiled.as_text())
    return [math.prod(map(int, shape.split(","))) for shape in shapes]
