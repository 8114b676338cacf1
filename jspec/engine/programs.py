"""Compiles the device programs, and keeps them in memory and on disk."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import Array, Int, PyTree

from jspec.console import notice
from jspec.decode.state import State
from jspec.drafters import Drafter
from jspec.layers import CacheLayout, Placement
from jspec.models import Model
from pallas_kernels import compiler_options
from sharding import named_sharding


def use_disk_cache() -> None:
    """Turn on JAX's persistent compilation cache, in the user's folder if they chose one."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jspec" / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        notice(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR.")
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX may have decided already that there is none.


class Programs:
    """Lowers functions of `(target, drafter, state, *inputs)`. Weights may be abstract."""

    def __init__(self, target: Model, drafter: Drafter, place: Placement) -> None:
        # Flattened once: walking hundreds of modules would cost more than launching a burst.
        self.weights, self._structure = jax.tree.flatten((target, drafter))
        self._place = place

    def lower(
        self, function: Callable[..., Any], state: State | None, *inputs: PyTree, **static: Any
    ) -> jax.stages.Lowered:
        """The compiled program takes `(weights, state, *inputs)`, and reuses the state's memory."""
        mesh = self._place.mesh
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.enable_x64(False):
            options = tuple(compiler_options(self._place.platform).items())
            return _jit(function, mesh, options).lower(
                self._structure, tuple(static.items()), self.weights, state, *inputs
            )


@functools.cache
def _jit(function: Callable[..., Any], mesh: jax.sharding.Mesh, options: Any) -> Any:
    def program(structure: Any, static: Any, weights: list[Array], *arguments: PyTree) -> PyTree:
        return function(*jax.tree.unflatten(structure, weights), *arguments, **dict(static))

    program.__name__ = function.__name__
    return jax.jit(
        program,
        static_argnums=(0, 1),
        donate_argnums=3,
        out_shardings=named_sharding(mesh),
        compiler_options=dict(options),
    )


def allocate(
    target: Model, drafter: Drafter, _: None, *, layout: CacheLayout, max_length: int
) -> tuple[State, None]:
    history = jnp.zeros((layout.num_slots, max_length), jnp.int32)
    return State(history, target.init_cache(layout), drafter.init_state(layout)), None


@functools.partial(jax.jit, donate_argnums=0)
def write_history(
    history: Int[Array, "slots max_len"], slot: Int[Array, ""], tokens: Int[Array, " max_len"]
) -> Int[Array, "slots max_len"]:
    return history.at[slot].set(tokens)
