"""Layouts whose config is a layer config with extra keys: the authors', SpecForge's, DeepSpec's."""

from collections.abc import Mapping
from typing import Any

from jspec.convert.drafters import description
from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Shapes

_KEYS = {"draft_vocab_size", "dflash_config", "eagle_config", "target_layer_ids"}
_NAMED: tuple[str, ...] = ("eagle3", "dflash2", "dspark", "dflash")
_SPELLINGS = {
    "layers.0.": "midlayer.",
    # TorchSpec's.
    "fc.": "context_proj.",
    "hidden_norm.": "context_norm.",
    "norm.": "final_norm.",
    # Older SpecForge's.
    "markov_head.": "logit_head.markov_head.",
    "confidence_head.": "logit_head.confidence_head.",
}


def claims(config: Mapping[str, Any]) -> bool:
    speculator = config.get("model_type") == "mlp_speculator"
    return speculator or bool(_KEYS & config.keys()) or _named(config) is not None


def describe(
    settings: DrafterConfig, shapes: Shapes, target_layers: int, asked: str | None
) -> DrafterFormat | None:
    config = settings.config
    if config.get("model_type") == "mlp_speculator" or "gemma" in _architecture(config):
        if not claims(config):
            return None
        kind = config.get("architectures") or config.get("model_type")
        settings.refuse(f"is a drafter of type {kind}, which is not supported", "Use another")
    if (method := _method(settings, shapes, asked)) is None:
        return None
    if _begins(shapes, "midlayer.") and not _begins(shapes, "layers."):
        config = {**config, "num_hidden_layers": 1}  # Some give their target's number.
    fields = description.common(settings, method, config, shapes)
    if method == "eagle":
        bias = "fc.bias" in shapes if shapes else settings.get("bias", bool, True)
        options = {"fc_bias": bias, **description.attention_options(config, shapes)}
        return DrafterFormat(method=method, layout="its authors'", options=options, **fields)
    if method == "eagle3":
        return _eagle3(settings, shapes, target_layers, fields)
    return _block(settings, shapes, method, target_layers, fields)


def _begins(shapes: Shapes, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in shapes)


def _renamed(shapes: Shapes) -> dict[str, str]:
    return {ours: theirs for ours, theirs in _SPELLINGS.items() if _begins(shapes, theirs)}


def _architecture(config: Mapping[str, Any]) -> str:
    return str(config.get("architectures")).lower()


def _named(config: Mapping[str, Any]) -> str | None:
    names = f"{_architecture(config)} {config.get('model_type')}"
    return next((method for method in _NAMED if method in names), None)


def _method(settings: DrafterConfig, shapes: Shapes, asked: str | None) -> str | None:
    config = settings.config
    if settings.get("projector_type", str, "") == "dspark":
        return "dspark"
    if named := _named(config):
        return named
    if "dflash_config" in config:
        return "dflash"
    if claims(config) or any(".hidden_norm." in name for name in shapes):
        return "eagle3"
    if "fc.weight" in shapes:
        return "eagle"
    unsaid: tuple[str, ...] = () if shapes else ("eagle", "eagle3")
    return next((method for method in unsaid if method == asked), None)


def _eagle3(
    settings: DrafterConfig, shapes: Shapes, target_layers: int, fields: dict[str, Any]
) -> DrafterFormat:
    taps = settings.taps("eagle_aux_hidden_state_layer_ids", target_layers)
    tapped = settings.get("use_aux_hidden_state", bool, True)
    return DrafterFormat(
        method="eagle3",
        layout="DeepSpec's" if "target_layer_ids" in settings.config else "its authors'",
        taps=(taps or description.eagle3_taps(target_layers)) if tapped else (),
        options=description.eagle3_options(settings)
        | description.attention_options(settings.config, shapes),
        renamed=_renamed(shapes),
        num_drafts=settings.size("ttt_length", None),
        **fields,
    )


def _block(
    settings: DrafterConfig,
    shapes: Shapes,
    method: str,
    target_layers: int,
    fields: dict[str, Any],
) -> DrafterFormat:
    size = settings.size("block_size", 16)
    options = {"block_size": size} | description.block_options(
        settings, from_anchor=method == "dspark", causal_sliding=True
    )
    if method == "dflash2":
        options |= description.dflash2_options(settings)
    elif method == "dspark":
        options |= description.dspark_options(settings)
    layout, taps = "z-lab's", settings.size("num_hidden_layers")
    if "target_num_hidden_layers" in settings.config:
        layout, taps = "TorchSpec's", settings.size("num_target_layers", 5)
    elif method == "dspark":
        layout = "SpecForge's" if "dflash_config" in settings.config else "DeepSpec's"
    return DrafterFormat(
        method=method,
        layout=layout,
        renamed=_renamed(shapes),
        taps=settings.taps("target_layer_ids", target_layers)
        or description.spread_taps(taps, target_layers),
        options=options,
        num_drafts=size - (not options["sample_from_anchor"]),
        **fields,
    )
