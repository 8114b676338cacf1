"""What each tiny drafter computes, and whose format it is stored in."""

from dataclasses import dataclass, replace

EPS = 1e-2  # Large enough to show if a default is used in its place.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@dataclass(frozen=True)
class Layout:
    method: str
    format: str  # authors, specforge, speculators, deepspec, zlab, torchspec or vllm

    layers: int = 1  # For Medusa, the blocks in each head.
    hidden_size: int | None = None  # None: the target's.
    heads: int = 4
    kv_heads: int = 2
    head_dim: int | None = None  # None: hidden size / heads.
    qk_norm: bool = False
    biases: tuple[str, ...] = ()  # The linear layers that have one.
    rope_theta: float | None = 100.0  # None: the key is absent, which means 10,000.
    rope_scaling: dict | None = None
    sliding: tuple[int, ...] = ()  # The layers that have a window.
    window: int = 7

    # Indices into hs. None: the method's default. Empty: the target's state after its final norm.
    tapped: tuple[int, ...] | None = ()
    own_embedding: bool = False
    own_head: bool = False
    reduced: bool = False
    draft_vocab_size: int | None = None
    steps: int | None = None  # K, where there is no block to imply it.

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    block_size: int | None = None
    sample_from_anchor: bool = False
    is_causal: bool | None = None  # z-lab's, for all layers.
    sliding_window_non_causal: bool = False  # speculators', for sliding layers.
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    conv_kernel_size: int = 0  # Above 0: DFlash2.
    conv_group_size: int = 8
    selector_rank: int = 6
    selector_top_k: int = 8

    markov_rank: int = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    absent: tuple[str, ...] = ()  # Top-level keys to leave out of the config.

    @property
    def num_drafts(self):
        return self.block_size - (not self.sample_from_anchor) if self.block_size else self.steps

    @property
    def package(self):
        if self.method == "eagle3" and self.sliding:
            return None  # The trainer's window does not move on with the drafts.
        return {"speculators": "speculators", "zlab": "dflash"}.get(self.format)

    def default_taps(self, depth):
        if self.method == "eagle3":
            return 2, depth // 2, depth - 3
        if self.layers == 1:
            return (depth // 2 + 1,)
        return tuple(round(1 + j * (depth - 4) / (self.layers - 1)) + 1 for j in range(self.layers))

    def taps(self, depth):
        """Indices into hs for a target of this depth, clamped to what the format can name."""
        counts_outputs = self.format in ("specforge", "zlab", "deepspec", "torchspec")
        lowest = int(counts_outputs and (self.format, self.method) != ("deepspec", "dspark"))
        wanted = self.default_taps(depth) if self.tapped is None else self.tapped
        clamped = tuple(min(max(tap, lowest), depth) for tap in wanted)
        return clamped if clamped == tuple(wanted) else tuple(dict.fromkeys(clamped))

    def sized(self, target, **changes):
        """With `changes` made, and every size settled for the target with this config."""
        if "taps" in changes:
            changes["tapped"] = changes.pop("taps")
        layout, vocab = replace(self, **changes), target.vocab_size
        hidden, depth = layout.hidden_size or target.hidden_size, target.num_hidden_layers
        taps = layout.taps(depth)
        by_default = layout.tapped is None and taps == layout.default_taps(depth)
        draft_vocab = layout.draft_vocab_size or (vocab * 3 // 5 if layout.reduced else vocab)
        return replace(
            layout,
            hidden_size=hidden,
            head_dim=layout.head_dim or hidden // layout.heads,
            tapped=None if by_default else taps,
            draft_vocab_size=draft_vocab,
            reduced=draft_vocab < vocab,
            selector_top_k=min(layout.selector_top_k, vocab - 2),
        )


def _eagle3(format, **options):
    return Layout("eagle3", format, own_head=True, **options)


def _block(method, format, **options):
    return Layout(method, format, **{"layers": 2, "qk_norm": True, "block_size": 4, **options})


def _dspark(format, **options):
    heads = {"markov_rank": 6, "enable_confidence_head": True, "confidence_head_with_markov": True}
    return _block("dspark", format, **{"sample_from_anchor": True, **heads, **options})


LAYOUTS = {
    "eagle": Layout("eagle", "authors", biases=("fc",), own_embedding=True, absent=("bias",)),
    "eagle-qwen2": Layout("eagle", "authors", biases=("q_proj", "k_proj", "v_proj")),
    "eagle3": _eagle3("authors", tapped=None, reduced=True, rope_theta=None),
    "eagle3-specforge": _eagle3(
        "specforge", tapped=(1, 3, 5), own_embedding=True, head_dim=16, reduced=True
    ),
    "eagle3-narrow": _eagle3("specforge", tapped=(2, 4, 5), own_embedding=True, hidden_size=24),
    "eagle3-last": _eagle3("specforge"),
    "eagle3-speculators": _eagle3(
        "speculators",
        tapped=(1, 3, 4),
        steps=3,
        reduced=True,
        own_embedding=True,
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
    ),
    "eagle3-qwen3": _eagle3(
        "speculators", tapped=(0, 2, 4, 6), steps=4, layers=2, qk_norm=True, fc_norm=True
    ),
    "eagle3-sliding": _eagle3("speculators", tapped=(1, 2, 5), steps=3, qk_norm=True, sliding=(0,)),
    "eagle3-deepspec": _eagle3(
        "deepspec", tapped=(1, 2, 3, 4, 5), steps=4, qk_norm=True, own_embedding=True
    ),
    "dflash": _block("dflash", "zlab", tapped=None, head_dim=16),
    "dflash-sliding": _block(
        "dflash",
        "zlab",
        tapped=(4, 1, 3),
        block_size=5,
        sliding=(0,),
        input_embedding_scale=3.0,
        output_multiplier=1.5,
        final_logit_softcapping=4.0,
        absent=("block_size",),
    ),
    "dflash-causal": _block(
        "dflash",
        "zlab",
        tapped=(2, 5),
        is_causal=True,
        biases=("q_proj", "k_proj", "v_proj", "o_proj"),
        rope_scaling=YARN,
    ),
    "dflash-speculators": _block(
        "dflash", "speculators", tapped=(1, 3, 5), reduced=True, sliding=(1,)
    ),
    "dflash-torchspec": _block("dflash", "torchspec", tapped=(2, 3, 5), own_embedding=True),
    "dflash2": _block(
        "dflash", "zlab", tapped=(1, 4), conv_kernel_size=2, sliding=(0,), is_causal=False
    ),
    "dflash2-speculators": _block(
        "dflash",
        "speculators",
        tapped=(2, 3, 5),
        block_size=5,
        conv_kernel_size=3,
        sliding=(0,),
        sliding_window_non_causal=True,
        absent=("sliding_window_non_causal",),
    ),
    "dspark-deepspec": _dspark(
        "deepspec", tapped=(0, 1, 3, 4, 5), own_embedding=True, own_head=True
    ),
    "dspark-rank0": _dspark(
        "deepspec",
        tapped=(2, 4),
        own_embedding=True,
        own_head=True,
        markov_rank=0,
        enable_confidence_head=False,
        confidence_head_with_markov=False,
    ),
    "dspark-specforge": _dspark("specforge", tapped=(2, 3, 5), head_dim=16),
    "dspark-glm": _dspark(
        "speculators", tapped=(1, 2, 3, 4, 5), layers=3, sliding=(0, 1, 2), block_size=5
    ),
    "dspark-gated": _dspark(
        "speculators",
        tapped=(1, 4),
        markov_head_type="gated",
        sample_from_anchor=False,
        confidence_head_with_markov=False,
        absent=("sample_from_anchor",),
    ),
    "dspark-rnn": _dspark("speculators", tapped=(2, 3, 6), markov_head_type="rnn", reduced=True),
    "medusa": Layout("medusa", "authors", steps=4, layers=2, biases=("linear",)),
    "medusa-vllm": Layout("medusa", "vllm", steps=3, layers=2),
    "medusa-truncated": Layout("medusa", "vllm", steps=3, biases=("linear",), reduced=True),
}
