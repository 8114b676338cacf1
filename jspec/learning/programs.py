"""The programs with which a drafter learns, on the engine's own mesh.

What it learns is held apart from the weights that draft: in float32, unfused, and divided among
the devices as those are. Each replica drafts on a row of its own, and their gradients are averaged.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, PyTree

from jspec.layers import Weight
from jspec.layers.fusion import declared_names
from jspec.learning.clips import Excerpt
from jspec.learning.objectives import Lesson, optimiser, run_rounds
from jspec.loader.weight_mapping import parameters
from jspec.methods.learned import FROZEN, training_dtype
from jspec.pallas_kernels import from_storage, to_storage
from jspec.plan import Plan
from jspec.plan.learning import learnt_parameters
from jspec.sharding import DATA

Values = dict[str, Any]
"""Arrays by parameter name."""

_OPTIMISER = optimiser(1.0)  # The rate is an argument of each step.


class Progress(NamedTuple):
    values: Values
    optimiser: PyTree


class Compiled(NamedTuple):
    begin: Callable[[Values], Progress]
    """From the weights that draft."""
    step: Callable[..., tuple[Progress, Float[Array, ""]]]
    """Also gives the loss. If that or a gradient is not finite, it gives NaN and learns nothing."""
    publish: Callable[[Values], Values]
    """The next weights to draft with."""


class Programs:
    def __init__(self, plan: Plan) -> None:
        assert plan.drafting.module is not None
        self._plan, self._mesh = plan, plan.place.split.mesh
        self._student: Any = plan.drafting.student
        self._learnt, own = learnt_parameters(self._student), parameters(plan.drafting.module)
        self.held = {n: w for n, w in own.items() if declared_names(n, w)[0] in self._learnt}
        """The plan's weights that learning replaces."""
        self.tables = [
            {name: weight for name, weight in weights.items() if name in FROZEN}
            for weights in (own, parameters(plan.target))
        ]
        """Those of the drafter and of the target that it only reads."""
        values = {n: w.get_value().update(dtype=np.float32) for n, w in self._learnt.items()}
        whole, state = plan.place.split.sharding(), jax.eval_shape(_OPTIMISER.init, values)
        state = optax.tree_map_params(
            _OPTIMISER,
            lambda _, like: like,
            state,
            values,
            transform_non_params=lambda count: count.update(sharding=whole),
        )
        self._progress = Progress(values, state)
        self.layout = _shardings(self._progress)

    def compile(self, states: jax.ShapeDtypeStruct) -> Compiled:
        """For a tape with these `states`."""
        sizes, replicas = self._plan.memory.learning, self._plan.config.data_parallel_size
        assert sizes is not None
        held, tables, progress = _shapes(self.held), list(map(_shapes, self.tables)), self._progress
        by_replica, whole = (NamedSharding(self._mesh, spec) for spec in (P(DATA), P()))
        sent = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((replicas, *a.shape), a.dtype, sharding=by_replica),
            Excerpt.blank(sizes),
        )
        rate = jax.ShapeDtypeStruct((), np.float32, sharding=whole)
        begin = jax.jit(self._begin, out_shardings=self.layout)
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self.layout, whole))
        publish = jax.jit(self._publish, out_shardings=_shardings(held))
        with jax.enable_x64(False):
            return Compiled(
                begin.lower(held).compile(),
                step.lower(progress, tables, states, sent, rate).compile(),
                publish.lower(progress.values).compile(),
            )

    def _begin(self, held: Values) -> Progress:
        def unfuse(held: Values) -> Values:
            values: Values = {}
            for name, weight in self.held.items():
                ends = list(itertools.accumulate(member.outputs for member in weight.members))
                parts = jnp.split(from_storage(held[name]).astype(jnp.float32), ends[:-1])
                values.update(zip(declared_names(name, weight), parts, strict=True))
            return values

        values = self._on_each(unfuse, (_specs(self.held),), _specs(self._learnt))(held)
        return Progress(values, _OPTIMISER.init(values))

    def _publish(self, values: Values) -> Values:
        def fuse(values: Values) -> Values:
            return {
                name: to_storage(
                    jnp.concatenate([values[n] for n in declared_names(name, weight)]),
                    weight.get_value().dtype,
                )
                for name, weight in self.held.items()
            }

        return self._on_each(fuse, (_specs(self._learnt),), _specs(self.held))(values)

    def _step(
        self, progress: Progress, tables: list[Values], states: Array, sent: Excerpt, rate: Array
    ) -> tuple[Progress, Float[Array, ""]]:
        own = P(self._mesh.axis_names)
        specs = _specs(self._learnt), list(map(_specs, self.tables)), own, P(DATA)
        losses = self._on_each(self._loss, specs, own)
        loss, gradients = jax.value_and_grad(
            lambda values: losses(values, tables, states, sent).mean()
        )(progress.values)
        updates, state = _OPTIMISER.update(gradients, progress.optimiser)
        new = Progress(optax.tree.add_scale(progress.values, rate, updates), state)
        is_finite = jnp.isfinite(loss + optax.tree.norm(gradients))
        return optax.tree.where(is_finite, new, progress), jnp.where(is_finite, loss, jnp.nan)

    def _loss(
        self, values: Values, tables: list[Values], states: Array, sent: Excerpt
    ) -> Float[Array, " 1"]:
        values = optax.tree.cast(values, training_dtype(self._plan.place))
        student = _holding(self._student, values | tables[0])
        target = _holding(self._plan.target, tables[1])
        if target.lm_head is not None:  # Kernels have no gradients.
            target.lm_head.place = replace(target.lm_head.place, kernels="reference")
        row, sources, anchors = jax.tree.map(lambda array: array[0], sent)
        places = states.reshape(-1, *states.shape[-2:]).at[sources]
        *taps, hidden = jnp.unstack(from_storage(places.get(mode="fill", fill_value=0)), axis=1)
        lesson, drafts = Lesson(row, tuple(taps), hidden), self._plan.settings.num_drafts
        return run_rounds(student, target, lesson, anchors, drafts).loss[None]

    def _on_each(self, function: Callable[..., Any], takes: Any, gives: Any) -> Any:
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=takes, out_specs=gives, check_vma=False
        )


def _holding(module: Any, values: Values) -> Any:
    module = nnx.clone(module)
    for name, weight in parameters(module).items():
        if name in values:
            weight.set_value(values[name])
    return module


def _shapes(weights: dict[str, Weight]) -> Values:
    return {name: weight.get_value() for name, weight in weights.items()}


def _shardings(likes: PyTree) -> PyTree:
    return jax.tree.map(lambda like: like.sharding, likes)


def _specs(weights: dict[str, Weight]) -> Values:
    return jax.tree.map(lambda like: like.sharding.spec, _shapes(weights))
