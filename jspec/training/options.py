"""The options of `jspec train`. Those of the target are the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jspec.api.config.options import FRACTION, at_least, between, option
from jspec.api.config.speculative import MAX_DRAFTS


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    method: Literal["eagle3", "dflash", "dspark"] = option("eagle3", "default: eagle3")
    drafts: int | None = option(
        None,
        "drafts per round to train for (default: 3 for eagle3, else 7)",
        between(1, MAX_DRAFTS),
    )
    layers: int | None = option(None, "default: 1 for eagle3, else 3", between(1, 64))
    taps: Sequence[int] | None = option(
        None, "target layers whose inputs it reads (default: 3 for eagle3, else 5, spread out)"
    )
    draft_vocab_size: int = option(
        32000, "it drafts only so many of the commonest tokens (default: 32000)", at_least(2)
    )
    max_tokens: int = option(512, "most tokens in a response (default: 512)", at_least(2))
    temperature: float = option(0.0, "of the responses (default: 0)", between(0, 100))
    held_out: int = option(
        64, "conversations to measure on, up to a tenth of them (default: 64)", at_least(1)
    )
    epochs: int = option(4, "passes over the responses (default: 4)", at_least(1))
    batch_size: int | None = option(
        None, "rows of max_model_len tokens in a step (default: one per device)", at_least(1)
    )
    learning_rate: float | None = option(
        None,
        "at its peak (default: 6e-4 for a hidden size of 4096, and more for smaller)",
        FRACTION,
    )
    save_seconds: float = option(300, "time between checkpoints (default: 300)", at_least(0))
