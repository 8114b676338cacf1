"""Turns functions into programs for the mesh, which are kept on disk once compiled."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jspec.decode.state import State
from jspec.drafters import Drafter
from jspec.executor.weights import flatten
from jspec.layers import Placement
from jspec.models import Model
from jspec.pallas_kernels import compiler_options
from jspec.pallas_kernels.tuning import Choices, choosing
from jspec.sharding import DATA
from jspec.utils.console import notice


def cache_folder() -> str:
    """Where compiled programs and tuned kernel sizes are kept: a path or a URL."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jspec" / "xla"
    return str(jax.config.values["jax_compilation_cache_dir"] or usual)


def use_disk_cache() -> None:
    """Turn on JAX's persistent compilation cache, in the user's folder if they chose one."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = Path(cache_folder())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        notice(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR.")
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX may have decided already that there is none.


class Programs:
    """Lowers functions of `(target, drafter, state, *inputs)`. Weights may be abstract."""

    def __init__(
        self,
        target: Model,
        drafter: Drafter,
        place: Placement,
        choices: Future[Choices | None] | None = None,
    ) -> None:
        self.weights, self._structure = flatten((target, drafter), place.split)
        self._place, self._choices = place, choices

    def lower(
        self, function: Callable[..., Any], state: State | None, *inputs: PyTree, **static: Any
    ) -> jax.stages.Lowered:
        """The compiled program takes `(weights, state, *inputs)`, and reuses the state's memory."""
        mesh = self._place.split.mesh
        assert isinstance(mesh, Mesh)
        choices = self._choices.result() if self._choices else None  # Tuning may be under way.
        tuned = choices.compiler_options if choices else {}
        with (
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
            jax.enable_x64(False),
            choosing(choices),
        ):
            options = tuple({**compiler_options(self._place.platform), **tuned}.items())
            specs = tuple(w.sharding.spec for w in self.weights) if mesh.size > 1 else ()
            return _jit(function, mesh, options).lower(
                (self._structure, specs), tuple(static.items()), self.weights, state, *inputs
            )


@functools.cache
def _jit(function: Callable[..., Any], mesh: Mesh, options: Any) -> Any:
    """On several devices, each runs `function` on its own parts of the weights, and its own state.

    Nothing else looks into that state, so it needs no layout: a leading axis counts the devices.
    With several replicas, inputs and outputs have a leading axis that counts those.
    """
    own = P(mesh.axis_names) if mesh.size > 1 else P()

    def program(modules: Any, static: Any, weights: list[Array], *arguments: PyTree) -> PyTree:
        structure, specs = modules

        def run(weights: list[Array], *arguments: PyTree) -> PyTree:
            return function(*jax.tree.unflatten(structure, weights), *arguments, **dict(static))

        def on_each(weights: list[Array], state: State | None, inputs: PyTree) -> PyTree:
            if replicated := mesh.shape[DATA] > 1:
                inputs = jax.tree.map(lambda x: x[lax.axis_index(DATA)], inputs)
            state, outputs = run(weights, jax.tree.map(lambda x: x[0], state), *inputs)
            outputs = lax.all_gather(outputs, DATA) if replicated else outputs
            return jax.tree.map(lambda x: x[None], state), outputs

        if mesh.size == 1:
            return run(weights, *arguments)
        in_specs, out_specs = (list(specs), own, P()), (own, P())
        sharded = jax.shard_map(
            on_each, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return sharded(weights, arguments[0], arguments[1:])

    program.__name__ = function.__name__
    return jax.jit(
        program,
        static_argnums=(0, 1),
        donate_argnums=3,
        out_shardings=(NamedSharding(mesh, own), NamedSharding(mesh, P())),
        compiler_options=dict(options),
    )
