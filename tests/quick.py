"""Makes engines quick to compile and repeatable. Compiling is most of a test's time.

Every test gets this unless a marker says otherwise. A child process calls `simplify()` itself, or
runs a command as `python -m tests.quick serve ...`.
"""

import sys

import jax
from jax._src import compiler

from jspec.api.config import SpeculativeConfig
from jspec.decode.burst import burst
from jspec.engine.buckets import Buckets
from jspec.engine.dispatch import Dispatcher
from jspec.engine.draft_lengths import DraftLengths
from jspec.engine.engine import Engine
from jspec.engine.round_costs import RoundCosts
from jspec.executor import programs, sampling_inputs
from jspec.executor.compiler import ProgramKey
from jspec.pallas_kernels.matmul import cpu
from jspec.scheduler.batch import Capacity

COMPILING = ("sizes", "options", "optimised")
UNOPTIMISED = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False
    UNOPTIMISED["xla_cpu_parallel_codegen_split_count"] = 1
    UNOPTIMISED["xla_llvm_disable_expensive_passes"] = True


class _Traces:
    """JAX keeps the traces made under each `kind` apart, so a shortcut cannot outlive its test."""

    _context = jax.make_user_context()
    kind = property(
        lambda own: own._context.get_global(), lambda own, kind: own._context.set_global(kind)
    )


def simplify(keep=(), patch=setattr):
    """Turn off each of these, unless it is named in `keep`."""
    patch(RoundCosts, "save", lambda _: None)  # Tests share a compile cache, but not their timings.
    if "adaptive" not in keep:  # Or counts of rounds would depend on timing.
        patch(SpeculativeConfig, "adapts", False)
        patch(DraftLengths, "is_pinned", lambda *_: True)
    if "background" not in keep:  # Or which program runs would, and some would never run.
        patch(Dispatcher, "waits", True)
        patch(Engine, "_compile_early", lambda _: [])
    if "options" not in keep:  # A program has only the sampling options that its batch asks for.
        patch(sampling_inputs, "COMPILE_EVERY_OPTION", False)
    if "sizes" not in keep:  # One program prefills and decodes a batch of any size.
        patch(Buckets, "rows", lambda self, _: self._memory.layout.num_slots)
        patch(Buckets, "_sizes", lambda self, _, largest: [min(largest, 64)])
        patch(Buckets, "packed", lambda self, _, flags: [_universal(self, flags)])
        patch(Buckets, "burst", lambda self, _, flags: _universal(self, flags))
    if "optimised" not in keep:
        unoptimise_engines(patch)
        unoptimise_jits(patch)
        patch(cpu, "_STREAMED_ROWS", 0)  # XLA's own product compiles much sooner than ours.
        patch(_Traces(), "kind", "quick")


def unoptimise_engines(patch):
    usual = programs.compiler_options
    patch(programs, "compiler_options", lambda on: UNOPTIMISED if on == "cpu" else usual(on))


def unoptimise_jits(patch):
    """Eager operations too. A `jit` with options keeps its own."""
    usual = compiler.get_compile_options

    def quicker(*sizes, env_options_overrides=None, backend=None, **others):
        if backend is not None and backend.platform == "cpu":
            env_options_overrides = env_options_overrides or UNOPTIMISED
        return usual(*sizes, env_options_overrides=env_options_overrides, backend=backend, **others)

    patch(compiler, "get_compile_options", quicker)


def _universal(buckets, flags):
    rows, memory = buckets.rows(1), buckets._memory
    if flags.num_nodes:  # Trees never share a pass with prefill.
        return ProgramKey(burst, Capacity(rows, flags.num_nodes), flags)
    widest = max(flags.num_drafts, buckets._plan.settings.num_drafts) + 1
    tokens = rows * widest + min(memory.max_prefill_tokens, max(44, rows))
    return ProgramKey(burst, buckets._capacity(rows, flags.num_drafts, tokens), flags)


if __name__ == "__main__":
    from jspec.__main__ import main  # Any earlier, and `%run -m jspec` would warn.

    simplify()
    sys.exit(main())
