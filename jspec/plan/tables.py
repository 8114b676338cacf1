"""Where a model's n-gram tables go: on the devices, unless `engram_config` says otherwise."""

from dataclasses import replace

from flax import nnx

from jspec.api.config import EngineConfig
from jspec.convert import Checkpoint, Tensor, is_table
from jspec.layers import Weight
from jspec.layers.ngram_embedding import NgramEmbedding
from jspec.loader.host_tables import HostEmbedding, HostTable
from jspec.loader.weight_mapping import parameters
from jspec.loader.weights import Weights
from jspec.models import Model
from jspec.utils.console import format_bytes, notice
from jspec.utils.errors import SetupError

TABLES = "n-gram table"
"""Their part of the plan's memory."""
_HOMES = {None: "on the devices", "cpu_offload": "in the host's memory", "disk_offload": "on disk"}


def device_tables(model: Model) -> list[Weight]:
    return [weight for name, weight in parameters(model).items() if is_table(name)]


def offload_tables(model: Model, weights: Weights, offload: str) -> Weights:
    """Replace a planned model's tables by lookups on the host."""
    tables, checkpoint = {}, weights.checkpoint
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, NgramEmbedding):
            name = ".".join(map(str, (*path, "ngram_embedding.weight")))
            [[stored]] = weights.by_parameter[name]
            if not checkpoint and isinstance(stored, Tensor):
                stored = replace(stored, dtype=model.embed_tokens.place.dtype)
            tables[name] = HostTable(stored, preload=offload == "cpu_offload", dummy=not checkpoint)
            module.ngram_embedding = HostEmbedding(tables[name])
    if not tables:
        notice("engram_config is ignored, because the model has no n-gram table.")
    elif offload == "disk_offload" and checkpoint and not _is_mapped(checkpoint, weights):
        raise SetupError(
            "disk_offload reads rows from safetensors files as they are, so it takes no other "
            "format and no quantising while loading. Use cpu_offload."
        )
    return replace(
        weights,
        by_parameter={n: found for n, found in weights.by_parameter.items() if n not in tables},
        declared={n: declared for n, declared in weights.declared.items() if n not in tables},
        host_tables=tuple(tables.values()),
    )


def describe_tables(config: EngineConfig, model: Model, weights: Weights) -> str | None:
    """None if the model has none."""
    if weights.host_tables:
        size = format_bytes(sum(table.size for table in weights.host_tables))
        return f"{size} {_HOMES[config.table_offload]}, looked up by the host in every pass"
    return _HOMES[None] if device_tables(model) else None


def _is_mapped(checkpoint: Checkpoint, weights: Weights) -> bool:
    kinds = {file.rpartition(".")[2] for file in checkpoint.files}
    return kinds == {"safetensors"} and not weights.rounded_to
