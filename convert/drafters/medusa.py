"""Medusa's heads, as their authors and vLLM store them."""

import re
from collections.abc import Mapping
from typing import Any

from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Shapes

_HEAD = re.compile(r"(medusa_heads?\.)?(lm_heads\.\d+|\d+\.\d+)\.weight")


def claims(config: Mapping[str, Any]) -> bool:
    return "medusa_num_heads" in config or config.get("model_type") == "medusa"


def describe(settings: DrafterConfig, shapes: Shapes, target_layers: int) -> DrafterFormat:
    """Sizes come from the tensors: the authors' configs leave some out, and undercount heads."""
    authors = "medusa_num_heads" in settings.config
    heads = [shape for name, shape in shapes.items() if _HEAD.fullmatch(name) and len(shape) == 2]
    if shapes and not heads:
        settings.refuse("has no output matrix for each Medusa head", "Use a checkpoint that has")
    count = len(heads) or settings.size("medusa_num_heads" if authors else "num_heads", 5)
    rows, size = heads[0] if heads else (settings.size("vocab_size"), settings.size("hidden_size"))
    vocab = settings.size("vocab_size") if "token_map" in shapes else rows
    biased = any(name.endswith(".bias") for name in shapes) if shapes else authors
    depth = settings.get("medusa_num_layers" if authors else "num_hidden_layers", int, 1)
    return DrafterFormat(
        method="medusa",
        layout="its authors'" if authors else "vLLM's",
        layers={"model_type": "llama", "hidden_size": size, "vocab_size": vocab}
        | {"num_attention_heads": 1},
        draft_vocab_size=rows,
        options={"heads": count, "depth": depth, "bias": biased},
        num_drafts=count,
        target_size=size,
    )
