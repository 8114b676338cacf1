"""The layers of DeepSeek-V4 and of its drafters, and their names in its checkpoints."""

import functools
import re
from dataclasses import replace
from typing import Any

from jspec.layers import (
    Clamped,
    Experts,
    GatedMLP,
    GroupedRouter,
    HyperLayer,
    Manifold,
    Mixer,
    MoE,
    Placement,
    RMSNorm,
    Rope,
    Router,
)
from jspec.layers.compressed_attention import CompressedAttention, WindowAttention
from jspec.layers.compressor import Compressor, EntryIndexer
from jspec.layers.rope import TrailingRope, rotated_size
from jspec.layers.router import HashRouter
from jspec.utils.errors import SetupError

Config = Any
_SCORINGS = "sqrtsoftplus", "sigmoid", "softmax"
_PUBLISHED = {
    **HyperLayer.renamed,
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.": "hc_head_",
    "self_attn.": "attn.",
    "entry_indexer.": "indexer.",
    "input_layernorm.": "attn_norm.",
    "post_attention_layernorm.": "ffn_norm.",
    "mlp.": "ffn.",
    "e_score_correction_bias": "bias",
    "shared_expert.": "shared_experts.",
    "gate_proj.": "w1.",
    "down_proj.": "w2.",
    "up_proj.": "w3.",
}
# What serves images, and drafters' copies of their target's tables.
UNREAD = re.compile(
    r"^(vision\.|aligner\.|image_)|\.bias_vl$|^mtp\..*\.(tok_emb|embed|head)\.weight$"
)


def published_name(parameter: str) -> str:
    return re.sub("|".join(map(re.escape, _PUBLISHED)), lambda ours: _PUBLISHED[ours[0]], parameter)


def make_manifold(config: Config) -> Manifold:
    return Manifold(
        streams=config.hc_mult,
        embed=config.hidden_size,
        iterations=config.hc_sinkhorn_iters,
        eps=config.hc_eps,
        norm_eps=config.rms_norm_eps,
    )


def make_norm(config: Config, place: Placement) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps, place)


def make_layer(
    config: Config, place: Placement, mixer: Mixer, *, hashed: bool = False
) -> HyperLayer:
    embed, hidden = config.hidden_size, config.moe_intermediate_size
    activation, count = Clamped(config.hidden_act, config.swiglu_limit), config.n_routed_experts
    mlp = MoE(
        _make_router(config, place, hashed),
        Experts(place, count=count, embed=embed, hidden=hidden, activation=activation),
        GatedMLP(embed, hidden * config.n_shared_experts, activation, place, bias=config.mlp_bias),
    )
    norm = functools.partial(make_norm, config, place)
    return HyperLayer(mixer, mlp, norm, make_manifold(config), place)


def make_attention(config: Config, place: Placement, kind: str) -> Mixer:
    if kind == "sliding_attention":
        return WindowAttention(place, **window_options(config))
    options, is_sparse = window_options(config, "compress"), kind == "compressed_sparse_attention"
    compressor = functools.partial(
        Compressor,
        place,
        rate=config.compress_rates[kind],
        overlap=is_sparse,
        **{key: options[key] for key in ("embed", "rope", "eps")},
    )
    indexer = None
    if is_sparse:
        indexer = EntryIndexer(
            place,
            compressor(dim=config.index_head_dim),
            embed=config.hidden_size,
            query_rank=config.q_lora_rank,
            heads=config.index_n_heads,
            limit=config.index_topk,
        )
    return CompressedAttention(place, compressor(dim=config.head_dim), indexer, **options)


def window_options(config: Config, rope_kind: str = "main") -> dict[str, Any]:
    rope = config.rope_parameters[rope_kind]
    return {
        "embed": config.hidden_size,
        "heads": config.num_attention_heads,
        "dim": config.head_dim,
        "query_rank": config.q_lora_rank,
        "groups": config.o_groups,
        "output_rank": config.o_lora_rank,
        "window": config.sliding_window,
        "rope": TrailingRope(Rope.from_parameters(rope, rotated_size(rope, config.head_dim))),
        "eps": config.rms_norm_eps,
    }


def _make_router(config: Config, place: Placement, hashed: bool) -> Router:
    if config.scoring_func not in _SCORINGS:
        raise SetupError(
            f"scoring_func={config.scoring_func!r} is not supported. Use a checkpoint with one of: "
            f"{', '.join(_SCORINGS)}."
        )
    options = {
        "embed": config.hidden_size,
        "experts": config.n_routed_experts,
        "choices": config.num_experts_per_tok,
        "normalise": config.norm_topk_prob,
    }
    router = (
        HashRouter(place, vocab=config.vocab_size, **options)
        if hashed
        else GroupedRouter(place, groups=1, kept_groups=1, gain=1, **options)
    )
    router.rule = replace(
        router.rule, scoring=config.scoring_func, gain=config.routed_scaling_factor
    )
    return router
