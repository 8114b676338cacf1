"""Adds up device memory, and sizes the cache and the context to what is left."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx
from jaxtyping import PyTree

from jspec.api.config import EngineConfig
from jspec.api.config.speculative import MAX_NODES
from jspec.decode.burst import MAX_ROUNDS
from jspec.drafters.prediction import MAX_PREDICTED_TOKENS
from jspec.layers import CacheLayout, Weight
from jspec.layers.delta_net import is_recurrent
from jspec.methods.base import DrafterPlan, count_nodes
from jspec.models import Model
from jspec.pallas_kernels import Packed, is_addressable
from jspec.plan.hardware import Hardware
from jspec.plan.learning import Learning, plan_learning
from jspec.plan.tables import TABLES, device_tables
from jspec.sampling.state import MAX_LOGPROBS
from jspec.utils.console import format_bytes, memory_table, notice
from jspec.utils.errors import SetupError

# Host memory is shared with everything else, so on a CPU the pages stay under this unless
# `max_model_len` or `num_gpu_blocks_override` asks for more. So does per-sequence state.
_CPU_CACHE = 2 * 2**30
# Attention reads the keys once for each chunk, but a CPU pays in full for a chunk's padding, and
# the delta rule's work grows with the square of the width.
_CHUNK_WIDTH, _RECURRENT_CHUNK_WIDTH, _CHUNK_WIDTH_ON_CPU = 128, 32, 16
_LOGIT_COPIES = 3  # Logits, draft probabilities, and a working copy.
_ACTIVATION_COPIES = 4  # Of a layer's widest activation.
# Drafts per round for predictions, where no drafter sets the number. A CPU multiplies six rows in
# one pass over the weights.
_PREDICTED_DRAFTS, _PREDICTED_DRAFTS_ON_CPU = 7, 5
_SPARED_FOR_PREDICTIONS = 48 * 2**20  # Beyond the temporaries that plain decoding needs.
_TREE_TOKENS = (
    256  # Over all rows. Beyond that a pass is bound by arithmetic, and width costs time.
)


@dataclass(frozen=True)
class Memory:
    layout: CacheLayout
    window: int
    """How far back the layout's window pages have to reach, if it has any."""
    max_model_len: int
    max_prefill_tokens: int
    chunk_width: int
    """Prompts are cut into chunks of up to this many tokens, one to a row."""
    page_bytes: int
    slot_bytes: int
    """Recurrent state and sliding windows, which do not grow with a sequence."""
    parts: dict[str, int]
    budget: int
    predicted_drafts: int
    """The most drafts per round for a request with a prediction. Zero if it cannot have any."""
    round_tokens: int
    """How many tokens one round can score, over all its rows, within the temporaries."""
    max_nodes: int
    """Of one row's tree. Zero if there are only chains."""
    least_nodes: int
    """A batch that leaves each row fewer drafts chains."""
    tree_tokens: int
    """How many tokens the trees of a batch may have between them."""
    learning: Learning | None = None

    def nodes_for(self, rows: int) -> int:
        nodes = min(self.max_nodes, self.tree_tokens // rows - 1)
        return nodes if nodes >= self.least_nodes else 0

    @property
    def max_predicted_tokens(self) -> int:
        return min(self.max_model_len, MAX_PREDICTED_TOKENS)

    def drafts_with_predictions(self, rows: int) -> int:
        """Without a drafter, a large batch gets fewer, so that plain traffic keeps its pages."""
        return min(self.predicted_drafts, self.round_tokens // rows - 1)

    @property
    def loaded(self) -> int:
        """The target's weights, with the tables of which a pass reads only a few rows."""
        return self.parts["target weights"] + self.parts.get(TABLES, 0)

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def size_of(tree: PyTree) -> int:
    """Bytes on each device."""
    return sum(math.prod(_own_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _own_shape(array: Any) -> tuple[int, ...]:
    if isinstance(array, Packed):
        *leading, size = _own_shape(array.codes)
        return (*leading, size * array.codes_per_byte)
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape


def window_pages(window: int, num_drafts: int, page_size: int) -> int:
    """For one sequence: its window and one round, which may both start and end within a page."""
    return math.ceil((window + num_drafts + 2) / page_size) + 2


class _Sizer:
    """The memory that a set-up takes with a given number of pages and slots."""

    def __init__(
        self,
        config: EngineConfig,
        hardware: Hardware,
        target: Model,
        drafting: DrafterPlan,
        num_drafts: int,
    ) -> None:
        self.on_cpu, self.budget = hardware.platform == "cpu", hardware.budget
        self.target, self.drafter, self.num_drafts = target, drafting.drafter, num_drafts
        self.page_size, self.length = config.block_size, _context(config, target)
        pooled = config.data_parallel_size if target.split.pooled else 1
        usual = max((512 if self.on_cpu else 8192) // pooled, 32)
        self.prefill_tokens = config.max_num_batched_tokens or usual
        self.tables = size_of(device_tables(target))
        self.weights = size_of(target) - self.tables, size_of(self.drafter)
        self.learning = plan_learning(
            config, hardware.platform, target, drafting, num_drafts, self.length
        )
        self.widest, self.largest = _extremes([target.layers, self.drafter])
        self.activations = 4 * (self.widest * _ACTIVATION_COPIES + 2 * target.hidden_size)
        wider = max(config.most_logprobs(target.vocab_size) - MAX_LOGPROBS, 0)
        self.activations += 8 * wider * MAX_ROUNDS  # A burst keeps every round's logprobs.
        copies = _LOGIT_COPIES + bool(config.logits_processors)
        self.scoring = self.activations + 4 * target.vocab_size * copies  # Per token too.
        self.predicted_drafts = num_drafts or _drafts_for_free(target, self.on_cpu)

        # A window that spans the whole context gives nothing back, so it needs no pool of its own.
        window = max(target.window, drafting.window)
        self.window_pages = window_pages(window, self.predicted_drafts, self.page_size)
        self.window = window if self.window_pages < self.pages_for(self.length) else 0

        self.caches = functools.cache(self._caches)
        least = size_of(self.caches(1, 1))
        self.page_bytes = size_of(self.caches(2, 1)) - least
        self.slot_bytes = size_of(self.caches(1, 2)) - least
        asked = count_nodes(config.speculative_config, drafting)
        self.asked_nodes = asked or 0
        self.max_nodes = (MAX_NODES - 1) * (not self.on_cpu) if asked is None else asked
        self.chunk_width = (
            _RECURRENT_CHUNK_WIDTH if is_recurrent(self.caches(1, 1)) else _CHUNK_WIDTH
        )

    @functools.cached_property
    def node_bytes(self) -> int:
        """Recurrent layers hold a node's inputs until its fate is known, and those before it."""
        if not (self.max_nodes and is_recurrent(self.caches(1, 1))):
            return self.scoring
        longer = replace(self.layout(1, 1), rewind=self.num_drafts + 1)
        rewinding = jax.eval_shape(lambda: self.target.init_cache(longer))
        return self.scoring + 2 * (size_of(rewinding) - size_of(self.caches(1, 1)[0]))

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)

    def layout(self, pages: int, slots: int) -> CacheLayout:
        passing = self.pages_for(self.prefill_tokens)
        windows = slots * self.window_pages + passing if self.window else 0
        return CacheLayout(pages, self.page_size, slots, windows, self.num_drafts)

    def _caches(self, pages: int, slots: int) -> tuple[PyTree, PyTree]:
        layout = self.layout(pages, slots)
        return jax.eval_shape(
            lambda: (self.target.init_cache(layout), self.drafter.init_state(layout))
        )

    def memory(self, pages: int, slots: int, length: int | None = None) -> Memory:
        target_cache, drafter_state = self.caches(pages, slots)
        length = length or self.length
        paged = pages * (size_of(self.caches(2, 1)[0]) - size_of(self.caches(1, 1)[0]))
        fixed = size_of(target_cache) - paged  # Recurrent state and windows.
        parts = {
            "target weights": self.weights[0],
            **({TABLES: self.tables} if self.tables else {}),
            "drafter weights": self.weights[1],
            "target cache": paged,
            **({"target state": fixed} if fixed else {}),
            "drafter cache": size_of(drafter_state),
            **({"learning": self.learning.size} if self.learning else {}),
            "token history": slots * _history_bytes(length),
            "temporaries": self._temporaries(slots),
        }
        return Memory(
            layout=self.layout(pages, slots),
            window=self.window,
            max_model_len=length,
            max_prefill_tokens=self.prefill_tokens,
            chunk_width=min(
                _CHUNK_WIDTH_ON_CPU if self.on_cpu else self.chunk_width, self.prefill_tokens
            ),
            page_bytes=self.page_bytes,
            slot_bytes=self.slot_bytes,
            parts=parts,
            budget=self.budget,
            predicted_drafts=self.predicted_drafts,
            round_tokens=self._working(slots) // self.scoring,
            max_nodes=self.max_nodes,
            least_nodes=min(self.max_nodes, self.num_drafts + 1),
            tree_tokens=min(self._working(slots) // self.node_bytes, _TREE_TOKENS),
            learning=self.learning,
        )

    def cost_of(self, slots: int) -> int:
        """All the memory that depends on the number of slots."""
        return slots * (self.slot_bytes + _history_bytes(self.length)) + self._temporaries(slots)

    def _temporaries(self, slots: int) -> int:
        """An estimate of the largest program's working memory, from above."""
        head = self.target.vocab_size * self.target.hidden_size if self.on_cpu else 0
        widened = max(head, self.largest)  # A large batch widens one matrix at a time.
        return self._working(slots) + 4 * widened

    def _working(self, slots: int) -> int:
        """The part of that which grows with the tokens in a round, or in a pass of prefill."""
        burst = slots * (self.num_drafts + 1) * self.scoring
        packed = max(self.prefill_tokens, 2 * slots * (self.num_drafts + 1))
        trees = min(slots * (self.asked_nodes + 1), _TREE_TOKENS) * bool(self.asked_nodes)
        usual = max(burst, packed * self.activations, trees * self.node_bytes)
        predicted = (self.predicted_drafts + 1) * self.scoring
        return max(usual, predicted, min(slots * predicted, usual + _SPARED_FOR_PREDICTIONS))


def _history_bytes(length: int) -> int:
    """For one slot: its tokens, its prediction, seven numbers about them and a flag."""
    return 4 * (length + min(length, MAX_PREDICTED_TOKENS) + 7) + 1


def _drafts_for_free(target: Model, on_cpu: bool) -> int:
    """For predictions on an engine with no drafter.

    A recurrent layer that can rewind replays its last inputs in every round, plain ones included.
    Such a target, whose cache shows it by growing, gets none.
    """
    fixed, rewinding = (
        size_of(jax.eval_shape(functools.partial(target.init_cache, CacheLayout(1, 1, 1, 0, n))))
        for n in (0, 1)
    )
    if rewinding > fixed:
        return 0
    return _PREDICTED_DRAFTS_ON_CPU if on_cpu else _PREDICTED_DRAFTS


def plan_memory(
    config: EngineConfig, hardware: Hardware, target: Model, drafting: DrafterPlan, num_drafts: int
) -> Memory:
    sizer = _Sizer(config, hardware, target, drafting, num_drafts)
    length, pinned = sizer.length, isinstance(config.max_model_len, int)
    needed, page_size = sizer.pages_for(length), config.block_size
    slots = config.max_num_seqs or _default_slots(sizer, needed if pinned else 0)

    page_bytes = max(sizer.page_bytes, 1)  # Zero, if every layer has a window.
    fitting = 1 + (hardware.budget - sizer.memory(1, slots).total) // page_bytes
    pages = min(fitting, slots * needed)
    if sizer.on_cpu:
        pages = min(pages, max(_CPU_CACHE // page_bytes, 1))
    pages = max(pages, needed if pinned else 2)
    for array in jax.tree.leaves(sizer.caches(pages, slots)):
        if not is_addressable(array) and array.shape[0] == pages:
            pages = max(pages * 2**31 // array.size, min(pages, needed))
    pages = config.num_gpu_blocks_override or pages

    planned = sizer.memory(pages, slots)
    if planned.total > planned.budget:
        raise SetupError(_out_of_memory(sizer, planned, config, hardware, fitting * page_size))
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
    return sizer.memory(pages, slots, capacity)


def _default_slots(sizer: _Sizer, reserved_pages: int) -> int:
    """Per-sequence state takes no more than half of the room, if pages need the rest."""
    most = 32 if sizer.on_cpu else 256
    if not sizer.slot_bytes:
        return most
    one = sizer.memory(1, 1)
    free = one.budget - one.total + sizer.cost_of(1)

    def fits(slots: int) -> bool:
        room = free - sizer.cost_of(slots) + slots * sizer.slot_bytes
        share = min(
            room - reserved_pages * sizer.page_bytes, room // 2 if sizer.page_bytes else room
        )
        return slots * sizer.slot_bytes <= (min(share, _CPU_CACHE) if sizer.on_cpu else share)

    return max(filter(fits, range(1, most + 1)), default=1)


def _context(config: EngineConfig, target: Model) -> int:
    length = config.max_model_len if isinstance(config.max_model_len, int) else target.max_positions
    if length > target.max_positions:
        raise SetupError(
            f"max_model_len={length} is past the {target.max_positions:,} positions that "
            f"{config.model} has. Lower it."
        )
    return length


def _extremes(modules: PyTree) -> tuple[int, int]:
    """The size of the widest activation of one token, and of the largest matrix in a layer."""
    nodes = [node for _, node in nnx.iter_graph(modules)]
    weights = [node for node in nodes if isinstance(node, Weight)]
    weights = [weight for weight in weights if not str(weight.axes[0]).endswith("vocab")]
    shapes = [_own_shape(weight.get_value()) for weight in weights]
    widths = [getattr(node, "widest", 0) for node in nodes if isinstance(node, nnx.Module)]
    for weight, shape in zip(weights, shapes, strict=True):  # A fused one's results count singly.
        widths += [shape[-1], *([member.outputs for member in weight.members] or shape)]
    return max(widths), max(math.prod(shape[-2:]) for shape in shapes)


def _out_of_memory(
    sizer: _Sizer, memory: Memory, config: EngineConfig, hardware: Hardware, tokens: int
) -> str:
    remedies, excess, slots = [], memory.total - memory.budget, memory.layout.num_slots
    if hardware.held > hardware.budget // 100:
        remedies.append(
            f"close() the LLM or free the arrays that hold {format_bytes(hardware.held)}"
        )
    if sizer.tables:
        where = "disk_offload" if sizer.on_cpu else "cpu_offload"
        rest = f", and save {format_bytes(excess - sizer.tables)} more" * (excess > sizer.tables)
        remedies.append(
            f'leave the {TABLES} on the host with engram_config={{"{where}": True}}{rest}'
        )
    if tokens >= 2 and config.num_gpu_blocks_override:
        remedies.append(f"lower num_gpu_blocks_override to {tokens // config.block_size}")
    elif tokens >= 2:
        remedies.append(f"lower max_model_len to {tokens}")
    if fewer := [n for n in range(1, slots) if sizer.cost_of(slots) - sizer.cost_of(n) >= excess]:
        remedies.append(f"lower max_num_seqs to {fewer[-1]}")
    elif memory.parts["temporaries"] > excess:
        remedies.append("lower max_num_seqs and max_num_batched_tokens")
    if config.kv_cache_dtype == "auto" and memory.page_bytes * memory.layout.num_pages > 2 * excess:
        remedies.append('set kv_cache_dtype="fp8"')
    if (size := memory.parts["drafter weights"]) and size + memory.parts["drafter cache"] >= excess:
        remedies.append("use a smaller drafter or method 'ngram'")
    if memory.parts.get("learning", 0) >= excess:
        remedies.append("leave out learning_share")
    if hardware.platform != "cpu":
        remedies.append("use more devices (tensor_parallel_size or pipeline_parallel_size)")
    if config.gpu_memory_utilization < 0.95:
        remedies.append("raise gpu_memory_utilization")
    device = f"{'each' if config.num_devices > 1 else 'the'} {hardware.device.device_kind}"
    remedies.append(f"{'or ' * bool(remedies)}use a smaller or quantised model")
    table = memory_table(memory.parts, memory.budget)
    return (
        f"This does not fit in the memory of {device}:\n{table}\n"
        f"To make it fit, {'; '.join(remedies)}."
    )
