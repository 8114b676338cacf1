"""`speculative_config`, and the separate keywords that stand for its keys."""

import json
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self

from jspec.api.config.methods import AUTO, LEARNED, LOOKUPS
from jspec.api.config.options import (
    FRACTION,
    Keys,
    at_least,
    between,
    check_fields,
    field_names,
    option,
)
from jspec.drafters import Drafter
from jspec.utils.errors import SetupError

# Keyword of `LLM` -> key of `speculative_config`. All but the first four are from vLLM 0.7.
SPECULATIVE_KEYWORDS = {
    "spec_model": "model",
    "spec_method": "method",
    "spec_tokens": "num_speculative_tokens",
    "spec_learning_share": "learning_share",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_max_model_len": "max_model_len",
    "speculative_model_quantization": "quantization",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "spec_decoding_acceptance_method": "rejection_sample_method",
}
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_DEFAULT_NGRAM = 5
_SUFFIX_DEPTH, _CORPUS_RESPONSES, _CORPUS_TOKENS = 24, 10_000, 2**20
MAX_DRAFTS, MAX_NODES = 32, 64
_USUAL_CHILDREN = 32
NEEDS_DRAFTS = "Speculation needs num_speculative_tokens. Add it; 4 is typical."


class DefaultDrafts(int):
    """A `num_speculative_tokens` that the user did not choose, so a checkpoint's own wins."""


