"""Muse Glimmer's assistant: DFlash, with a block whose slots all see each other."""

from collections.abc import Mapping
from typing import Any

from jspec.convert.drafters import description
from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Shapes

_VOCAB = 202_048  # Its target's, which its own config does not give.


def claims(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "muse_glimmer_assistant"


def describe(settings: DrafterConfig, shapes: Shapes, target_layers: int) -> DrafterFormat:
    size, depth = settings.size("block_size"), settings.size("num_hidden_layers")
    if not (taps := settings.taps("target_layer_ids", target_layers)):
        settings.refuse("has no target_layer_ids in its config.json", "Add them")
    layers = {
        "rope_theta": 500_000.0,
        **settings.config,
        "vocab_size": settings.size("vocab_size", _VOCAB),
        "layer_types": settings.get("layer_types", list, ["sliding_attention"] * depth),
        # Its window is a distance, and so leaves out the query's own position.
        "sliding_window": settings.size("sliding_window") + 1,
    }
    options = description.block_options(settings, from_anchor=False, causal_sliding=False)
    return DrafterFormat(
        method="dflash",
        layout="Muse Glimmer's",
        taps=taps,
        options={"block_size": size} | options,
        renamed={"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."},
        num_drafts=size - (not options["sample_from_anchor"]),
        **description.common(settings, "dflash", layers, shapes),
    )
