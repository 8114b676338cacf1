"""A plan as users see it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jspec.api.display import html
from jspec.plan.forms import Forms
from jspec.plan.hardware import PROCESS_BYTES
from jspec.plan.kernels import describe_kernels
from jspec.plan.plan import Plan
from jspec.plan.tables import describe_tables
from jspec.utils.console import format_bytes, memory_table


@dataclass(frozen=True, repr=False)
class PlanSummary:
    """What a set-up runs, and the memory that it takes on each device. A table in a notebook."""

    facts: Mapping[str, str]
    """For reading. The wording may change."""
    memory: Mapping[str, int]
    """Bytes, by purpose."""
    available: int

    @property
    def total(self) -> int:
        return sum(self.memory.values())

    def __repr__(self) -> str:
        head = "\n".join(f"{name:<9}{fact}".rstrip() for name, fact in self.facts.items())
        return f"{head}\n{memory_table(self.memory, self.available)}"

    def _repr_html_(self) -> str:
        facts = [(name, fact) for name, fact in self.facts.items() if name != "memory"]
        sizes = {**self.memory, "total": self.total, "available": self.available}
        rows = [(n, format_bytes(s), f"{s / self.available:.0%}") for n, s in sizes.items()]
        heading = f"memory {self.facts['memory']}", "size", "share"
        return html.table(facts) + html.table(rows, heading)


def summarise(plan: Plan) -> PlanSummary:
    memory, layout, settings = plan.memory, plan.memory.layout, plan.settings
    count, config, pipeline = plan.weights.count, plan.config, plan.target.pipeline
    mesh = [
        plan.hardware.device.device_kind,
        plan.place.dtype.name,
        config.tensor_parallel_size > 1 and f"layers split {config.tensor_parallel_size} ways",
        config.data_parallel_size > 1 and f"{config.data_parallel_size} replicas",
        config.enable_expert_parallel and "whole experts",
        pipeline and f"{config.pipeline_parallel_size} stages of {len(pipeline.schedule)} slots",
    ]
    target = [type(plan.target).__name__, f"{count:,} parameters", plan.weights.quantization]
    adapts = config.speculative_config is not None and config.speculative_config.adapts
    drafts = settings.num_drafts
    share = config.speculative_config and config.speculative_config.learning_share
    drafter = [
        plan.drafting.description,
        plan.drafting.weights and plan.drafting.weights.quantization,
        drafts and f"{'up to ' * adapts}{drafts} draft{'s' * (drafts > 1)} per round",
        memory.nodes_for(1) and f"trees of up to {memory.nodes_for(1)} nodes",
        settings.forced_length and f"synthetic acceptance length {settings.forced_length}",
        share and f"learning in {100 * share:g}% of the time",
    ]
    cache = [
        f"{layout.num_pages:,} pages of {layout.page_size} tokens",
        plan.place.cache_dtype is not None and "in fp8",
        f"{memory.page_bytes // layout.page_size:,} bytes per token",
        memory.slot_bytes >= 2**17 and f"{format_bytes(memory.slot_bytes)} per sequence",
        plan.reuse and f"prefixes kept as {plan.reuse}",
    ]
    dummy = plan.weights.checkpoint is None and "random weights"
    tables = describe_tables(config, plan.target, plan.weights)
    facts = {
        "target": f"{plan.config.model} ({_listing([*target, dummy])})",
        "drafter": _listing(drafter),
        **({"n-grams": tables} if tables else {}),
        "device": _listing(mesh),
        "kernels": describe_kernels(plan.target, plan.place, layout, memory.max_model_len),
        "context": f"{memory.max_model_len:,} tokens; sequences at once: {layout.num_slots}",
        "cache": _listing(cache),
        "memory": f"on each of {config.num_devices} devices" * (config.num_devices > 1),
    }
    if plan.hardware.platform != "cpu":
        return PlanSummary(facts, memory.parts, memory.budget)
    parts = memory.parts | {"process": Forms(plan).process_bytes // config.num_devices}
    return PlanSummary(facts, parts, memory.budget + PROCESS_BYTES // config.num_devices)


def _listing(items: Iterable[object]) -> str:
    return ", ".join(map(str, filter(None, items)))
