"""The plan: everything about a set-up that can be known without reading a weight."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import jax.numpy as jnp

from jspec.api.config import EngineConfig
from jspec.convert import read_scheme
from jspec.decode.state import StepFlags
from jspec.layers import Placement
from jspec.loader.adapters import Adapter, load_adapter, make_room
from jspec.loader.model import build_model, read_config, text_setting
from jspec.loader.overrides import with_overrides
from jspec.loader.stages import spread_over_stages
from jspec.loader.tokenizer import Text, plan_text
from jspec.loader.weights import Weights, plan_weights
from jspec.methods.auto import choose_drafter
from jspec.methods.base import DrafterPlan, Target, check_taps, count_drafts
from jspec.methods.choice import can_lag, plan_drafting
from jspec.methods.learned import open_target
from jspec.models import Model
from jspec.pallas_kernels.tuning import Choices
from jspec.plan.hardware import Hardware
from jspec.plan.memory import Memory, plan_memory
from jspec.plan.prefixes import Reuse, plan_reuse
from jspec.plan.processors import plan_processors
from jspec.plan.tables import offload_tables
from jspec.sampling.state import SamplingFlags
from jspec.sharding import Sharding, make_mesh
from jspec.utils.problems import Problems


@dataclass(frozen=True)
class Plan:
    config: EngineConfig
    hardware: Hardware
    place: Placement
    target: Model
    weights: Weights
    drafting: DrafterPlan
    text: Text
    settings: StepFlags
    memory: Memory
    reuse: Reuse
    choices: Future[Choices | None] | None = None
    """Of kernels, once an engine has begun to settle them."""
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    """Those of `lora_modules`, by name."""
    default_adapter: Adapter | None = None


def make_plan(config: EngineConfig, hardware: Hardware | None = None) -> Plan:
    """Check a set-up. Raises one `SetupError` with every problem that could be found."""
    hardware = hardware or Hardware.of(config)
    problems = Problems()

    # Each step runs if the ones that it needs succeeded. The drafter is checked in any case.
    cache_dtype = None if config.kv_cache_dtype == "auto" else jnp.dtype(jnp.float8_e4m3fn)
    split = Sharding.over(
        make_mesh(
            None,
            config.pipeline_parallel_size,
            config.tensor_parallel_size,
            config.data_parallel_size,
        )
    )
    with problems.collect():
        split = hardware.choose_split(config)
    place = Placement(split, hardware.platform, jnp.dtype("float32"), cache_dtype=cache_dtype)
    target = text = drafting = default = None
    adapters = {}
    with problems.collect():
        place = replace(place, kernels=hardware.choose_kernels(config))
    with problems.collect():
        config, repository = open_target(config)
        repository = with_overrides(repository, config)
        model_config = read_config(repository)
        stored_dtype = text_setting(model_config, "dtype", "torch_dtype")
        if stored_dtype is None and read_scheme(repository):
            stored_dtype = "bfloat16"
        place = replace(place, dtype=hardware.choose_dtype(config, stored_dtype))
        target = Target(repository, model_config, build_model(config.model, model_config, place))
        if isinstance(config.max_model_len, int):
            target.model.stretch(config.max_model_len)
        with problems.collect():
            text = plan_text(config, repository, model_config)
            target = replace(target, tokenizer=text.tokenizer)
        weights = plan_weights(
            target.model, repository, config.load_format, config.quantization, place
        )
        if config.table_offload:
            weights = offload_tables(target.model, weights, config.table_offload)
        if config.enable_lora:
            weights = make_room(target.model, weights, config.max_loras, config.max_lora_rank)
        if config.pipeline_parallel_size > 1:
            weights = spread_over_stages(target.model, weights, config.pipeline_parallel_size)
        for name, path in config.named_adapters.items():
            adapters[name] = load_adapter(path, config, weights, place.dtype)
        if name := config.default_lora or "":
            default = adapters.get(name) or load_adapter(name, config, weights, place.dtype)
    with problems.collect():
        config = choose_drafter(config, place, target) if target else config
        drafting = plan_drafting(config, place, target)
    if target is not None and drafting is not None:
        with problems.collect():
            check_taps(drafting.drafter, target.model)
        with problems.collect():
            num_drafts = count_drafts(config.speculative_config, drafting)
            memory = plan_memory(config, hardware, target.model, drafting, num_drafts)
            functions = plan_processors(config, target.model.vocab_size, memory.max_model_len)
    problems.refuse_if_any()

    assert target is not None and text is not None and drafting is not None
    speculative = config.speculative_config
    settings = StepFlags(
        place.kernels,
        num_drafts,
        num_children=speculative.tree_children if speculative else 1,
        sampling=SamplingFlags(
            rule=speculative.rule if speculative else "block",
            greedy_drafts=speculative is not None and speculative.draft_sample_method == "greedy",
            uncoupled=speculative is not None and not config.couples_samples,
            max_logprobs=config.most_logprobs(target.model.vocab_size),
            processed_logprobs=config.logprobs_mode.startswith("processed"),
            functions=functions,
        ),
        deferred_prefill=can_lag(drafting.drafter, memory.window > 0),
        forced_length=(speculative and speculative.synthetic_acceptance_length) or 0,
    )
    reuse = plan_reuse(config, target.model, drafting.drafter, memory.layout)
    parts = config, hardware, place, target.model, weights, drafting, text, settings, memory, reuse
    return Plan(*parts, adapters=adapters, default_adapter=default)
