"""Which contenders take part, and how each is made."""

import importlib.util
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jspec.api.config import EngineConfig
from jspec.bench.gguf_file import can_write, write_gguf
from jspec.bench.hugging_face import Transformers
from jspec.bench.llama_cpp import LlamaCpp
from jspec.bench.ours import Jspec
from jspec.bench.workloads import Workload
from jspec.convert.orbax import MANIFEST
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.ngram import NgramDrafter
from jspec.loader.weights import Weights
from jspec.plan import Plan, make_plan
from jspec.utils.console import notice
from jspec.utils.errors import SetupError

PLAIN, SPECULATIVE, PINNED = "jspec plain", "jspec speculative", "jspec pinned K"
TRANSFORMERS = "transformers plain"
CHOICES = (
    *("plain", "speculative", "pinned", "wrong", "one-round"),
    *("transformers", "assisted", "llama.cpp", "llama.cpp-draft"),
)
FORCED = "synthetic_acceptance_length"
LLAMA_CPP_SECONDS = 300


@dataclass(frozen=True)
class Entry:
    name: str
    make: partial[Any]
    """Gives the `Contender`, and is called in its own process."""
    batches: bool = True
    files: dict[Path, Callable[[], None]] = field(default_factory=dict)
    """What it reads, with the way to write each."""

    @property
    def ours(self) -> bool:
        return self.make.func is Jspec

    def takes(self, workload: Workload) -> bool:
        if workload.kind == "scaling":
            return self.ours
        return self.batches or all(len(job.requests) == 1 for job in workload.jobs)


class _Unavailable(Exception):
    """Says why, and what would help."""


def choose(
    plan: Plan, keywords: dict[str, Any], flags: dict[str, Any], scratch: Path
) -> list[Entry]:
    """Plain jspec always runs: it is the measure of the others' speed and output."""
    makers = _Makers(plan, keywords, flags, scratch).by_choice()
    named = flags.get("contenders", [])
    if "no_transformers" in flags and {"transformers", "assisted"} & {*named}:
        raise SetupError("--no-transformers contradicts --contenders. Give one.")
    entries = [Entry(PLAIN, partial(Jspec, {**keywords, "speculative_config": None}))]
    for choice in filter((named or _usual(plan, flags)).__contains__, makers):
        try:
            entries.append(makers[choice]())
        except _Unavailable as reason:
            if named or choice == "llama.cpp":
                raise SetupError(f"Cannot time the contender {choice}: {reason}") from None
            notice(f"{'transformers' if choice == 'assisted' else choice} is left out: {reason}")
    if "larger_pool" in flags:
        pages = make_plan(EngineConfig.from_keywords(keywords)).memory.layout.num_pages
        larger = {**keywords, "num_gpu_blocks_override": 8 * pages}
        entries.append(Entry("jspec, 8x the pages", partial(Jspec, larger)))
    if "predicted" in flags:
        entries.append(Entry("jspec predicted", partial(Jspec, keywords, predicted=True)))
    return sorted(entries, key=lambda entry: not entry.ours)


def _usual(plan: Plan, flags: dict[str, Any]) -> list[str]:
    drafter, peers = plan.drafting.drafter, "no_transformers" not in flags
    wanted = {
        "speculative": plan.config.speculative_config is not None,
        "transformers": peers,
        "assisted": peers and (type(drafter) is DraftModel or isinstance(drafter, NgramDrafter)),
        "llama.cpp": "llama_cpp" in flags,
        "llama.cpp-draft": "llama_cpp" in flags and type(drafter) is DraftModel,
    }
    return [choice for choice, is_wanted in wanted.items() if is_wanted]


