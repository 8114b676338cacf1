"""What any drafter's checkpoint is brought to, and the checked reading of its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from jspec.convert.errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]
"""Of a checkpoint's tensors. Empty for random weights."""

_SECTIONS = ("dflash_config", "spec_config", "eagle_config")
# Keys that change the arithmetic, each with the value at which it does not. Any other value is
# refused, unless the layout has read the key.
_NEUTRAL = {
    **dict.fromkeys(
        """use_swa attention_sink_bias attention_k_eq_v log_snr_conditioning
        enable_qwen35_gated_q_proj use_mtp_layernorm parallel_drafting norm_before_residual
        norm_before_fc fc_norm norm_output""".split(),
        False,
    ),
    **dict.fromkeys(
        """input_embedding_scale output_multiplier logit_scale attention_value_scale
        parallel_draft_step""".split(),
        1.0,
    ),
    "final_logit_softcapping": 0.0,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "attention_mode": "gqa",
    "projector_type": "dspark",
}
_CAUSAL = "is_causal", "causal", "causal_head", "dflash_query_causal"
_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
_TAP_SHIFTS = {  # 1 where a key numbers layers by their outputs.
    "aux_hidden_state_layer_ids": 0,
    _EAGLE_TAPS: 0,
    "target_layer_ids": 1,
    "dspark_target_layer_ids": 1,
}


@dataclass(frozen=True, kw_only=True)
class DrafterFormat:
    method: str
    layout: str
    layers: dict[str, Any]
    """A transformers config, for its layers and the target's vocabulary."""
    taps: tuple[int, ...] = ()
    """Tap i is the residual stream as it enters the target's layer i, whatever the file's count."""
    draft_vocab_size: int
    own_embedding: bool = False
    own_head: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """Particular to the method, under the names of the `speculators` layout where it has them."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Beginnings of tensor names that differ from that layout's."""
    num_drafts: int | None = None
    target_size: int
    target_layers: int | None = None
    trained_tokens: int | None = None
    unread: tuple[str, ...] = ()
    """Keys of the drafter's own sections that nothing here knows."""


class DrafterConfig:
    """A config.json, whose keys may be at the top or in one of a few sections."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self.name, self.config = name, config
        sections = [config.get(section) for section in _SECTIONS]
        self._sections = [*(part for part in sections if isinstance(part, dict)), config]
        self._read: set[str] = set()

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        """Without a `default`, the key is required. Numbers must not be negative."""
        self._read.add(key)
        value = next((part[key] for part in self._sections if part.get(key) is not None), None)
        if value is None:
            if default is ...:
                self.refuse(f"has no {key} in its config.json", "Add it")
            return default
        number = kind in (int, float)
        if not (type(value) in (kind, int) and value >= 0 if number else type(value) is kind):
            self.refuse(f"has {key}={value!r:.40}, which is no valid {kind.__name__}", "Correct it")
        return value

    def size(self, key: str, default: Any = ...) -> Any:
        if (value := self.get(key, int, default)) == 0:
            self.refuse(f"has {key}=0", "Make it positive")
        return value

    def agreed(self, flags: Mapping[str, bool | None], default: bool | None) -> bool | None:
        """What these keys say, where each is another name for one setting."""
        given = {key: flag for key, flag in flags.items() if flag is not None}
        if len({*given.values()}) > 1:
            self.refuse(f"has {' and '.join(given)}, which contradict each other", "Correct one")
        return next(iter(given.values()), default)

    def taps(self, first: str, target_layers: int) -> tuple[int, ...]:
        """As layers' inputs, from the key `first` or else from any other that names them."""
        for key in first, *_TAP_SHIFTS:
            if ids := self.get(key, list, []):
                if not all(type(i) is int for i in ids):
                    self.refuse(f"has {key}={ids!r:.40}, which is no list of layers", "Correct it")
                shift = _TAP_SHIFTS[key]
                if key == _EAGLE_TAPS and self.get("eagle_config", dict, {}).get(key):
                    # There they count outputs, unless they can only be inputs or are the usual.
                    shift = max(ids) != target_layers and tuple(ids) != eagle3_taps(target_layers)
                return tuple(i + shift for i in ids)
        return ()

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        raise CheckpointError(f"{self.name} {cause}. {remedy}.")

    def finish(self, described: DrafterFormat) -> DrafterFormat:
        """Refuse what would change the arithmetic, and has not been read."""
        for key in sorted(_NEUTRAL.keys() - (self._read - {"projector_type"})):
            if (value := self.get(key, type(_NEUTRAL[key]), _NEUTRAL[key])) != _NEUTRAL[key]:
                self.refuse(f"sets {key}={value!r}, which is not supported", "Use another drafter")
        own = {key for part in self._sections[:-1] for key in part if part[key] is not None}
        return replace(described, unread=tuple(sorted(own - self._read - _TAP_SHIFTS.keys())))


