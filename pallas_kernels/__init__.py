"""Array operations: one function each, with a `jnp` reference and, where it pays, a kernel."""

from pallas_kernels.acceptance import Verdict, accept_greedy, accept_sampled
from pallas_kernels.attention import KVPages, paged_attention, write_pages
from pallas_kernels.backend import Kernels, compiler_options, has_bfloat16, has_pallas
from pallas_kernels.matmul import matmul
from pallas_kernels.storage import storage_dtype, take

__all__ = [
    "KVPages",
    "Kernels",
    "Verdict",
    "accept_greedy",
    "accept_sampled",
    "compiler_options",
    "has_bfloat16",
    "has_pallas",
    "matmul",
    "paged_attention",
    "storage_dtype",
    "take",
    "write_pages",
]
