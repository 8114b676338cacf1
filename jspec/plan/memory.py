"""Adds up device memory, and sizes the cache and the context to what is left."""

import math
from dataclasses import dataclass

import jax
from jaxtyping import PyTree

from jspec.config import EngineConfig
from jspec.console import format_bytes, notice
from jspec.drafters import Drafter
from jspec.errors import SetupError
from jspec.layers import CacheLayout
from jspec.models import Model
from jspec.plan.hardware import Hardware

# Host memory is shared with everything else, so on a CPU the cache stays under this unless
# `max_model_len` or `num_gpu_blocks_override` asks for more.
_CPU_CACHE = 2 * 2**30
_LOGIT_COPIES = 8  # Logits, draft probabilities, noise, counts and their working copies.
_ACTIVATION_COPIES = 4  # Of a layer's widest activation.


@dataclass(frozen=True)
class Memory:
    layout: CacheLayout
    max_model_len: int
    max_prefill_tokens: int
    page_bytes: int
    parts: dict[str, int]
    budget: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def table(self) -> str:
        rows = {**self.parts, "total": self.total, "available": self.budget}
        return "\n".join(f"  {name:<16}{format_bytes(size):>12}" for name, size in rows.items())


def size_of(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def plan_memory(
    config: EngineConfig, hardware: Hardware, target: Model, drafter: Drafter, num_drafts: int
) -> Memory:
    on_cpu, page_size = hardware.platform == "cpu", config.block_size
    slots = config.max_num_seqs or (32 if on_cpu else 256)
    prefill_tokens = config.max_num_batched_tokens or (512 if on_cpu else 8192)
    length, pinned = _context(config, target), isinstance(config.max_model_len, int)
    needed = math.ceil(length / page_size)

    def caches(pages: int) -> tuple[int, int]:
        layout = CacheLayout(pages, page_size, slots)
        both = jax.eval_shape(
            lambda target, drafter: (target.init_cache(layout), drafter.init_state(layout)),
            target,
            drafter,
        )
        return size_of(both[0]), size_of(both[1])

    def memory(pages: int, length: int) -> Memory:
        target_cache, drafter_state = caches(pages)
        parts = {
            "target weights": size_of(target),
            "drafter weights": size_of(drafter),
            "target cache": target_cache,
            "drafter cache": drafter_state,
            "token history": slots * length * 4,
            "temporaries": _temporaries(target, slots * (num_drafts + 1), prefill_tokens, on_cpu),
        }
        layout = CacheLayout(pages, page_size, slots)
        return Memory(layout, length, prefill_tokens, page_bytes, parts, hardware.budget)

    page_bytes = sum(caches(2)) - sum(caches(1))
    fitting = 1 + (hardware.budget - memory(1, length).total) // page_bytes
    pages = min(fitting, slots * needed)
    if on_cpu:
        pages = min(pages, max(_CPU_CACHE // page_bytes, 1))
    pages = config.num_gpu_blocks_override or max(pages, needed if pinned else 2)

    planned = memory(pages, length)
    if pages > fitting:
        raise SetupError(_out_of_memory(planned, config, hardware, fitting * page_size))
    capacity = pages * page_size
    if capacity >= length:
        return planned
    if pinned:
        raise SetupError(
            f"num_gpu_blocks_override={pages} holds {capacity:,} tokens, fewer than "
            f"max_model_len={length}. Raise it to {needed}, or lower max_model_len."
        )
    if config.max_model_len is None:
        notice(
            f"The context is {capacity:,} tokens, which is what the cache holds. The model allows "
            f"{length:,}: set max_model_len to choose."
        )
    return memory(pages, capacity)


def _context(config: EngineConfig, target: Model) -> int:
    length = config.max_model_len if isinstance(config.max_model_len, int) else target.max_positions
    if length > target.max_positions:
        raise SetupError(
            f"max_model_len={length} is past the {target.max_positions:,} positions that "
            f"{config.model} has. Lower it."
        )
    if target.window is not None and length > target.window:
        raise SetupError(
            f"{config.model} has a sliding_window of {target.window} tokens, and windows are not "
            f"supported. Set max_model_len to {target.window} or less, where it has no effect."
        )
    return length


def _temporaries(target: Model, round_tokens: int, prefill_tokens: int, on_cpu: bool) -> int:
    """An estimate of the largest program's working memory, from above."""
    widest = max(max(leaf.shape) for leaf in jax.tree.leaves(target.layers))
    activations = max(round_tokens, prefill_tokens) * widest * _ACTIVATION_COPIES
    logits = round_tokens * target.vocab_size * _LOGIT_COPIES
    widened = target.vocab_size * target.hidden_size if on_cpu else 0  # A 16-bit head, in a batch.
    return 4 * (activations + logits + widened)


def _out_of_memory(memory: Memory, config: EngineConfig, hardware: Hardware, tokens: int) -> str:
    remedies = []
    if hardware.held > hardware.budget // 100:
        remedies.append(
            f"close() the LLM or free the arrays that hold {format_bytes(hardware.held)}"
        )
    if tokens >= 2 and config.num_gpu_blocks_override:
        remedies.append(f"lower num_gpu_blocks_override to {tokens // config.block_size}")
    elif tokens >= 2:
        remedies.append(f"lower max_model_len to {tokens}")
    if memory.parts["temporaries"] > memory.total - memory.budget:
        remedies.append("lower max_num_seqs and max_num_batched_tokens")
    if memory.parts["drafter weights"]:
        remedies.append("use a smaller drafter or method 'ngram'")
    if config.gpu_memory_utilization < 0.95:
        remedies.append("raise gpu_memory_utilization")
    remedies.append("or use a smaller model" if remedies else "use a smaller model")
    return (
        f"This does not fit in the memory of the {hardware.device.device_kind}:\n{memory.table()}\n"
        f"To make it fit, {'; '.join(remedies)}."
    )
