"""The layout of the `speculators` library: an envelope around a layer config."""

from collections.abc import Mapping
from typing import Any

from jspec.convert.drafters import description
from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Shapes

FORMAT_VERSION = 1  # Of the drafters that jspec trains.
TRAINED_TOKENS = "jspec_trained_tokens"
LEARNT_TOKENS = "jspec_learnt_tokens"  # While serving. Any layout may have this.
_VERSION = "jspec_format_version"
_TYPE = "speculators_model_type"
_METHODS = ("eagle3", "dflash", "dflash2", "dspark")


def claims(config: Mapping[str, Any]) -> bool:
    return _TYPE in config


def verifier(config: Mapping[str, Any]) -> Any:
    match config:
        case {"speculators_config": {"verifier": {"name_or_path": name}}}:
            return name
    return None


def describe(settings: DrafterConfig, shapes: Shapes, target_layers: int) -> DrafterFormat:
    method, layers = settings.get(_TYPE, str), settings.get("transformer_layer_config", dict)
    if method not in _METHODS:
        settings.refuse(
            f"is a drafter of type {method!r}, which is not supported",
            f"Use one of type {', '.join(_METHODS)}",
        )
    if (version := settings.get(_VERSION, int, 0)) > FORMAT_VERSION:
        settings.refuse(f"has format version {version}, from a later jspec", "Upgrade jspec")
    drafts = None
    match settings.config:
        case {"speculators_config": {"proposal_methods": [dict(proposal), *_]}}:
            drafts = DrafterConfig(settings.name, proposal).size("speculative_tokens", None)

    taps = settings.taps("aux_hidden_state_layer_ids", target_layers)
    if method == "eagle3":
        options = description.eagle3_options(settings)
        options |= description.attention_options(layers, shapes)
    else:
        options = _block_options(settings, method, drafts)
    fields = description.common(settings, method, {"model_type": "qwen3", **layers}, shapes)
    if version:  # What jspec stores of these are the target's own, for other readers.
        reduced = fields["draft_vocab_size"] != layers["vocab_size"]
        fields |= {"own_embedding": False, "own_head": reduced}
    trained = settings.get(TRAINED_TOKENS, int, None)
    return DrafterFormat(
        method=method,
        layout="speculators'",
        taps=taps or description.eagle3_taps(target_layers),
        options=options,
        num_drafts=drafts,
        trained_tokens=trained and trained + settings.get(LEARNT_TOKENS, int, 0),
        **fields,
    )


def _block_options(settings: DrafterConfig, method: str, drafts: int | None) -> dict[str, Any]:
    """Masks are those that the library trains with."""
    size = settings.size("block_size", 8)
    # DSpark's older checkpoints lack the key, and show by their drafts that they skip the anchor.
    from_anchor = method == "dspark" and drafts != size - 1
    options = {"block_size": size, "anchored_window": True} | description.block_options(
        settings, from_anchor=from_anchor, causal_sliding=method != "dflash2"
    )
    if method == "dflash2":
        return options | description.dflash2_options(settings)
    return options | description.dspark_options(settings) if method == "dspark" else options


def envelope(
    method: str, target: str, architectures: list[str], num_drafts: int, keys: Mapping[str, Any]
) -> dict[str, Any]:
    """The config.json for a drafter with these further `keys`."""
    names = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}
    return {
        "architectures": [f"{names[method]}DraftModel"],
        _TYPE: method,
        "speculators_version": "0.9.0",
        _VERSION: FORMAT_VERSION,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": num_drafts}],
            "verifier": {"name_or_path": target, "architectures": architectures},
        },
        **keys,
    }
