"""Tiny random checkpoints written by transformers, which is also their oracle."""

import json
import re
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jspec import SamplingParams
from jspec.decode.burst import burst
from jspec.executor.compiler import Compiler, ProgramKey
from jspec.llm import engine_of
from jspec.plan.summary import summarise
from jspec.scheduler.batch import Capacity

CONFIGS = Path(__file__).parent / "configs"
CONTEXT = 96
VOCAB = 300
EOS = 0
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %};{% endfor %}"
    "{% if tools %}{{ tools[0].name }};{% endif %}{{ mood }}"
    "{% if add_generation_prompt %}bot:{% endif %}"
)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_SHARED = {"shared_expert_intermediate_size": 32}
_HYBRID = {
    **_SIZES,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_LATENT = {
    **_LLAMA,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_WINDOWED = {
    **_LLAMA,
    "head_dim": 16,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEFAULTS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": None},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "smollm3": {**_LLAMA, "no_rope_layer_interval": 2},
    "opt": {**_SIZES, "ffn_dim": 48},
    "gpt2": _SIZES,
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "head_dim": 16, "mlp_only_layers": [0]},
    "qwen3_next": {**_HYBRID, **_EXPERTS, **_SHARED},
    "qwen3_5_text": {**_HYBRID, "intermediate_size": 48},
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, **_SHARED},
    "deepseek_v3": {**_LATENT, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN},
    "glm_moe_dsa": {
        **_LATENT,
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
        "index_topk": 12,
        "index_n_heads": 32,  # With few, several positions would tie at a score of zero.
        "index_head_dim": 16,
    },
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 24},
    "gpt_oss": {
        **_WINDOWED,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "rope_parameters": _YARN | {"truncate": False, "mscale": 0, "mscale_all_dim": 0},
    },
}
_SHARPENED = _YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}
_GEMMA4 = {
    **_WINDOWED,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB,
}
RELATIVES = {
    "glm4_moe": {
        **_LLAMA,
        **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
        **{"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    },
    "glm4_moe_lite": _LATENT,
    "deepseek_v32": {
        **DEFAULTS["deepseek_v3"],
        **{"index_topk": 12, "index_n_heads": 32, "index_head_dim": 16},
    },
    "minimax_m2": {
        **_LLAMA,
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8},
    },
    "ministral3": {**_LLAMA, "head_dim": 16, "rope_parameters": _SHARPENED},
    "mistral4": {**_LATENT, "n_group": 4, "topk_group": 2, "rope_parameters": _SHARPENED},
    "olmo3": {**_WINDOWED, "rope_scaling": _YARN},
    "phi3": {**_LLAMA, "partial_rotary_factor": 0.5, "sliding_window": 11},
    "granite": {
        **_LLAMA,
        **{"embedding_multiplier": 3.0, "attention_multiplier": 0.2},
        **{"residual_multiplier": 0.6, "logits_scaling": 2.0},
    },
    "gemma2": {
        **_WINDOWED,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_text": {  # Every option of every size at once.
        **_GEMMA4,
        **{"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2},
        **{
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
        },
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        **{
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    },
    "gemma4_unified_text": _GEMMA4,
}
"""Families that bring no new kind of cache. Only `extended` tests run them all in an engine."""
HYBRIDS = {
    "nemotron_h": {
        **{"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
        **{"mamba_num_heads": 4, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 8},
        **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
        **{"moe_latent_size": 16, "moe_shared_expert_intermediate_size": 48, "chunk_size": 16},
        **{"routed_scaling_factor": 2.5, "intermediate_size": 48, "num_nextn_predict_layers": 1},
        "layers_block_type": ["linear_attention", "moe", "linear_attention", "full_attention"],
    },
    "glm5_next_text": {
        **_LATENT,
        **{"qk_rope_head_dim": 0, "linear_num_heads": 4, "linear_head_dim": 8, "hc_mult": 3},
        **{"index_topk": 12, "index_kpool": 4, "index_n_heads": 32, "index_head_dim": 16},
        **{"swiglu_limit": 2.0, "rms_norm_eps": 1e-3, "mlp_layer_types": ["dense", "sparse"]},
        "layer_types": ["linear_attention", "indexed_attention"],
    },
}
"""Families whose MTP heads transformers lacks: see tests/models/test_hybrids.py."""
_QWEN4 = {
    **_HYBRID,
    **{"hc_count": 3, "hc_lowrank": 10, "indexer_budget": 8, "indexer_compress_ratio": 4},
    **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 12},
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}
_NGRAMS = {
    **{**_QWEN4, **_EXPERTS, **_SHARED, "output_gate_type": "sigmoid"},
    **{"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 2, "split_ngram_parts": 3},
    **{"ngram_vocab_size_base": 50, "make_ngram_vocab_size_divisible_by": 8},
}
QWEN4 = {
    "qwen4_moe_text": _NGRAMS,
    "qwen4_text": {**_QWEN4, "intermediate_size": 48, "indexer_compress_ratio": 2},
    "qwen4_exp_text": {
        **{**_NGRAMS, "num_hidden_layers": 3, "ple_layer_ids": [1, 3]},
        **{"ngram_size": 5, "heads_per_ngram": 1, "ple_conv_kernel_size": 2},
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    },
}
EVERY = DEFAULTS | RELATIVES | HYBRIDS | QWEN4
EVERY["deepseek_v4"] = {
    **{"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 24},
    **{"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16, "partial_rotary_factor": 1 / 3},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"index_topk": 3, "index_n_heads": 32, "index_head_dim": 16, "sliding_window": 7},
    **{"hc_mult": 3, "swiglu_limit": 2.0, "compress_rope_theta": 100.0},
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 10},
    "mlp_layer_types": ["hash_moe", "moe"],
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
}
_WORDS = [a + b for a in "abcdef" for b in "abcdefg"]


def tokenizer(words=_WORDS):
    """Every byte, some pairs of letters, and two special tokens: 300 in all."""
    pieces = ["<eos>", "<sep>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    inner = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [tuple(w) for w in words]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", sep_token="<sep>", chat_template=TEMPLATE
    )


def build(model_type="llama", noise=0.0, **options):
    """Weights are large enough, norms and biases included, that any mistake shows in the logits."""
    common = {"vocab_size": VOCAB, "max_position_embeddings": 128}
    ids = {"eos_token_id": EOS, "bos_token_id": None, "pad_token_id": None}
    options = {k: list(v) if isinstance(v, tuple) else v for k, v in options.items()}
    config = transformers.AutoConfig.for_model(
        model_type, **deepcopy(common | ids | EVERY[model_type] | options)
    )
    return randomise(class_of(config)._from_config(config).eval(), noise)


def class_of(config):
    if config.model_type == "glm5_next_text":
        from tests.glm5_next import LanguageModel

        return LanguageModel
    if config.model_type == "mistral4":  # It is missing from the mapping.
        return transformers.Mistral4ForCausalLM
    if config.model_type == "muse_glimmer_text":
        return transformers.MuseGlimmerForConditionalGeneration
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def randomise(model, noise=0.0):
    values, jitter = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        corrections = [
            (n, b) for n, b in model.named_buffers() if re.search("correction|_scalar", n)
        ]
        for name, parameter in [*model.named_parameters(), *corrections]:
            # Some norms store their gain less one, and start at zero.
            is_gain = parameter.ndim == 1 and name.endswith("weight") and bool(parameter.any())
            is_gain |= name.endswith(("layer_scalar", "router.scale", "per_expert_scale"))
            parameter.normal_(generator=values)
            parameter += noise * torch.randn(parameter.shape, generator=jitter)
            parameter *= 0.25
            parameter += is_gain
        for router in (module for module in model.modules() if hasattr(module, "tid2eid")):
            router.tid2eid.random_(router.num_experts, generator=values)
    return model


def save(folder, model_type="llama", **options):
    model = build(model_type, **options)
    model.save_pretrained(folder)
    if model.config.vocab_size >= VOCAB:
        tokenizer().save_pretrained(folder)
    return folder


def copy(source, folder, **config):
    """A copy of a checkpoint to tamper with, and with these keys changed in its config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def shuffled(source, folder, dropped=6):
    """The same model with another tokenizer: its words have other ids, and the last are missing."""
    model, words = Oracle(source).model, _WORDS[: len(_WORDS) - dropped][::-1]
    first = VOCAB - len(_WORDS)
    order = [*range(first), *(first + _WORDS.index(word) for word in words)]
    for table in model.get_input_embeddings(), model.get_output_embeddings():
        table.weight = torch.nn.Parameter(table.weight[order])
    model.config.vocab_size = len(order)
    model.save_pretrained(folder)
    tokenizer(words).save_pretrained(folder)
    return folder


class _RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **options):
        return super().update(_to_fp8(keys), _to_fp8(values), *rest, **options)

    def update_compressed_states(self, keys, *rest, **options):
        return super().update_compressed_states(_to_fp8(keys), *rest, **options)


def _to_fp8(values):
    return values.to(torch.float8_e4m3fn).float()


class Oracle:
    """transformers on the CPU, with no cache kept between calls."""

    def __init__(self, folder, dtype=torch.float32, fp8_cache=False):
        self.fp8_cache = fp8_cache
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        # Its default attention would ignore the cap on scores.
        capped = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
        self.model = (
            class_of(config)
            .from_pretrained(folder, dtype=dtype, experts_implementation="eager", **capped)
            .eval()
        )

    @torch.no_grad()
    def logits(self, tokens):
        """For one sequence, or for several of one length."""
        tokens = np.asarray(tokens)
        cache = {"cache": _RoundingCache(config=self.model.config)} if self.fp8_cache else {}
        logits = self.model(torch.tensor(np.atleast_2d(tokens)), **cache).logits.double().numpy()
        return logits.reshape(*tokens.shape, -1)

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(2, VOCAB, length).tolist()


def params(max_tokens=20, **options):
    """Greedy, and to the limit, unless told otherwise."""
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **options}, max_tokens=max_tokens
    )


def run(llm, prompts, sampling):
    """The first sample for each list of token ids."""
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


def run_one(llm, tokens, sampling):
    return run(llm, [tokens], sampling)[0]


def slow(*values):
    """A case for the second tier."""
    return pytest.param(*values, marks=pytest.mark.slow)


def extended(*values):
    """A case of the second tier that CI has no time for."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.extended])


def described(plan):
    return str(summarise(plan))


def publish(cache, name, folder):
    """Put a checkpoint in a cache of Hugging Face's, where its Hub name finds it offline."""
    home = cache / f"models--{name.replace('/', '--')}"
    shutil.rmtree(home, ignore_errors=True)
    (home / "refs").mkdir(parents=True)
    (home / "refs" / "main").write_text(commit := "0" * 40)
    return shutil.copytree(folder, home / "snapshots" / commit)


def engine(llm):
    """The one way in which tests look inside an `LLM`."""
    return engine_of(llm)


def preemptions(llm):
    return sum(scheduler.preemptions for scheduler in engine(llm).schedulers)


def bursts(llm):
    """The compiled bursts that have run, by their keys."""
    ready = engine(llm).runner.ready
    return {key: compiled for key, compiled in ready.items() if key.function.__name__ == "burst"}


def decoding_burst(plan, rows=1, **flags):
    """The compiled burst that only decodes greedy requests. It needs no weights."""
    flags = replace(plan.settings, **flags)
    return Compiler(plan).compile(ProgramKey(burst, Capacity(rows, flags.num_drafts), flags))


def assert_idle(llm):
    """Nothing is running, and every page and slot is back."""
    for scheduler in engine(llm).schedulers:
        scheduler.check()
        assert not scheduler.running
        assert not scheduler.waiting