DEFAULT_DRAFTS = DefaultDrafts(4)


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    model: str | Drafter | None = option(None, "a drafter's name or folder, or a Drafter")
    method: str | None = option(None, "inferred from model if unset")
    num_speculative_tokens: int | None = option(
        None,
        "most drafts per round (default: what a learned drafter was made for)",
        between(1, MAX_DRAFTS),
    )
    num_tree_nodes: int | None = option(
        None,
        "most drafts in a round's tree, whose depth is num_speculative_tokens (0: only chains)",
        between(0, MAX_NODES),
    )
    speculative_num_draft_tokens: int | None = option(
        None, "SGLang's name for num_tree_nodes + 1", between(2, MAX_NODES + 1)
    )
    speculative_eagle_topk: int | None = option(
        None,
        f"most children of a node (default: {_USUAL_CHILDREN}; 1: only chains)",
        between(1, 32),
    )
    adaptive: bool | None = option(
        None, "make fewer drafts, or none, when that is faster (default: yes)"
    )
    num_speculative_tokens_per_batch_size: Sequence[Any] | None = option(
        None, "[smallest, largest, drafts] for each range of batch sizes that is to make fewer"
    )
    disable_by_batch_size: int | None = option(
        None, "make no drafts for this many requests or more", at_least(2)
    )
    revision: str | None = option(None, "the drafter's branch, tag or commit")
    quantization: str | None = option(None, "fp8 or int8, to quantise the drafter while loading")
    index_share_for_mtp_iteration: bool | None = option(
        None, "a sparse MTP head selects positions once per round (default: as its config says)"
    )
    max_model_len: int | None = option(None, "longest sequence to draft for", at_least(1))
    draft_tensor_parallel_size: int | None = option(
        None,
        "devices that the drafter is divided among (default: as many as it allows)",
        at_least(1),
    )
    prompt_lookup_min: int | None = option(
        None,
        "shortest match to draft from; beside a model, lookup takes over there",
        between(1, 64),
    )
    prompt_lookup_max: int | None = option(None, "longest n-gram to match", between(1, 64))
    suffix_decoding_max_tree_depth: int | None = option(
        None, f"longest suffix to match (default: {_SUFFIX_DEPTH})", between(1, 128)
    )
    suffix_decoding_max_cached_requests: int | None = option(
        None, f"responses in the corpus (default: {_CORPUS_RESPONSES}; 0: no corpus)", at_least(0)
    )
    suffix_decoding_corpus_tokens: int | None = option(
        None, f"tokens in the corpus (default: {_CORPUS_TOKENS})", between(0, 2**28)
    )
    use_heterogeneous_vocab: bool | None = option(
        None, "let a draft model have another tokenizer (default: yes, with a notice)"
    )
    enable_adaptive_verification: bool | None = option(
        None, "let DSpark's confidence head shorten drafts (default: if it has one)"
    )
    confidence_threshold: float | None = option(
        None, "cut drafts whose chance, by that head, is below this (default: 0.02)", between(0, 1)
    )
    draft_sample_method: Literal["probabilistic", "greedy"] = option(
        "probabilistic", "whether the drafter samples for requests that do"
    )
    rejection_sample_method: Literal["block", "standard", "synthetic"] | None = option(
        None, "how unseeded samples are verified: as a block, or token by token"
    )
    synthetic_acceptance_length: float | None = option(
        None, "for timing random weights: force this many tokens per round", at_least(1)
    )
    learning_share: float | None = option(
        None, "let the drafter keep learning, in this share of the time", between(0, 0.9)
    )
    learning_rate: float | None = option(
        None, "for that (default: lower, the more that the drafter has been trained)", FRACTION
    )
    learning_folder: str | None = option(None, "where to keep saving the drafter as it learns")

    @property
    def adapts(self) -> bool:
        return self.adaptive is not False

    @property
    def rule(self) -> Literal["block", "standard"]:
        return "standard" if self.rejection_sample_method == "standard" else "block"

    @property
    def tree_nodes(self) -> int | None:
        """The most that were asked for. Zero rules trees out, and None leaves them to jspec."""
        if self.num_tree_nodes is not None:
            return self.num_tree_nodes
        if self.speculative_eagle_topk == 1:
            return 0
        if self.speculative_num_draft_tokens:
            return self.speculative_num_draft_tokens - 1
        if self.speculative_eagle_topk:
            return MAX_NODES - 1
        return None if self.adapts and self.leaves_trees_open else 0

    @property
    def leaves_trees_open(self) -> bool:
        """No key asks for a tree, or for what only a chain has."""
        sizes = self.num_tree_nodes, self.speculative_num_draft_tokens, self.speculative_eagle_topk
        return sizes == (None,) * 3 and not self._names_a_rule

    @property
    def tree_children(self) -> int:
        return self.speculative_eagle_topk or _USUAL_CHILDREN

    @property
    def _names_a_rule(self) -> bool:
        return bool(self.rejection_sample_method or self.synthetic_acceptance_length)

    def drafts_for_batch(self, size: int, most: int) -> int:
        if self.disable_by_batch_size and size >= self.disable_by_batch_size:
            return 0
        ranges = self.num_speculative_tokens_per_batch_size or ()
        return min([most, *(int(drafts) for low, high, drafts in ranges if low <= size <= high)])

    @property
    def ngram_range(self) -> tuple[int, int]:
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        return shortest or longest or _DEFAULT_NGRAM, longest or shortest or _DEFAULT_NGRAM

    @property
    def suffix_range(self) -> tuple[int, int]:
        """Alone, any match is better than none. To displace a drafter, it has to be long."""
        depth = self.suffix_decoding_max_tree_depth or _SUFFIX_DEPTH
        usual = 1 if self.method == "suffix" else min(_DEFAULT_NGRAM, depth)
        return self.prompt_lookup_min or usual, depth

    @property
    def corpus_limits(self) -> tuple[int, int]:
        """In tokens, and in responses."""
        tokens, count = self.suffix_decoding_corpus_tokens, self.suffix_decoding_max_cached_requests
        return (
            _CORPUS_TOKENS if tokens is None else tokens,
            _CORPUS_RESPONSES if count is None else count,
        )

    @property
    def lookup(self) -> str | None:
        """The kind of lookup: the method, or else the one whose keys are given beside a drafter."""
        if self.method in LOOKUPS:
            return self.method
        if any(getattr(self, key) is not None for key in _SUFFIX_KEYS):
            return "suffix"
        return "ngram" if self.prompt_lookup_min or self.prompt_lookup_max else None

    @classmethod
    def from_keys(cls, given: Mapping[str, Any]) -> Self:
        keys, problems = _KEYS.sort(given)
        keys = {key: value for key, value in keys.items() if value is not None}
        steps = keys.pop("speculative_num_steps", None)  # SGLang's name.
        if steps is not None and keys.setdefault("num_speculative_tokens", steps) != steps:
            problems += ["speculative_num_steps contradicts num_speculative_tokens. Give one."]
        if keys.get("method") == "custom_class":
            keys["model"] = _make_drafter(keys.get("model"))
            del keys["method"]
        if keys.get("method") == AUTO:  # Beside a model, it is inferred as usual.
            keys.setdefault("model", keys.pop("method"))
        if keys.get("model") in (*_NGRAM_NAMES, "suffix"):
            keys.setdefault("method", keys.pop("model"))
        if keys.get("method") in _NGRAM_NAMES:
            keys["method"] = "ngram"
        elif keys.get("method") == "mtp" or str(keys.get("method")).endswith("_mtp"):
            keys["method"] = "mtp"
            keys.setdefault("num_speculative_tokens", DEFAULT_DRAFTS)
        elif keys.get("method") == "dflash2":
            keys["method"] = "dflash"

        config = cls(**keys)
        if not (problems := problems + list(check_fields(config))):
            problems = config._conflicts()
        if problems:
            raise SetupError(*problems)
        return config

    def _conflicts(self) -> list[str]:
        if self.method not in (None, *(known := ["draft_model", *LOOKUPS, "mtp", *LEARNED])):
            return [f"method is {self.method!r:.80}, but must be {' or '.join(map(repr, known))}."]
        if self.model == AUTO and (self.method or self.revision):
            return ["With 'auto', jspec chooses the drafter. Leave out method and revision."]
        if not all(map(_is_range, self.num_speculative_tokens_per_batch_size or ())):
            return [
                "num_speculative_tokens_per_batch_size must list [smallest, largest, drafts], "
                "like [[1, 8, 4], [9, 256, 0]]."
            ]
        if self.rejection_sample_method == "synthetic" and not self.synthetic_acceptance_length:
            return [
                "rejection_sample_method='synthetic' needs synthetic_acceptance_length. Add it, "
                "or use 'block' or 'standard'."
            ]
        if self.method in LOOKUPS and self.model is not None:
            key = "prompt_lookup_min" if self.method == "ngram" else _SUFFIX_KEYS[0]
            return [
                f"Method {self.method!r} uses no model, but {self.model!r:.80} is named. Drop one. "
                f"To use both, give {key} in place of method."
            ]
        has_default = {*LEARNED, "suffix"} & {*self._possible_methods}
        if self.num_speculative_tokens is None and not has_default:
            return [NEEDS_DRAFTS]
        if self.method and isinstance(self.model, Drafter):
            return ["A Drafter is its own method. Leave method out."]
        if self.lookup == "suffix" and self.prompt_lookup_max:
            return [f"prompt_lookup_max is for n-gram lookup. Suffix lookup has {_SUFFIX_KEYS[0]}."]
        if self.lookup == "suffix" and self.suffix_range[0] > self.suffix_range[1]:
            return [f"prompt_lookup_min is above {_SUFFIX_KEYS[0]}. Lower it."]
        if self.method == "ngram" and (
            given := [key for key in _SUFFIX_KEYS if getattr(self, key) is not None]
        ):
            return [f"{given[0]} does not apply to method 'ngram'. Use method 'suffix'."]
        if self.ngram_range[0] > self.ngram_range[1]:
            return ["prompt_lookup_min is above prompt_lookup_max. Lower it."]
        if self.enable_adaptive_verification is False and self.confidence_threshold:
            return [
                "confidence_threshold contradicts enable_adaptive_verification=False. Drop one."
            ]
        if not self.learning_share and (self.learning_rate or self.learning_folder):
            return [
                "learning_rate and learning_folder need learning_share. Add it; 0.05 is typical."
            ]
        return self._tree_conflicts() or self.inapplicable(*self._possible_methods)

    def _tree_conflicts(self) -> list[str]:
        nodes, with_anchor = self.num_tree_nodes, self.speculative_num_draft_tokens
        if nodes is not None and with_anchor not in (None, nodes + 1):
            return ["speculative_num_draft_tokens must be num_tree_nodes + 1. Give one of them."]
        children = self.speculative_eagle_topk
        if children and nodes is not None and (children > 1) != (nodes > 0):
            return ["speculative_eagle_topk contradicts num_tree_nodes. Drop one."]
        drafts = self.num_speculative_tokens
        if children == 1 and drafts and with_anchor not in (None, drafts + 1):
            return [
                "With speculative_eagle_topk=1, drafts are a chain of num_speculative_tokens. Set "
                f"speculative_num_draft_tokens to {drafts + 1}, or leave it out."
            ]
        if self.tree_nodes and self._names_a_rule:
            return [
                "rejection_sample_method and synthetic_acceptance_length apply only to chains. "
                "Leave them out, or leave out the keys that ask for a tree."
            ]
        return []

    @property
    def _possible_methods(self) -> tuple[str | None, ...]:
        return (self.method,) if self.method or isinstance(self.model, Drafter) else _LOADED

    def inapplicable(self, *methods: str | None) -> list[str]:
        """A message for each key that is set, and means nothing to any of `methods`."""
        return [
            f"{key} applies only to method {' or '.join(map(repr, own))}. Leave it out."
            for key, own in _KEY_METHODS.items()
            if getattr(self, key) not in _UNSET.get(key, (None,)) and not {*own} & {*methods}
        ]


