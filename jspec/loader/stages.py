"""Spreads a planned model's layers over pipeline stages."""

from dataclasses import replace

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jspec.layers import LatentAttention
from jspec.layers.fusion import declared_names
from jspec.loader.weight_mapping import parameters
from jspec.loader.weights import Weights
from jspec.models import Model, Pipeline
from jspec.sharding import IDLE, STAGE, schedule_stages
from jspec.utils.errors import SetupError


def spread_over_stages(model: Model, weights: Weights, stages: int) -> Weights:
    """Replace the model's layers by slots. A slot's arrays hold each stage's layer, end to end."""
    if stages > model.num_layers:
        raise SetupError(
            f"pipeline_parallel_size={stages} is more than the model's {model.num_layers} layers. "
            "Lower it."
        )
    shares = any(model.cache_owner(index) != index for index in range(model.num_layers))
    if shares or model.has_layer_inputs:
        what = "a cache" if shares else "an embedding"
        raise SetupError(
            f"Layers of this model share {what}, so pipeline stages cannot separate them. Use "
            "tensor_parallel_size in place of pipeline_parallel_size."
        )
    layers, selected, size = list(model.layers), [], 0
    for mixer in (getattr(layer, "self_attn", None) for layer in layers):
        if not isinstance(mixer, LatentAttention):
            selected.append(0)
            continue
        indexer = mixer.indexer
        selected.append(0 if indexer else size)
        if size := indexer.limit if indexer else size:
            mixer.shares = True  # The pipeline decides who takes it, so fewer layers differ.
    flat = map(jax.tree.flatten, layers)
    kinds = [(tuple(leaves), tree) for leaves, tree in flat]
    schedule = schedule_stages(kinds, stages)

    found = {n: p for n, p in weights.by_parameter.items() if not n.startswith("layers.")}
    staged = {}
    for index, users in enumerate(schedule):
        for name, weight in parameters(layers[max(users)]).items():
            weight.set_value(jax.tree.map(lambda like: _stacked(like, stages), weight.get_value()))
            for declared in declared_names(name, weight):
                held = staged[f"layers.{index}.{declared}"] = tuple(
                    None if user == IDLE else f"layers.{user}.{declared}" for user in users
                )
                found[f"layers.{index}.{declared}"] = tuple(
                    weights.by_parameter[own][0] if own else () for own in held
                )
    model.layers = nnx.List(layers[max(users)] for users in schedule)
    model.pipeline = Pipeline(
        model.split, schedule, tuple(selected[max(users)] for users in schedule)
    )
    return replace(weights, by_parameter=found, staged=staged)


def _stacked(like: jax.ShapeDtypeStruct, stages: int) -> jax.ShapeDtypeStruct:
    first, *rest = like.sharding.spec
    first = (first,) if isinstance(first, str) else first or ()
    sharding = NamedSharding(like.sharding.mesh, PartitionSpec((STAGE, *first), *rest))
    return like.update(shape=(stages * like.shape[0], *like.shape[1:]), sharding=sharding)
