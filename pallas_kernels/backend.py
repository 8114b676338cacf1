"""What a device can run, and the compiler settings that these operations are tuned for."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Kernels = Literal[
    "reference", "pallas", "interpret", "mosaic_gpu", "mosaic_gpu_interpret", "tpu", "tpu_interpret"
]
"""Which implementation runs: plain `jnp`, or one of three sets of kernels, compiled or interpreted.

"pallas" and "interpret" are the Triton kernels. "mosaic_gpu" is those with another paged attention.
"""

Device = Any  # `jax.Device` is not a type to checkers.

_CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL"
GRAPHS: dict[str, dict[str, Any]] = {
    "one graph": {"xla_gpu_enable_command_buffer": f"{_CAPTURED},WHILE"},
    "loops on the host": {"xla_gpu_enable_command_buffer": _CAPTURED},
    "no graphs": {"xla_gpu_enable_command_buffer": ""},
}
"""Compiler options for how much of a program a GPU captures in CUDA graphs."""


def is_interpreted(kernels: Kernels) -> bool:
    return kernels.endswith("interpret")


def uses_tpu(kernels: Kernels) -> bool:
    return kernels in ("tpu", "tpu_interpret")


def uses_triton(kernels: Kernels) -> bool:
    return kernels != "reference" and not uses_tpu(kernels)


def tpu_call(
    kernel: Callable[..., None],
    grid: pltpu.PrefetchScalarGridSpec,
    results: Any,
    *,
    parallel_axes: int,
    interpret: bool,
    name: str,
) -> Callable[..., Any]:
    """Programs run in any order along the first `parallel_axes`, and in order along the rest."""
    order = [pltpu.PARALLEL] * parallel_axes + [pltpu.ARBITRARY] * (len(grid.grid) - parallel_axes)
    return pl.pallas_call(
        kernel,
        results,
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=order),
        interpret=pltpu.InterpretParams() if interpret else False,
        name=name,
    )


def _cuda_capability(device: Device) -> float | None:
    capability = str(getattr(device, "compute_capability", ""))  # Like "gfx942" on AMD's GPUs.
    return float(capability) if device.platform == "gpu" and capability[:1].isdigit() else None


def has_pallas(device: Device) -> bool:
    """The Triton kernels need an NVIDIA GPU of compute capability 8.0 or later."""
    return (_cuda_capability(device) or 0) >= 8


def has_mosaic_gpu(device: Device) -> bool:
    """That kernel multiplies with an instruction that only Hopper GPUs have."""
    return _cuda_capability(device) == 9


def is_addressable(array: Any) -> bool:
    """Whether a kernel can index it. Pallas keeps signed 32-bit offsets for arrays up to 4 GiB,
    which an array of single bytes overflows from 2 GiB on."""
    return array.dtype.itemsize > 1 or not 2**31 < array.size <= 2**32


def has_bfloat16(device: Device) -> bool:
    return (_cuda_capability(device) or 8) >= 8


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
            "xla_cpu_prefer_vector_width": 512,
            # It would convert a whole weight before a loop that converts one band at a time.
            "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
        }
    if platform == "gpu":
        return {
            # Without this, jax 0.10 copies every cache on the way through a `cond`.
            "xla_gpu_copy_insertion_use_region_analysis": True,
            # The plan has made room. The first pass assumes 80% of the GPU, and would recompute in
            # vain. The second has the host work out where a loop writes, so it cannot be captured.
            # The third splits a product's inputs, and adding the parts then costs a launch.
            "xla_disable_hlo_passes": (
                "rematerialization,fusion-dynamic-memcpy-rewriter,splitk-rewriter"
            ),
            # Merging two products of one input would copy both weights on every pass.
            "xla_gpu_dot_merger_threshold_mb": 0,
            # A burst is one command buffer, so the host neither launches its kernels one by one
            # nor waits for its conditions. Loops are left out by default, and so are short bodies.
            **GRAPHS["one graph"],
            "xla_gpu_graph_min_graph_size": 1,
        }
    return {}


def hasty_options(platform: str) -> dict[str, Any]:
    """Further options, for code that runs too briefly to repay the compiler's usual care.

    The CPU's older code generator takes half the time, and its loops run up to a third slower.
    """
    has_choice = platform == "cpu" and jax.__version_info__ < (0, 11)
    options = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    return options if has_choice else {}
