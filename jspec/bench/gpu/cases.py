"""What is timed: a few engines with random weights, and the requests that each is given."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

DRAFTS, ACCEPTED, TOP_K, TOP_P = 7, 6, 20, 0.8
NODES = 32
BATCHES, CONTEXT, PREFILL = (16, 64, 256), 1024, 4096
PEER = "transformers"
STEPS = {  # The engines that each needs.
    "drafter": ("plain", "dspark"),
    "quantised": ("fp8", "int4"),
    "batches": ("batches",),
    "experts": ("experts",),
    "wide": ("plain", "wide"),
    "tree": ("chain", "tree"),
    PEER: (PEER,),
}
_PAGE = 16
_INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


class Case(NamedTuple):
    """Requests that are submitted together. With one token of output, their prefill is timed."""

    name: str
    prompt: int
    output: int
    requests: int = 1
    sampled: bool = False

    @property
    def is_prefill(self) -> bool:
        return self.output == 1

    @property
    def tokens(self) -> int:
        """Those that its rate counts."""
        return self.requests * (self.prompt if self.is_prefill else self.output)


class Setup(NamedTuple):
    name: str
    keywords: dict[str, Any]
    """Of `LLM`."""
    cases: list[Case]


class Sizes(NamedTuple):
    """The cases' sizes, for a model with too few positions for them divided by `shrink`."""

    shrink: int = 1

    @classmethod
    def fitting(cls, model: Path) -> "Sizes":
        positions = _read_config(model).get("max_position_embeddings", math.inf)
        return cls(next((2**n for n in range(6) if PREFILL // 2**n < positions), 64))

    @property
    def batches(self) -> dict[str, int]:
        return {f"{size} requests": max(size // self.shrink, 1) for size in BATCHES}

    @property
    def context(self) -> int:
        return CONTEXT // self.shrink

    @property
    def prefill(self) -> int:
        return PREFILL // self.shrink


def make_setups(sizes: Sizes, model: Path, drafter: Path, experts: Path, out: Path) -> list[Setup]:
    """A prompt is one token longer than whole pages, so that the prefix cache has all the rest."""

    def setup(name: str, cases: list[Case], **keywords: Any) -> Setup:
        usual = {
            "model": str(model),
            "load_format": "dummy",
            "max_num_seqs": max(case.requests for case in cases),
            "max_model_len": max(case.prompt + case.output for case in cases),
            "max_num_batched_tokens": sizes.context // 4,  # Longer passes would only be compiled.
        }
        return Setup(name, usual | keywords, cases)

    def one(name: str) -> list[Case]:
        return [Case(name, sizes.context // 8 + 1, sizes.context // 2)]

    def both(name: str) -> list[Case]:
        return [*one(name), one(f"{name}, sampled")[0]._replace(sampled=True)]

    pinned = {"num_speculative_tokens": DRAFTS, "adaptive": False}

    def forced(length: int, **keys: Any) -> dict[str, Any]:
        return {**pinned, "synthetic_acceptance_length": length, **keys}

    prefill = Case("prefill", sizes.prefill, 1)
    # Halfway through its output, a request has the whole context.
    prompt, output = sizes.context * 7 // 8 + 1, sizes.context // 4
    batches = [Case(name, prompt, output, size) for name, size in sizes.batches.items()]
    # On a device that cannot hold them all, the plan is to refuse, and not to preempt.
    pages = batches[-1].requests * math.ceil((prompt + output) / _PAGE)
    pool = {"block_size": _PAGE, "num_gpu_blocks_override": pages}
    learned = pinned | {"model": str(drafter)}
    return [
        setup("plain", [*both("plain"), prefill], max_num_batched_tokens=sizes.prefill),
        setup("dspark", both("dspark"), speculative_config=forced(ACCEPTED, model=str(drafter))),
        setup("fp8", one("fp8"), quantization="fp8"),
        setup("int4", one("int4"), model=str(_in_int4(model, out / "int4"))),
        setup("batches", batches, max_num_batched_tokens=sizes.context, **pool),
        setup("experts", one("experts"), model=str(experts)),
        # Lookup costs next to nothing, so its round is the target's pass over every position.
        setup("wide", one("wide"), speculative_config=forced(1, method="ngram")),
        # With random weights a learned drafter is never right, so these time a round as well.
        setup("chain", one("chain"), speculative_config=learned),
        setup("tree", one("tree"), speculative_config=learned | {"num_tree_nodes": NODES}),
        setup(PEER, [*one("plain"), prefill]),
    ]


def _read_config(model: Path) -> dict[str, Any]:
    return json.loads((model / "config.json").read_text())


def _in_int4(model: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    config = _read_config(model) | {"quantization_config": _INT4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
