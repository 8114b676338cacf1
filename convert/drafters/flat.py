"""Layouts whose config is a layer config with extra keys: the authors', SpecForge's, DeepSpec's."""

from collections.abc import Mapping
from typing import Any

from jspec.convert.drafters import description
from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Method, Shapes

_KEYS = {"draft_vocab_size", "dflash_config", "eagle_config", "target_layer_ids"}
_NAMED: tuple[Method, ...] = ("eagle3", "dflash2", "dspark", "dflash")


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
    fields = description.common(settings, config, shapes)
    if method == "eagle":
        bias = "fc.bias" in shapes if shapes else settings.get("bias", bool, True)
        options = {"fc_bias": bias, **description.attention_options(config, shapes)}
        return DrafterFormat(method=method, layout="its authors'", options=options, **fields)
    if method == "eagle3":
        return _eagle3(settings, shapes, target_layers, fields)
    return _block(settings, shapes, method, target_layers, fields)


def _architecture(config: Mapping[str, Any]) -> str:
    return str(config.get("architectures")).lower()


def _named(config: Mapping[str, Any]) -> Method | None:
    return next((method for method in _NAMED if method in _architecture(config)), None)


def _method(settings: DrafterConfig, shapes: Shapes, asked: str | None) -> Method | None:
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
    unsaid: tuple[Method, ...] = () if shapes else ("eagle", "eagle3")
    return next((method for method in unsaid if method == asked), None)


def _eagle3(
    settings: DrafterConfig, shapes: Shapes, target_layers: int, fields: dict[str, Any]
) -> DrafterFormat:
    # The key counts inputs at the top level, and outputs in SpecForge's section.
    key = "eagle_aux_hidden_state_layer_ids"
    in_section = bool(settings.get("eagle_config", dict, {}).get(key))
    taps = settings.taps(key, in_section) or settings.taps("target_layer_ids", 1)
    tapped = settings.get("use_aux_hidden_state", bool, True)
    midlayer = any(name.startswith("midlayer.") for name in shapes)
    return DrafterFormat(
        method="eagle3",
        layout="DeepSpec's" if "target_layer_ids" in settings.config else "its authors'",
        taps=(taps or description.eagle3_taps(target_layers)) if tapped else (),
        options=description.eagle3_options(settings)
        | description.attention_options(settings.config, shapes),
        renamed={"layers.0.": "midlayer."} if midlayer else {},
        num_drafts=settings.size("ttt_length", None),
        **fields,
    )


def _block(
    settings: DrafterConfig,
    shapes: Shapes,
    method: Method,
    target_layers: int,
    fields: dict[str, Any],
) -> DrafterFormat:
    causal = settings.get("is_causal", bool, settings.get("causal", bool, None))
    size = settings.size("block_size", 16)
    from_anchor = settings.get("sample_from_anchor", bool, method == "dspark")
    options = {
        "block_size": size,
        "mask_token_id": settings.get("mask_token_id", int),
        "sample_from_anchor": from_anchor,
        "causal_full": bool(causal),
        "causal_sliding": causal is not False,
        "input_embedding_scale": settings.get("input_embedding_scale", float, 1.0),
        "output_multiplier": settings.get("output_multiplier", float, 1.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0),
    }
    if method == "dflash2":
        options |= description.dflash2_options(settings)
    elif method == "dspark":
        options |= description.dspark_options(settings)
    nested = any(name.startswith("logit_head.") for name in shapes)  # In older SpecForge.
    layout = "SpecForge's" if "dflash_config" in settings.config else "DeepSpec's"
    return DrafterFormat(
        method=method,
        layout=layout if method == "dspark" else "z-lab's",
        renamed={n: f"logit_head.{n}" for n in ("markov_head.", "confidence_head.") if nested},
        taps=settings.taps("target_layer_ids", 1)
        or description.spread_taps(settings.size("num_hidden_layers"), target_layers),
        options=options,
        num_drafts=size - (not from_anchor),
        **fields,
    )
