"""What a device can run, and the compiler settings that these operations are tuned for."""

from typing import Any, Literal

Kernels = Literal["reference", "pallas", "interpret"]
"""Which implementation runs: plain `jnp`, the GPU kernels, or those kernels interpreted."""

Device = Any  # `jax.Device` is not a type to checkers.


def _cuda_capability(device: Device) -> float | None:
    capability = str(getattr(device, "compute_capability", ""))  # Like "gfx942" on AMD's GPUs.
    return float(capability) if device.platform == "gpu" and capability[:1].isdigit() else None


def has_pallas(device: Device) -> bool:
    """The kernels need an NVIDIA GPU of compute capability 8.0 or later."""
    return (_cuda_capability(device) or 0) >= 8


def is_addressable(array: Any) -> bool:
    """Whether a kernel can index it. Pallas keeps signed 32-bit offsets for arrays up to 4 GiB,
    which an array of single bytes overflows from 2 GiB on."""
    return array.dtype.itemsize > 1 or not 2**31 < array.size <= 2**32


def has_bfloat16(device: Device) -> bool:
    return _cuda_capability(device) is None or has_pallas(device)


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
            # Without this, jax 0.10 copies every cache on the way through a `cond`.
            "xla_gpu_copy_insertion_use_region_analysis": True,
            # The plan has made room. This pass assumes 80% of the GPU, and would recompute in vain.
            "xla_disable_hlo_passes": "rematerialization",
            # Merging two products of one input would copy both weights on every pass.
            "xla_gpu_dot_merger_threshold_mb": 0,
        }
    return {}