def common(
    settings: DrafterConfig, method: str, layers: Mapping[str, Any], shapes: Shapes
) -> dict[str, Any]:
    """The fields that every layout with layers gives in the same way."""
    if not method.startswith("eagle"):
        layers = _whole_rotation(layers)
    sizes, head = DrafterConfig(settings.name, layers), shapes.get("lm_head.weight")
    vocab = sizes.size("vocab_size")
    draft_vocab = settings.size("draft_vocab_size", head[0] if head else vocab)
    return {
        "layers": _as_qwen3(sizes),
        "draft_vocab_size": draft_vocab,
        "own_embedding": "embed_tokens.weight" in shapes,
        "own_head": head is not None or draft_vocab != vocab,
        "target_size": settings.size("target_hidden_size", sizes.size("hidden_size")),
        # Where both keys are given, as by TorchSpec, the second counts taps.
        "target_layers": settings.get("target_num_hidden_layers", int, None)
        or settings.get("num_target_layers", int, None),
    }


def _whole_rotation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Trainers of blocks rotate the whole head, even if they copy a share from the target."""
    return {
        key: _whole_rotation(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "partial_rotary_factor"
    }


def _as_qwen3(sizes: DrafterConfig) -> dict[str, Any]:
    """Qwen3's config allows heads of any size. Another family's keeps its own defaults."""
    layers, heads = dict(sizes.config), sizes.size("num_attention_heads")
    kinds = sizes.get("layer_types", list, [])[: sizes.size("num_hidden_layers")]
    if layers.get("model_type") != "qwen3":
        layers["head_dim"] = sizes.size("head_dim", sizes.size("hidden_size") // heads)
        asked = sizes.get("use_sliding_window", bool, False)
        layers["use_sliding_window"] = asked or "sliding_attention" in kinds
    rope = layers.get("rope_parameters")
    if isinstance(rope, dict) and "sliding_attention" in rope:  # As `speculators` chooses.
        layers["rope_parameters"] = rope["sliding_attention"]
    shared = {"num_key_value_heads": sizes.size("num_key_value_heads", heads)}
    return layers | shared | {"model_type": "qwen3", "layer_types": kinds or None}


def attention_options(layers: Mapping[str, Any], shapes: Shapes) -> dict[str, bool]:
    """EAGLE's layers follow their target's family, which their configs do not always name."""

    def has(ending: str, family: str) -> bool:
        return (
            any(n.endswith(ending) for n in shapes)
            if shapes
            else layers.get("model_type") == family
        )

    return {"qk_norm": has("q_norm.weight", "qwen3"), "qkv_bias": has("q_proj.bias", "qwen2")}


def eagle3_options(settings: DrafterConfig) -> dict[str, bool]:
    keys = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
    return {key: settings.get(key, bool, False) for key in keys}


def eagle3_taps(target_layers: int) -> tuple[int, ...]:
    return 2, target_layers // 2, target_layers - 3


def spread_taps(count: int, target_layers: int) -> tuple[int, ...]:
    """z-lab's taps, where a config names none: one for each of the drafter's layers."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) + 1 for i in range(count))


def block_options(
    settings: DrafterConfig, *, from_anchor: bool, causal_sliding: bool
) -> dict[str, Any]:
    """What DFlash and its successors share. The arguments are the layout's defaults."""
    causal = settings.agreed({key: settings.get(key, bool, None) for key in _CAUSAL}, None)
    skips, sees_all = (
        settings.get(key, bool, None)
        for key in ("dspark_bonus_anchor", "sliding_window_non_causal")
    )
    anchors = {
        "sample_from_anchor": settings.get("sample_from_anchor", bool, None),
        "dspark_bonus_anchor": None if skips is None else not skips,
    }
    if sees_all is not None:
        causal_sliding = not sees_all
    return {
        "mask_token_id": settings.get("mask_token_id", int),
        "sample_from_anchor": settings.agreed(anchors, from_anchor),
        "causal_full": bool(causal),
        "causal_sliding": causal_sliding if causal is None else causal,
        "input_embedding_scale": settings.get("input_embedding_scale", float, 1.0),
        "output_multiplier": settings.get("output_multiplier", float, 1.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0),
    }


def dflash2_options(settings: DrafterConfig) -> dict[str, int]:
    usual = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    }
    return {key: settings.size(key, value) for key, value in usual.items()}


def dspark_options(settings: DrafterConfig) -> dict[str, Any]:
    """SpecForge, known by its `projector_type`, has defaults of its own."""
    usual = settings.get("projector_type", str, None) is None
    confident = usual or settings.get("confidence_head_alpha", float, 0) > 0
    kind = settings.get("markov_head_type", str, "vanilla")
    if kind not in ("vanilla", "gated", "rnn"):
        settings.refuse(f"has a Markov head of type {kind!r}", "Use one of vanilla, gated or rnn")
    return {
        "markov_rank": settings.get("markov_rank", int, 256 * usual),
        "markov_head_type": kind,
        "enable_confidence_head": settings.get("enable_confidence_head", bool, confident),
        "confidence_head_with_markov": settings.get("confidence_head_with_markov", bool, usual),
    }
