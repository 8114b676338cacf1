"""Says which kernels a set-up runs, since a shape that one cannot take goes to another."""

import jax

from jspec.layers import CacheLayout, Placement
from jspec.models import Model
from jspec.pallas_kernels import KVPages, Packed, attention_kernel, matmul_kernel


def describe_kernels(target: Model, place: Placement, layout: CacheLayout, length: int) -> str:
    """Such as "tpu (attention: tpu; quantised weights: reference, tpu)", for the target."""
    if place.kernels == "reference":
        return place.kernels
    cache, max_pages = (
        jax.eval_shape(lambda: target.init_cache(layout)),
        -(-length // layout.page_size),
    )
    used: dict[str, set[str]] = {"attention": set(), "quantised weights": set()}
    for part in jax.tree.leaves((cache, target), lambda part: isinstance(part, KVPages | Packed)):
        if isinstance(part, KVPages):
            used["attention"].add(attention_kernel(part, place.dtype, max_pages, place.kernels))
        elif isinstance(part, Packed):
            own = jax.tree.map(_on_one_device, part)
            used["quantised weights"].add(matmul_kernel(own, place.dtype, place.kernels))
    listed = [f"{work}: {', '.join(sorted(names))}" for work, names in used.items() if names]
    return f"{place.kernels} ({'; '.join(listed)})"


def _on_one_device(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
