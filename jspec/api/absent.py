"""What vLLM has and jspec lacks, so that each is refused by name, with what to do instead."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jspec.utils.errors import JspecError


class Absent(NamedTuple):
    remedy: str
    methods: str = ""
    imports: str = ""
    keywords: Mapping[str, tuple[Any, ...]] = {}
    """Of `LLM`, each with the values that ask for what jspec does anyway."""
    modules: str = ""


_ABSENT = [
    Absent(
        "jspec only generates text. For labels use LLM.choose, for a text's likelihood "
        "prompt_logprobs, and for embeddings a library such as sentence-transformers.",
        methods="classify embed encode reward score",
        imports="""ClassificationOutput ClassificationRequestOutput EmbeddingOutput
            EmbeddingRequestOutput PoolerConfig PoolingOutput PoolingParams PoolingRequestOutput
            ScoringOutput ScoringRequestOutput print_embeddings""",
        modules="pooling_params",
        keywords={
            "convert": ("auto", "none"),
            "pooler_config": (),
            "runner": ("auto", "generate"),
            "task": ("auto", "generate"),
        },
    ),
    Absent(
        "jspec reads only text. Give a prompt as text or as token ids.",
        methods="reset_encoder_cache reset_mm_cache",
        imports="EmbedsPrompt",
        modules="assets multimodal",
        keywords={"enable_prompt_embeds": (False,)},
    ),
    Absent(
        "There are no workers. Give LLM.update_weights arrays of this process, or a folder.",
        methods="apply_model collective_rpc",
        imports="WeightTransferConfig",
        keywords={
            "weight_transfer_config": ({"backend": "inproc"},),
            "worker_extension_cls": ("",),
        },
    ),
    Absent(
        "Put the call inside `with jax.profiler.trace(folder):`.",
        methods="start_profile stop_profile",
        imports="ProfilerConfig",
        keywords={"profiler_config": ()},
    ),
    Absent(
        "Use LLM.stream, LLMEngine or `jspec serve`. An LLM also takes calls from several threads.",
        methods="enqueue enqueue_chat llm_engine wait_for_completion",
        imports="AsyncEngineArgs AsyncLLM AsyncLLMEngine",
    ),
    Absent(
        "jspec reads none of vLLM's variables. Give LLM keywords, or run `jspec serve` with flags.",
        modules="envs",
    ),
    Absent(
        "Each engine keeps its own cache, and its weights on its devices. For more room, raise "
        "tensor_parallel_size, or set quantization or kv_cache_dtype.",
        imports="KVTransferConfig",
        keywords={"cpu_offload_gb": (0,), "kv_transfer_config": ()},
    ),
    Absent(
        "LLM.plan describes the engine, and docs/architecture.md says how to add a model.",
        methods="get_model_inspection model_config",
        imports="ModelRegistry VllmConfig current_platform",
    ),
    Absent(
        "To convert a checkpoint, use `jspec convert`. To time a drafter, use `jspec bench`.",
        imports="ShardedStateLoader TensorizerConfig add_dataset_parser get_samples",
    ),
    Absent(
        "One LLM drives every device and host, as docs/sharding.md describes.",
        imports="get_world_group initialize_ray_cluster",
    ),
    Absent(
        "Give LLM a JAX function in logits_processors, as docs/sampling.md describes.",
        imports="LogitsProcessor",
    ),
    Absent("Use logging.getLogger.", imports="init_logger"),
    Absent("Use StructuredOutputsParams.", imports="GuidedDecodingParams"),
]

METHODS = {name: each.remedy for each in _ABSENT for name in each.methods.split()}
IMPORTS = {name: each.remedy for each in _ABSENT for name in each.imports.split()}
_MODULES = {name: each.remedy for each in _ABSENT for name in each.modules.split()}
KEYWORDS = {name: fine for each in _ABSENT for name, fine in each.keywords.items()}
REMEDIES = {name: each.remedy for each in _ABSENT for name in each.keywords}


class AbsentMethod(JspecError, AttributeError):
    """`hasattr` is false for it."""


class AbsentImport(JspecError, ImportError):
    """Python would replace the message of an `AttributeError`."""


class AbsentModule(JspecError, ModuleNotFoundError):
    """Whoever imports a module only if it is there can catch it as usual."""


def missing_module(name: str) -> AbsentModule:
    usual = "vLLM's internal modules are not in jspec. docs/vllm.md lists what can be imported."
    error = AbsentModule(f"There is no module {name}. {_MODULES.get(name.split('.')[1], usual)}")
    error.name = name
    return error


def missing_attribute(owner: object, name: str) -> AttributeError:
    kind = type(owner).__name__
    if name in METHODS:
        return AbsentMethod(f"{kind}.{name} is not supported. {METHODS[name]}")
    return AttributeError(f"{kind!r} object has no attribute {name!r}", name=name, obj=owner)


def missing_import(name: str) -> Exception:
    if name in IMPORTS:
        return AbsentImport(f"{name} is not supported. {IMPORTS[name]}")
    return AttributeError(f"module 'jspec' has no attribute {name!r}")
