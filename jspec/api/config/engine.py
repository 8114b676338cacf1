"""The arguments of `LLM`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, Self

import numpy as np

from jspec.api import absent
from jspec.api.config.options import (
    FRACTION,
    Keys,
    at_least,
    between,
    check_fields,
    field_names,
    option,
)
from jspec.api.config.speculative import SPECULATIVE_KEYWORDS, SpeculativeConfig, gather_keys
from jspec.convert import HeldModel, Repository, open_repository
from jspec.sampling.state import MAX_LOGPROBS
from jspec.utils.errors import SetupError
from jspec.utils.problems import as_setup_error

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_NONE_IS_DEFAULT = ("_parallel", "_parallel_size", "kv_cache_dtype", "_utilization", "block_size")
"""By how their names end."""
_OFFLOADS = "disk_offload", "cpu_offload"  # As in vLLM, the first prevails.
_ENGRAM_KEYS = Keys(
    "engram_config",
    honoured=frozenset(_OFFLOADS),
    meaningless=frozenset({"dp_shared_memory", "use_thp"}),
    unsupported={"embedding_across_dp": (False,), "peer_group_size": (0,)},
)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option(None, "a Hugging Face name or a folder")
    tokenizer: str | None = option(None, "take the tokenizer from this name or folder instead")
    skip_tokenizer_init: bool = option(False, "work in token ids, with no tokenizer")
    revision: str | None = option(None, "the model's branch, tag or commit")
    tokenizer_revision: str | None = option(None, "likewise for the tokenizer")
    hf_token: bool | str | None = option(None, "for the Hub (default: HF_TOKEN)", secret=True)
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = option(
        None, "changes to the model's config.json"
    )
    generation_config: str = option(
        "auto", "the sampling defaults: the model's (auto), none (vllm), or a folder's"
    )
    override_generation_config: Mapping[str, Any] | None = option(None, "changes to those")
    chat_template: str | None = option(None, "use the template in this file, or this text of one")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "whether the template gets a message's content as text, or as a list of parts"
    )
    download_dir: str | None = option(None, "where downloads go (default: Hugging Face's cache)")
    trust_remote_code: bool = option(False, "let a checkpoint run its own tokenizer code")
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto", "which weight files to read; dummy makes random weights from the config"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "precision of weights and caches (auto: the checkpoint's)"
    )
    quantization: str | None = option(
        None, "fp8 or int8, to quantise full-precision weights while loading"
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option(
        "auto", "precision of the paged caches (auto: dtype)"
    )
    seed: int | None = option(
        0, "seeds requests that have none (default: a new one for generate and serve, else 0)"
    )
    max_model_len: int | Literal["auto"] | None = option(
        None, "most tokens in a sequence (default: the model's limit, or what fits)", at_least(2)
    )
    max_num_seqs: int | None = option(
        None, "most sequences at once (default: 256, or 32 on a CPU)", at_least(1)
    )
    max_num_batched_tokens: int | None = option(
        None, "most prompt tokens in one pass (default: 8192, or 512 on a CPU)", at_least(1)
    )
    block_size: int = option(16, "tokens in a cache page", at_least(1))
    num_gpu_blocks_override: int | None = option(
        None, "pages in the cache (default: as many as fit and can be used)", at_least(1)
    )
    enable_prefix_caching: bool | None = option(
        None, "start from the cache of earlier requests with the same beginning (default: on)"
    )
    gpu_memory_utilization: float = option(0.9, "share of the device's memory to use", FRACTION)
    tensor_parallel_size: int = option(
        1, "devices that each layer is divided among", between(1, 4096)
    )
    pipeline_parallel_size: int = option(
        1, "stages that the layers are spread over", between(1, 4096)
    )
    data_parallel_size: int = option(
        1, "replicas, each with its own requests and cache", between(1, 4096)
    )
    enable_expert_parallel: bool = option(False, "give devices whole experts, not slices of each")
    device_ids: Sequence[int] | None = option(
        None, "which of this host's devices to use, counted from 0 (default: the first)"
    )
    engram_config: Mapping[str, Any] | None = option(
        None,
        '{"cpu_offload": true} or {"disk_offload": true} leaves n-gram tables on the host',
    )
    nnodes: int = option(1, "hosts, each of which runs this same command", at_least(1))
    node_rank: int = option(0, "this host's number; host 0 takes the requests", at_least(0))
    master_addr: str = option("127.0.0.1", "host 0's address")
    master_port: int = option(29501, "a free port on host 0", between(1, 65535))
    distributed_executor_backend: Literal["mp", "uni", "ray", "external_launcher"] | None = option(
        None, "ray, or external_launcher to have JAX find a Slurm or Kubernetes job or TPU pod"
    )
    kernels: Literal["auto", "pallas", "mosaic_gpu", "reference", "interpret"] = option(
        "auto", "GPU or TPU kernels, Hopper's own attention, plain jnp, or GPU kernels interpreted"
    )
    max_logprobs: int = option(
        MAX_LOGPROBS, "most logprobs that a request may ask for (-1: no limit)", at_least(-1)
    )
    logprobs_mode: Literal[
        "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
    ] = option(
        "raw_logprobs", "processed ones are taken after penalties, temperature and truncation"
    )
    logits_processors: str | Sequence[str | Callable[..., Any]] | None = option(
        None, "a JAX function that changes logits, as module:name; repeat the flag for several"
    )
    enable_lora: bool = option(False, "make room for LoRA adapters")
    max_loras: int = option(1, "most adapters in one batch", between(1, 256))
    max_lora_rank: int = option(16, "the highest rank of an adapter", between(1, 1024))
    max_cpu_loras: int | None = option(
        None, "most adapters of LoRARequests to keep on the host (default: max_loras)", at_least(1)
    )
    lora_modules: str | Sequence[str] | None = option(
        None, "adapters that requests and rows can name, each as NAME=FOLDER"
    )
    default_lora: str | None = option(None, "the adapter for requests that name none")
    disable_log_stats: bool = option(True, "do not print throughput and acceptance after a call")
    speculative_config: SpeculativeConfig | None = option(None, "the drafter, as JSON")

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def asks_for_hosts(self) -> bool:
        return self.nnodes > 1 or self.distributed_executor_backend in ("ray", "external_launcher")

    @property
    def named_adapters(self) -> dict[str, str]:
        """Each one's folder, or name on the Hub."""
        given = [self.lora_modules] if isinstance(self.lora_modules, str) else self.lora_modules
        pairs = [str(entry).partition("=") for entry in given or ()]
        named = {name: path for name, _, path in pairs if name and path}
        if len(named) < len(pairs):
            raise SetupError(
                f"lora_modules is {given!r:.200}. Give each as NAME=FOLDER, with its own name."
            )
        return named

    @property
    def table_offload(self) -> str | None:
        """The key of `engram_config` that takes n-gram tables off the devices, if any does."""
        return next((key for key in _OFFLOADS if (self.engram_config or {}).get(key)), None)

    @property
    def couples_samples(self) -> bool:
        """For `seed` to repeat, text must not depend on drafts that timing chose."""
        speculative = self.speculative_config
        if self.seed is None or speculative is None:
            return False
        varies = speculative.adapts or bool(speculative.tree_nodes or speculative.learning_share)
        return varies and speculative.rejection_sample_method is None

    def open(self, name: str, revision: str | None = None) -> Repository:
        if isinstance(name, HeldModel):
            return name.repository
        token = None if self.hf_token is True else self.hf_token
        return open_repository(name, revision, self.download_dir, token)

    def most_logprobs(self, vocab: int) -> int:
        return vocab if self.max_logprobs < 0 else min(self.max_logprobs, vocab)

    def entropy(self) -> np.random.Generator:
        """For the requests that have no seed of their own."""
        return np.random.default_rng(None if self.seed is None else self.seed % 2**64)

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Self:
        """Check the keywords of `LLM`, and report everything wrong with them at once."""
        keys, problems = ENGINE_KEYS.sort(given)
        if hasattr(keys.get("model"), "state_dict") and hasattr(keys["model"], "config"):
            keys |= _held(keys["model"], keys.get("tokenizer"))
        keywords = {key: keys.pop(key) for key in SPECULATIVE_KEYWORDS if key in keys}
        try:
            if speculative := gather_keys(keys.pop("speculative_config", None), keywords):
                keys["speculative_config"] = SpeculativeConfig.from_keys(speculative)
        except SetupError as error:
            problems += error.args

        if "dtype" in keys:  # A name, or a dtype of JAX, NumPy or torch.
            name = str(getattr(keys["dtype"], "__name__", keys["dtype"])).removeprefix("torch.")
            keys["dtype"] = _DTYPE_ALIASES.get(name, name)
        if isinstance(overrides := keys.get("hf_overrides"), Mapping):  # vLLM reads it there too.
            keys["max_model_len"] = keys.get("max_model_len") or overrides.get("max_model_len")
        for key in keys.keys() & {"max_model_len", "max_num_batched_tokens"}:
            keys[key] = _count(keys[key])
        if keys.get("max_model_len") == -1:
            keys["max_model_len"] = "auto"
        config = cls(
            **{k: v for k, v in keys.items() if v is not None or not k.endswith(_NONE_IS_DEFAULT)}
        )
        if problems := problems + (list(check_fields(config)) or config._conflicts()):
            raise SetupError(*problems)
        return config

    def _conflicts(self) -> list[str]:
        offloads, problems = _ENGRAM_KEYS.sort(self.engram_config or {})
        problems += [
            f"engram_config's {key} is {value!r:.80}, but must be bool."
            for key, value in offloads.items()
            if not isinstance(value, bool)
        ]
        if problems:
            return problems
        if (self.named_adapters or self.default_lora) and not self.enable_lora:
            return ["lora_modules and default_lora need room for adapters. Set enable_lora too."]
        if self.device_ids is not None and self.asks_for_hosts:
            return ["device_ids is for one host. Hide the others' devices, or leave it out."]
        if self.node_rank >= self.nnodes:
            return [f"node_rank={self.node_rank} must be below nnodes={self.nnodes}. Count from 0."]
        if self.num_devices % self.nnodes:
            return [
                f"{self.nnodes} hosts cannot share a mesh of {self.num_devices}. "
                "Raise a parallel size."
            ]
        ways, speculative = self.tensor_parallel_size, self.speculative_config
        if speculative and speculative.synthetic_acceptance_length and self.load_format != "dummy":
            return [
                "synthetic_acceptance_length changes the output, so it is only for timing. Set "
                'load_format="dummy", or leave it out.'
            ]
        if speculative is None or ways % (speculative.draft_tensor_parallel_size or 1) == 0:
            return []
        sizes = ", ".join(str(size) for size in range(1, ways + 1) if ways % size == 0)
        return [
            f"draft_tensor_parallel_size must divide tensor_parallel_size. Use one of: {sizes}."
        ]


