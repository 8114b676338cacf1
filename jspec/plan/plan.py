"""The plan: everything about a set-up that can be known without reading a weight."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax.numpy as jnp

from convert import read_scheme
from jspec.config import EngineConfig
from jspec.console import format_bytes
from jspec.decode.state import Settings
from jspec.layers import Placement
from jspec.models import Model
from jspec.plan.drafters.base import DrafterPlan, Target, check_taps, count_drafts
from jspec.plan.drafters.learned import open_target
from jspec.plan.drafters.lookup import can_lag, plan_drafting
from jspec.plan.hardware import Hardware
from jspec.plan.kernels import describe_kernels
from jspec.plan.memory import Memory, plan_memory
from jspec.plan.model import build_model, read_config, text_setting
from jspec.plan.prefixes import Reuse, plan_reuse
from jspec.plan.problems import Problems
from jspec.plan.stages import spread_over_stages
from jspec.plan.text import Text, plan_text
from jspec.plan.weights import Weights, plan_weights
from sharding import Split, make_mesh


@dataclass(frozen=True)
class Plan:
    config: EngineConfig
    hardware: Hardware
    place: Placement
    target: Model
    weights: Weights
    drafting: DrafterPlan
    text: Text
    settings: Settings
    memory: Memory
    reuse: Reuse

    def __str__(self) -> str:
        memory, layout, settings = self.memory, self.memory.layout, self.settings
        count, config, pipeline = self.weights.count, self.config, self.target.pipeline
        mesh = [
            self.hardware.device.device_kind,
            self.place.dtype.name,
            config.tensor_parallel_size > 1 and f"layers split {config.tensor_parallel_size} ways",
            config.data_parallel_size > 1 and f"{config.data_parallel_size} replicas",
            config.enable_expert_parallel and "whole experts",
            pipeline
            and f"{config.pipeline_parallel_size} stages of {len(pipeline.schedule)} slots",
        ]
        target = [type(self.target).__name__, f"{count:,} parameters", self.weights.quantization]
        adapts = config.speculative_config is not None and config.speculative_config.adapts
        drafter = [
            self.drafting.description,
            self.drafting.weights and self.drafting.weights.quantization,
            settings.num_drafts and f"{'up to ' * adapts}{settings.num_drafts} drafts per round",
            settings.forced_length and f"synthetic acceptance length {settings.forced_length}",
        ]
        cache = [
            f"{layout.num_pages:,} pages of {layout.page_size} tokens",
            self.place.cache_dtype is not None and "in fp8",
            f"{memory.page_bytes // layout.page_size:,} bytes per token",
            memory.slot_bytes >= 2**17 and f"{format_bytes(memory.slot_bytes)} per sequence",
            self.reuse and f"prefixes kept as {self.reuse}",
        ]
        dummy = self.weights.checkpoint is None and "random weights"
        lines = {
            "target": f"{self.config.model} ({_listing([*target, dummy])})",
            "drafter": _listing(drafter),
            "device": _listing(mesh),
            "kernels": describe_kernels(self.target, self.place, layout, memory.max_model_len),
            "context": f"{memory.max_model_len:,} tokens; sequences at once: {layout.num_slots}",
            "cache": _listing(cache),
            "memory": f"on each of {config.num_devices} devices" * (config.num_devices > 1),
        }
        head = "\n".join(f"{name:<9}{line}".rstrip() for name, line in lines.items())
        return f"{head}\n{memory.table()}"


def _listing(items: Iterable[object]) -> str:
    return ", ".join(map(str, filter(None, items)))


def make_plan(config: EngineConfig, hardware: Hardware | None = None) -> Plan:
    """Check a set-up. Raises one `SetupError` with every problem that could be found."""
    hardware = hardware or Hardware.find(config.gpu_memory_utilization, config.num_devices)
    problems = Problems()

    # Each step runs if the ones that it needs succeeded. The drafter is checked in any case.
    cache_dtype = None if config.kv_cache_dtype == "auto" else jnp.dtype(jnp.float8_e4m3fn)
    split = Split.over(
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
    target = text = drafting = None
    with problems.collect():
        place = replace(place, kernels=hardware.choose_kernels(config))
    with problems.collect():
        config, repository = open_target(config)
        model_config = read_config(repository)
        stored_dtype = text_setting(model_config, "dtype", "torch_dtype")
        if stored_dtype is None and read_scheme(repository):
            stored_dtype = "bfloat16"
        place = replace(place, dtype=hardware.choose_dtype(config, stored_dtype))
        target = Target(repository, model_config, build_model(config.model, model_config, place))
        with problems.collect():
            text = plan_text(config, repository, model_config)
            target = replace(target, tokenizer=text.tokenizer)
        weights = plan_weights(
            target.model, repository, config.load_format, config.quantization, place
        )
        if config.pipeline_parallel_size > 1:
            weights = spread_over_stages(target.model, weights, config.pipeline_parallel_size)
    with problems.collect():
        drafting = plan_drafting(config, place, target)
    if target is not None and drafting is not None:
        with problems.collect():
            check_taps(drafting.drafter, target.model)
        with problems.collect():
            num_drafts = count_drafts(config.speculative_config, drafting)
            memory = plan_memory(config, hardware, target.model, drafting, num_drafts)
    problems.refuse_if_any()

    assert target is not None and text is not None and drafting is not None
    speculative = config.speculative_config
    settings = Settings(
        place.kernels,
        num_drafts,
        rule=speculative.rule if speculative else "block",
        greedy_drafts=speculative is not None and speculative.draft_sample_method == "greedy",
        lagging=can_lag(drafting.drafter, memory.window > 0),
        forced_length=(speculative and speculative.synthetic_acceptance_length) or 0,
    )
    reuse = plan_reuse(config, target.model, drafting.drafter, memory.layout)
    parts = target.model, weights, drafting, text, settings, memory, reuse
    return Plan(config, hardware, place, *parts)
