"""What a device can run, and the compiler settings that these operations are tuned for."""

from typing import Any, Literal

Kernels = Literal["reference", "pallas", "interpret"]
"""Which implementation runs: plain `jnp`, the GPU kernels, or those kernels interpreted."""

Device = Any  # `jax.Device` is not a type to checkers.


def _before_ampere(device: Device) -> bool:
    return device.platform == "gpu" and float(device.compute_capability) < 8


def has_pallas(device: Device) -> bool:
    """The kernels need an NVIDIA GPU of compute capability 8.0 or later."""
    return device.platform == "gpu" and not _before_ampere(device)


def has_bfloat16(device: Device) -> bool:
    return not _before_ampere(device)


def compiler_options(platform: str) -> dict[str, Any]:
    """Options for the outermost `jax.jit`. Results are right without them, but slower."""
    if platform == "cpu":
        # Let LLVM reorder sums, which is what vectorises `matmul`. Everything else that "fast
        # math" would permit stays off: NaN and infinity are honoured, functions stay exact.
        return {
            "xla_cpu_enable_fast_math": True,
            "xla_cpu_fast_math_honor_nans": True,
            "xla_cpu_fast_math_honor_infs": True,
            "xla_cpu_fast_math_honor_division": True,
            "xla_cpu_fast_math_honor_functions": True,
        }
    if platform == "gpu":
        return {
            # Capture a whole burst, loops included, as one CUDA graph.
            "xla_gpu_enable_command_buffer": (
                "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
            ),
            "xla_gpu_graph_min_graph_size": 1,
            # Without this, jax 0.10 copies every cache on the way through a `cond`.
            "xla_gpu_copy_insertion_use_region_analysis": True,
            # The plan has made room. This pass assumes 80% of the GPU, and would recompute in vain.
            "xla_disable_hlo_passes": "rematerialization",
            # Merging two products of one input would copy both weights on every pass.
            "xla_gpu_dot_merger_threshold_mb": 0,
        }
    return {}
