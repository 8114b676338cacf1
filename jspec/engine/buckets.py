"""The few sizes that programs are compiled for, and what a piece of work costs in each.

Costs are guesses, in tokens: a pass costs its size, plus what reading the weights is worth.
"""

import functools
import itertools
import math

from jspec.decode.burst import burst
from jspec.decode.prefill import catch_up
from jspec.decode.state import StepFlags
from jspec.executor.compiler import ProgramKey
from jspec.plan import Plan
from jspec.scheduler.batch import Capacity

_FREE_TOKENS, _FREE_TOKENS_ON_CPU = 128, 4
_LEAST_PASS, _LEAST_PASS_ON_CPU = 256, 32  # Tokens. A smaller pass is hardly faster.
# With four, a crowd of new requests would leave a running stream no row.
_PACKED_ROWS, _PACKED_ROWS_ON_CPU = 16, 8
_NARROWEST_CHUNK, _CHUNKS_IN_A_PASS = 32, 32


class Buckets:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._memory = plan, plan.memory
        self._on_cpu = plan.hardware.platform == "cpu"
        self.free_tokens = _FREE_TOKENS_ON_CPU if self._on_cpu else _FREE_TOKENS
        self.least_pass = _LEAST_PASS_ON_CPU if self._on_cpu else _LEAST_PASS

    def rows(self, sequences: int) -> int:
        """A power of two. Up to 16 rows, padding is nearly free on an accelerator."""
        rows = _rounded_up(sequences, 2 if self._on_cpu or sequences > 16 else 4)
        return min(rows, self._memory.layout.num_slots)

    def burst(self, sequences: int, flags: StepFlags) -> ProgramKey:
        """It only decodes."""
        return ProgramKey(burst, Capacity(self.rows(sequences), flags.num_verified), flags)

    def packed(self, sequences: int, flags: StepFlags) -> list[ProgramKey]:
        """They prefill too, smallest first. Idle rows take no tokens, so rows come in few sizes.

        They do go through the head, which a CPU feels, and more so if each has drafts.
        """
        drafts = flags.num_drafts
        fewest = _PACKED_ROWS_ON_CPU // (2 if drafts else 1) if self._on_cpu else _PACKED_ROWS
        rows = fewest if sequences <= fewest else _rounded_up(sequences, 4)
        rows = min(rows, self._memory.layout.num_slots)
        rows = max(min(rows, self._memory.round_tokens // (drafts + 1)), self.rows(sequences))
        sizes = self._sizes(2, max(self._memory.max_prefill_tokens, 2 * rows * (drafts + 1)))
        if self._on_cpu and rows <= fewest and not drafts:  # A CPU pays for every token of padding.
            between = (3 * size // 2 for size in sizes[:2])
            sizes = sorted({*sizes, *(size for size in between if size < sizes[-1])})
        sizes = [size for size in sizes if size > sequences * (drafts + 1)]
        return [ProgramKey(burst, self._capacity(rows, drafts, size), flags) for size in sizes]

    @functools.cached_property
    def catch_ups(self) -> list[ProgramKey]:
        """Smallest first. There are none unless the drafter's prefill is deferred."""
        settings = self._plan.settings
        sizes = self._sizes(4, self._memory.max_prefill_tokens) * settings.deferred_prefill
        flags, widths = StepFlags(settings.kernels), map(self._width, sizes)
        return [
            ProgramKey(catch_up, Capacity(0, 0, size, math.ceil(size / width), width), flags)
            for size, width in zip(sizes, widths, strict=True)
        ]

    def prefill_cost(
        self, capacity: Capacity, sizes: list[int], lacking: list[int], decoding: int
    ) -> float:
        """Of all that is lacking, if the first pass has this capacity and the rest are as full.

        A short rest is padded to one of the `sizes`.
        """
        taken = sum(capacity.share(lacking, decoding, self._memory.max_prefill_tokens))
        first, rest = capacity.tokens + self.free_tokens, sum(lacking) - taken
        if rest > 2 * self.least_pass:
            return first + rest * first / taken
        padded = min(math.ceil(rest / size) * (size + self.free_tokens) for size in sizes)
        return first + (rest and max(rest * first / taken, padded))

    def round_cost(self, capacity: Capacity, decoding: int) -> float:
        """Of a round for each of so many sequences."""
        size = capacity.tokens or capacity.rows * (capacity.drafts + 1)
        return (size + self.free_tokens) * math.ceil(decoding / capacity.rows_for(decoding))

    def _sizes(self, factor: int, largest: int) -> list[int]:
        sizes = (self.least_pass * factor**power for power in itertools.count())
        return [*itertools.takewhile(largest.__gt__, sizes), largest]

    def _capacity(self, rows: int, drafts: int, tokens: int) -> Capacity:
        """Each prompt's last chunk is partly empty, so there are more chunks than tokens need."""
        full = math.ceil(tokens / (width := self._width(tokens)))
        return Capacity(rows, drafts, tokens, full + max(full // 4, 2), width)

    def _width(self, tokens: int) -> int:
        """Attention reads the keys once for each chunk, so large passes get wide ones."""
        wanted = max(_rounded_up(tokens // _CHUNKS_IN_A_PASS, 2), _NARROWEST_CHUNK)
        return min(wanted, self._memory.chunk_width)


def _rounded_up(count: int, base: int) -> int:
    """To a power of `base`."""
    return next(size for power in itertools.count() if (size := base**power) >= count)