@dataclass(frozen=True)
class _Makers:
    plan: Plan
    keywords: dict[str, Any]
    flags: dict[str, Any]
    scratch: Path

    def by_choice(self) -> dict[str, Callable[[], Entry]]:
        one_round = partial(Jspec, self.keywords, one_round=True)
        return {
            "speculative": lambda: Entry(SPECULATIVE, partial(Jspec, self._drafting())),
            "pinned": lambda: Entry(PINNED, partial(Jspec, self._drafting(adaptive=False))),
            "wrong": self._wrong,
            "one-round": lambda: Entry("jspec one round a call", one_round),
            "transformers": lambda: Entry(TRANSFORMERS, self._transformers()),
            "assisted": self._assisted,
            "llama.cpp": lambda: self._llama_cpp("llama.cpp plain", self.plan.weights),
            "llama.cpp-draft": lambda: self._llama_cpp(
                "llama.cpp speculative", self.plan.weights, self._draft_model()
            ),
        }

    def _drafting(self, **keys: Any) -> dict[str, Any]:
        if "speculative_config" not in self.keywords:
            raise _Unavailable("it needs a drafter. Add --spec-model or --spec-method.")
        return {**self.keywords, "speculative_config": self.keywords["speculative_config"] | keys}

    def _draft_model(self) -> Weights:
        drafting = self.plan.drafting
        if type(drafting.drafter) is not DraftModel or drafting.weights is None:
            raise _Unavailable("it needs a draft model. Name one with --spec-model.")
        return drafting.weights

    def _wrong(self) -> Entry:
        if self.plan.drafting.weights is None:
            raise _Unavailable("it needs a drafter with weights. Name one with --spec-model.")
        keywords = self._drafting(**{FORCED: None})
        return Entry("jspec wrong drafter", partial(Jspec, keywords, wrong=True))

    def _transformers(self, **options: Any) -> partial[Any]:
        plan, checkpoint = self.plan, self.plan.weights.checkpoint
        if checkpoint is None or plan.weights.quantization or checkpoint.repository.has(MANIFEST):
            raise _Unavailable("it cannot share random, quantised or converted weights.")
        if importlib.util.find_spec("torch") is None:
            raise _Unavailable("it needs torch. Run `pip install torch` to include it.")
        device = "cuda" if plan.hardware.platform == "gpu" else "cpu"
        folder, ends = str(checkpoint.repository.folder), sorted(plan.text.end_tokens)
        return partial(Transformers, folder, str(plan.place.dtype), device, ends, **options)

    def _assisted(self) -> Entry:
        if isinstance(self.plan.drafting.drafter, NgramDrafter):
            make = self._transformers(lookup_tokens=self.plan.settings.num_drafts)
            return Entry("transformers lookup", make, batches=False)
        checkpoint = self._draft_model().checkpoint
        make = self._transformers(assistant=checkpoint and str(checkpoint.repository.folder))
        return Entry("transformers assisted", make, batches=False)

    def _llama_cpp(self, name: str, *models: Weights) -> Entry:
        plan, folder = self.plan, self.flags.get("llama_cpp")
        if not (server := shutil.which("llama-server", path=folder)):
            raise _Unavailable(
                f"there is no llama-server in {folder or 'PATH'}. Give its folder to --llama-cpp."
            )
        if importlib.util.find_spec("gguf") is None:
            raise _Unavailable("its weights are written with gguf. Run `pip install gguf`.")
        if not all(map(can_write, models)) or not 1 <= len(plan.text.end_tokens) <= 3:
            raise _Unavailable(
                "its weights can be written only from unquantised Llama checkpoints with unscaled "
                "RoPE, no biases and one to three end tokens, such as SmolLM2. Use one of those."
            )
        files: dict[Path, Callable[[], None]] = {}
        for index, weights in enumerate(models):
            assert weights.checkpoint is not None
            file, ends = self.scratch / f"{index}.gguf", plan.text.end_tokens
            files[file] = partial(write_gguf, weights.checkpoint, plan.place.dtype, ends, file)
        seconds = self.flags.get("llama_cpp_seconds", LLAMA_CPP_SECONDS)
        sizes = self.keywords["max_model_len"], plan.settings.num_drafts
        make = partial(LlamaCpp, server, list(files), str(plan.place.dtype), *sizes, seconds)
        return Entry(name, make, batches=False, files=files)