def _held(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Unless it is given a tokenizer, a model in memory has that of the place it came from."""
    is_object = hasattr(tokenizer, "save_pretrained")
    with as_setup_error():
        held = HeldModel.of(model, tokenizer if is_object else None)
    named = None if is_object else tokenizer or getattr(model, "name_or_path", None) or None
    return {"model": held, "tokenizer": named}


def _count(value: Any) -> Any:
    """As in vLLM, "2k" is 2,000 and "2K" is 2,048."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return value


ENGINE_KEYS = Keys(
    "LLM",
    honoured=field_names(EngineConfig) | set(SPECULATIVE_KEYWORDS),
    meaningless=frozenset(
        """allowed_local_media_path allowed_media_domains async_scheduling attention_backend
        attention_config compilation_config disable_chunked_mm_input disable_custom_all_reduce
        disable_hybrid_kv_cache_manager disable_logprobs_during_spec_decoding
        enable_chunked_prefill enable_flashinfer_autotune enable_sleep_mode enforce_eager
        kernel_config language_model_only limit_mm_per_prompt linear_backend
        fully_sharded_loras max_cudagraph_capture_size
        max_seq_len_to_capture mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type
        mm_processor_kwargs moe_backend num_lookahead_slots safetensors_load_strategy
        skip_mm_profiling speculative_disable_mqa_scorer structured_outputs_config swap_space
        use_v2_block_manager""".split()
    ),
    unsupported={
        **absent.KEYWORDS,
        "config_format": ("auto", "hf"),
        "lora_dtype": ("auto",),
        "tokenizer_mode": ("auto", "hf", "slow", "deepseek_v4"),
        "use_tqdm_on_load": (True,),
        "typical_acceptance_sampler_posterior_threshold": (),
        "typical_acceptance_sampler_posterior_alpha": (),
    },
    remedies={
        **absent.REMEDIES,
        "lora_dtype": "Adapters are held in the model's dtype.",
        **dict.fromkeys(
            ["config_format", "tokenizer_mode"],
            "jspec reads Hugging Face's files, which most checkpoints also have.",
        ),
        "use_tqdm_on_load": "Set TQDM_DISABLE=1.",
    },
)
