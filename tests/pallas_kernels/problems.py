"""Problems of every operation, whose candidates are between them all that it can offer."""

from dataclasses import replace

from jspec.pallas_kernels import RoutingRule
from jspec.pallas_kernels.acceptance.passes import Sweep
from jspec.pallas_kernels.attention.problem import Attention
from jspec.pallas_kernels.delta_rule.problem import DeltaRule, KimiDelta, StateSpace
from jspec.pallas_kernels.heads import CacheHeads
from jspec.pallas_kernels.matmul.problems import Format, GroupedMatmul, Matmul
from jspec.pallas_kernels.norm import AddAndNorm
from jspec.pallas_kernels.routing.problem import Routing

PLAIN, FP8 = Format("bfloat16"), Format("float32", "fp8", 128)
INT8, INT4 = Format("bfloat16", "int8", 4096), Format("float16", "int4", 128, zeros=True)
NVFP4, MXFP4 = Format("uint8", "nvfp4", 16, gains=True), Format("uint8", "mxfp4", 32)

SMALL = [
    # Neither side is a whole number of tiles, and the inputs are enough for two splits.
    Matmul("interpret", "float16", INT4, 136, 1056, 16),
    Matmul("interpret", "float16", NVFP4, 136, 528, 64),
    Matmul("interpret", "float16", FP8, 136, 400, 256),
    Matmul("interpret", "float16", MXFP4, 136, 96, 272),
    GroupedMatmul("interpret", "float16", FP8, 136, 528, 128, 64),
    Matmul("tpu_interpret", "float32", Format("float32", "int4", 128), 520, 2048, 16),
    Routing("interpret", RoutingRule(2), 6, 6, 4),
    Routing("interpret", RoutingRule(2, "sigmoid", groups=3, kept_groups=2), 12, 6, 20),
    DeltaRule("interpret", "float32", 1, 2, 16, 80, rows=2, tokens=16),
    KimiDelta("interpret", "float32", 2, 2, 16, 80, rows=2, tokens=16),
    StateSpace("interpret", "float32", 1, 2, 16, 80, rows=2, tokens=16),
    AddAndNorm("interpret", "float16", True, 72, 4),
    CacheHeads("interpret", "float16", "float16", 4, 2, 12, pairs=3, normed=True, tokens=64),
]
"""To interpret. Attention and the sweep of logits do that among their own tests."""

REAL = [
    Matmul("pallas", "bfloat16", PLAIN, 4096, 4096, 16),
    Matmul("pallas", "bfloat16", NVFP4, 4096, 4096, 64),
    Matmul("pallas", "bfloat16", INT4, 4096, 4096, 256),
    Matmul("pallas", "bfloat16", FP8, 4096, 4096, 1024),
    Routing("pallas", RoutingRule(8), 128, 128, 4),
    DeltaRule("pallas", "bfloat16", 16, 32, 128, 128, rows=1, tokens=16),
    AddAndNorm("pallas", "bfloat16", False, 4096, 64),
    CacheHeads("pallas", "bfloat16", "bfloat16", 32, 8, 128, pairs=64, normed=True, tokens=64),
    Sweep("pallas", vocab=151936, positions=16, noisy=True, residual=True),
]
"""To compile, at the sizes of real models. test_gpu_attention.py compiles attention."""

MORE = [
    *(Matmul("pallas", "bfloat16", weights, 4096, 4096, 64) for weights in (PLAIN, INT8)),
    *(Matmul("pallas", "float32", Format("float32"), 4096, 4096, rows) for rows in (16, 64)),
    Matmul("pallas", "float32", INT4, 4096, 4096, 1024),
    GroupedMatmul("pallas", "bfloat16", MXFP4, 5760, 2880, 256, 16),
    GroupedMatmul("pallas", "bfloat16", PLAIN, 1536, 2048, 4096, 64),
    Routing("pallas", RoutingRule(8, "sigmoid", groups=8, kept_groups=4), 256, 256, 64),
    DeltaRule("pallas", "bfloat16", 16, 32, 128, 128, rows=16, tokens=64),
    KimiDelta("pallas", "bfloat16", 16, 16, 128, 128, rows=2, tokens=17),
    StateSpace("pallas", "bfloat16", 8, 128, 128, 64, rows=2, tokens=64),
]
"""Those that take the most shared memory, or that are slow to compile."""

ON_TPU = [
    *(replace(p, kernels="tpu") for p in REAL if isinstance(p, Matmul) and p.weights.kind),
    GroupedMatmul("tpu", "bfloat16", FP8, 1536, 2048, 256, 16),
    Sweep("tpu", vocab=151936, positions=16, noisy=True, residual=True),
    Attention("tpu", *["bfloat16"] * 2, 32, 8, 128, 128, False, 32, 4, 8, 4096, mosaic=False),
]


def every_kernel(problem):
    """A function of the problem's inputs that runs all its candidates but XLA's own."""
    kernels = [c for c in problem.candidates() if problem.kind(c) in ("triton", "tpu")]
    assert len(kernels) > 1
    return lambda *inputs: [problem.run(candidate, *inputs) for candidate in kernels]
