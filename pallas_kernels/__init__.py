"""Array operations: one function each, with a `jnp` reference and, where it pays, a kernel."""

from jspec.pallas_kernels.attention import (
    Branches,
    KVPages,
    Selection,
    attention_kernel,
    block_attention,
    latent_attention,
    move_entries,
    paged_attention,
    select_positions,
    sparse_latent_attention,
    write_entries,
    write_pages,
)
from jspec.pallas_kernels.backend import (
    Kernels,
    compiler_options,
    has_bfloat16,
    has_mosaic_gpu,
    has_pallas,
    is_addressable,
)
from jspec.pallas_kernels.delta_rule import (
    DeltaWeights,
    Recurrence,
    Spans,
    gated_delta_rule,
    keep_path,
)
from jspec.pallas_kernels.heads import Heads, Rotation, cache_heads
from jspec.pallas_kernels.matmul import (
    Groups,
    Packed,
    group_by_expert,
    grouped_matmul,
    matmul,
    matmul_kernel,
    unpack,
)
from jspec.pallas_kernels.norm import Norm, add_and_norm
from jspec.pallas_kernels.precision import batched_einsum
from jspec.pallas_kernels.routing import Ballot, Routes, RoutingRule, route
from jspec.pallas_kernels.storage import (
    from_storage,
    storage_dtype,
    storage_width,
    take,
    to_storage,
)

__all__ = [
    "Ballot",
    "Branches",
    "DeltaWeights",
    "Groups",
    "Heads",
    "KVPages",
    "Kernels",
    "Norm",
    "Packed",
    "Recurrence",
    "Rotation",
    "Routes",
    "RoutingRule",
    "Selection",
    "Spans",
    "add_and_norm",
    "attention_kernel",
    "batched_einsum",
    "block_attention",
    "cache_heads",
    "compiler_options",
    "from_storage",
    "gated_delta_rule",
    "group_by_expert",
    "grouped_matmul",
    "has_bfloat16",
    "has_mosaic_gpu",
    "has_pallas",
    "is_addressable",
    "keep_path",
    "latent_attention",
    "matmul",
    "matmul_kernel",
    "move_entries",
    "paged_attention",
    "route",
    "select_positions",
    "sparse_latent_attention",
    "storage_dtype",
    "storage_width",
    "take",
    "to_storage",
    "unpack",
    "write_entries",
    "write_pages",
]
