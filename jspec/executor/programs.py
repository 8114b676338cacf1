"""Turns functions into programs for the mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jspec.decode.state import State
from jspec.drafters import Drafter
from jspec.executor.cutting import cut
from jspec.executor.piecewise import Piecewise
from jspec.executor.weights import flatten
from jspec.layers import Placement
from jspec.models import Model
from jspec.pallas_kernels import compiler_options, hasty_options
from jspec.pallas_kernels.tuning import Choices, choosing
from jspec.sharding import DATA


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
        with self._tracing() as (mesh, options):
            return self._trace(mesh, options, function, state, inputs, static).lower()

    def lower_in_pieces(
        self,
        function: Callable[..., Any],
        state: State,
        *inputs: PyTree,
        hasty: bool,
        **static: Any,
    ) -> Piecewise:
        """The same program, in a form that compiles sooner and runs a little more slowly.

        If `hasty`, that goes further for all but the layers.
        """
        with self._tracing() as (mesh, options):
            traced = self._trace(mesh, options, function, state, inputs, static)
            everywhere, (_, outputs) = self._place.split.sharding(), traced.out_info
            sent, returned = (_shapes(arrays, everywhere) for arrays in (inputs, outputs))
            own = _shapes(state, NamedSharding(mesh, _own(mesh)))
            weights = _shapes(self.weights, everywhere if mesh.size == 1 else None)
            pieces = cut(traced.jaxpr, weights, own, sent, [*own, *returned])
            structure = jax.tree.structure(traced.out_info)
            between = options | hasty_options(self._place.platform) if hasty else options
            return Piecewise(function.__name__, pieces, structure, mesh, options, between)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[tuple[Mesh, dict[str, Any]]]:
        mesh = self._place.split.mesh
        assert isinstance(mesh, Mesh)
        choices = self._choices.result() if self._choices else None  # Tuning may be under way.
        tuned = choices.compiler_options if choices else {}
        with (
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
            jax.enable_x64(False),
            choosing(choices),
        ):
            yield mesh, {**compiler_options(self._place.platform), **tuned}

    def _trace(
        self,
        mesh: Mesh,
        options: dict[str, Any],
        function: Callable[..., Any],
        state: State | None,
        inputs: tuple[PyTree, ...],
        static: dict[str, Any],
    ) -> jax.stages.Traced:
        specs = tuple(w.sharding.spec for w in self.weights) if mesh.size > 1 else ()
        return _jit(function, mesh, tuple(options.items())).trace(
            (self._structure, specs), tuple(static.items()), self.weights, state, *inputs
        )


def _shapes(arrays: PyTree, sharding: NamedSharding | None) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            array.shape,
            jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True),
            sharding=sharding or array.sharding,
        )
        for array in jax.tree.leaves(arrays)
    ]


def _own(mesh: Mesh) -> P:
    return P(mesh.axis_names) if mesh.size > 1 else P()


@functools.cache
def _jit(function: Callable[..., Any], mesh: Mesh, options: Any) -> Any:
    """On several devices, each runs `function` on its own parts of the weights, and its own state.

    Nothing else looks into that state, so it needs no layout: a leading axis counts the devices.
    With several replicas, inputs and outputs have a leading axis that counts those.
    """
    own = _own(mesh)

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
