"""Carries out a plan: gives its models their values."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.console import progress
from jspec.models import Model
from jspec.plan.memory import size_of
from jspec.plan.model import Stored, Weights, parameters
from jspec.plan.plan import Plan
from jspec.plan.problems import as_setup_error

_ALIGNMENT = 64


def load_weights(plan: Plan) -> None:
    """Fill in the plan's models, in place. Host memory holds one tensor at a time."""
    models = _models(plan)
    with as_setup_error():
        for _, weights in models:
            if weights is not None:
                weights.fetch()

    total = sum(size_of(model) for model, _ in models)
    with progress("Loading", total=total, unit="B", unit_scale=True) as bar:
        for model, weights in models:
            for name, weight in parameters(model).items():
                like = weight.get_value()
                if weights is None:
                    weight.set_value(_invent(name, like, plan.place.dtype))
                else:
                    weight.set_value(_read(weights.by_parameter[name], like, plan.place.dtype))
                bar.update(size_of(like))


def free_weights(plan: Plan) -> None:
    """Free whatever `load_weights` allocated, even while something still refers to it."""
    for leaf in jax.tree.leaves([model for model, _ in _models(plan)]):
        if isinstance(leaf, jax.Array):
            leaf.delete()


def _models(plan: Plan) -> list[tuple[Model, Weights | None]]:
    both = (plan.target, plan.weights), (plan.drafting.model, plan.drafting.weights)
    return [(model, weights) for model, weights in both if model is not None]


def _read(stored: Stored, like: jax.ShapeDtypeStruct, dtype: np.dtype) -> Array:
    tensor, source = stored
    whole = tensor.view().T if source.transposed else tensor.view()
    part = np.split(whole, source.parts)[source.part]
    array = jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: aligned_copy(part[index], dtype).view(like.dtype)
    )
    return array.block_until_ready()


def aligned_copy(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy that JAX's CPU backend adopts as it is, huge pages from NumPy's allocator included."""
    size = values.size * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    copy = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(values.shape)
    np.copyto(copy, values, casting="unsafe")
    return copy


def _invent(name: str, like: jax.ShapeDtypeStruct, dtype: np.dtype) -> Array:
    """Random weights, which depend only on the parameter's name and shape."""
    is_gain = len(like.shape) == 1 and name.endswith(".weight")
    values = _normal(np.uint32(zlib.crc32(name.encode())), float(is_gain), like.shape, dtype)
    return jax.device_put(values.view(like.dtype), like.sharding)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: Array, mean: float, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.float32)
    return (mean + 0.02 * noise).astype(dtype)