def _make_drafter(name: Any) -> Drafter:
    try:
        kind = pkgutil.resolve_name(name)
        if isinstance(kind, type) and issubclass(kind, Drafter):
            return kind()
        cause = "it is no subclass of jspec.Drafter"
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        cause = str(error)
    raise SetupError(
        f"Method 'custom_class' cannot make {name!r:.80} ({cause}). As model, give module.Class: "
        "a Drafter that takes no arguments, in a module on PYTHONPATH."
    )


def _is_range(entry: Any) -> bool:
    match entry:
        case [Integral() as low, Integral() as high, Integral() as drafts]:
            return 0 <= int(low) <= int(high) and int(drafts) >= 0
    return False


def gather_keys(config: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `speculative_config`, a mapping or its JSON, with the keywords that were given."""
    if config == AUTO:
        config = {"model": AUTO}
    elif isinstance(config, str):
        try:
            config = json.loads(config)
        except ValueError as error:
            raise SetupError(
                f"speculative_config is not valid JSON ({error}). Write it like "
                """'{"model": "NAME", "num_speculative_tokens": 4}'."""
            ) from error
    if not isinstance(config, Mapping | None):
        raise SetupError(f"speculative_config is {config!r:.80}, but must be a dict.")

    keys = dict(config or {})
    for keyword, value in keywords.items():
        if value is None:
            continue
        key = SPECULATIVE_KEYWORDS[keyword]
        value = "standard" if value == "rejection_sampler" else value
        if keys.setdefault(key, value) != value:
            raise SetupError(f"{keyword}={value!r} contradicts {key}={keys[key]!r}. Give one.")
    alone = any(keys.get(key) in _NGRAM_NAMES for key in ("model", "method"))
    if keywords.get("ngram_prompt_lookup_max") and alone:
        keys.setdefault("prompt_lookup_min", 1)  # That keyword's own default.
    return keys


_LOADED = ("draft_model", "mtp", *LEARNED)  # What a model's name may turn out to mean.
_UNSET = dict.fromkeys(
    ["enable_adaptive_verification", "use_heterogeneous_vocab", "learning_share"], (None, False)
)
_SUFFIX_KEYS = (
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
)
_KEY_METHODS = {
    **dict.fromkeys(["revision", "max_model_len", "quantization"], _LOADED),
    **dict.fromkeys(["enable_adaptive_verification", "confidence_threshold"], ("dspark",)),
    "index_share_for_mtp_iteration": ("mtp",),
    "use_heterogeneous_vocab": ("draft_model",),
    "learning_share": ("eagle3", "dflash", "dspark"),
}
_KEYS = Keys(
    "speculative_config",
    honoured=field_names(SpeculativeConfig) | {"speculative_num_steps"},
    meaningless=frozenset(
        """attention_backend code_revision disable_logprobs disable_mqa_scorer
        disable_padded_drafter_batch draft_enable_eplb enforce_eager moe_backend
        parallel_drafting suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
        use_local_argmax_reduction""".split()
    ),
    unsupported={
        "draft_decode_context_parallel_size": (1,),
        "kv_cache_dtype": ("auto",),
        "prefill_context_kv_only": (False,),
        **dict.fromkeys(
            """draft_lm_head_quantization draft_load_config
            dspark_draft_topk fly_entropy_threshold fly_entropy_top_k fly_window_size
            speculator_options subfolder synthetic_acceptance_rates tensor_parallel_size
            xpress_topc""".split(),
            (),
        ),
    },
)
