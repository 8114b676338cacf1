"""The plan: everything about a set-up that can be known without reading a weight."""

from dataclasses import dataclass

import jax

from convert import open_repository
from jspec.config import EngineConfig
from jspec.decode.state import Settings
from jspec.layers import Placement
from jspec.models import Model
from jspec.plan.drafter import DrafterPlan, check_taps, plan_drafter
from jspec.plan.hardware import Hardware
from jspec.plan.memory import Memory, plan_memory
from jspec.plan.model import Weights, build_model, match_weights, read_config
from jspec.plan.problems import Problems
from jspec.plan.text import Text, plan_text
from sharding import make_mesh


@dataclass(frozen=True)
class Plan:
    config: EngineConfig
    hardware: Hardware
    place: Placement
    target: Model
    weights: Weights | None
    drafting: DrafterPlan
    text: Text
    settings: Settings
    memory: Memory

    def __str__(self) -> str:
        memory, layout, settings = self.memory, self.memory.layout, self.settings
        count = sum(leaf.size for leaf in jax.tree.leaves(self.target))
        dummy = ", random weights" if self.weights is None else ""
        drafts = f", {settings.num_drafts} drafts per round" if settings.num_drafts else ""
        lines = {
            "target": f"{self.config.model} ({type(self.target).__name__}, "
            f"{count:,} parameters{dummy})",
            "drafter": self.drafting.description + drafts,
            "device": f"{self.hardware.device.device_kind}, {self.place.dtype}",
            "kernels": f"{settings.kernels} (paged attention, acceptance)",
            "context": f"{memory.max_model_len:,} tokens; sequences at once: {layout.num_slots}",
            "cache": f"{layout.num_pages:,} pages of {layout.page_size} tokens, "
            f"{memory.page_bytes // layout.page_size:,} bytes per token",
            "memory": "",
        }
        head = "\n".join(f"{name:<9}{line}".rstrip() for name, line in lines.items())
        return f"{head}\n{memory.table()}"


def make_plan(config: EngineConfig, hardware: Hardware | None = None) -> Plan:
    """Check a set-up. Raises one `SetupError` with every problem that could be found."""
    hardware = hardware or Hardware.find(config.gpu_memory_utilization)
    mesh = make_mesh([hardware.device])
    speculative = config.speculative_config
    num_drafts = speculative.num_speculative_tokens if speculative else 0
    problems = Problems()

    # Each step runs if the ones that it needs succeeded. The drafter is checked in any case.
    place = Placement(mesh, jax.numpy.dtype("float32"))
    target = text = drafting = None
    with problems.collect():
        kernels = hardware.choose_kernels(config)
    with problems.collect():
        repository = open_repository(config.model, config.revision, config.download_dir)
        model_config = read_config(repository)
        stored_dtype = model_config.get("dtype") or model_config.get("torch_dtype")
        place = Placement(mesh, hardware.choose_dtype(config, stored_dtype))
        target = build_model(config.model, model_config, place)
        with problems.collect():
            text = plan_text(config, repository, model_config)
        weights = match_weights(target, repository, config.load_format)
    with problems.collect():
        drafting = plan_drafter(config, place, text.tokenizer if text else None)
    if target is not None and drafting is not None:
        with problems.collect():
            check_taps(drafting.drafter, target)
        with problems.collect():
            memory = plan_memory(config, hardware, target, drafting.drafter, num_drafts)
    problems.refuse_if_any()

    assert target is not None and text is not None and drafting is not None
    settings = Settings(
        kernels,
        num_drafts,
        rule=speculative.rejection_sample_method if speculative else "block",
        greedy_drafts=speculative is not None and speculative.draft_sample_method == "greedy",
    )
    return Plan(config, hardware, place, target, weights, drafting, text, settings, memory)
