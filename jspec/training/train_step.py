"""The compiled steps of training, over all of the target's devices.

Each device takes rows of its own. Values and the optimiser's state are divided among them, and the
values are gathered for each step.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.learning.objectives import Lesson, Outcome, optimiser, run_rounds
from jspec.training.student import Student, Values

_ROWS = "rows"
_WARM_UP = 0.04  # Of the steps.


class Progress(NamedTuple):
    """All that a checkpoint holds."""

    values: Values
    optimiser: PyTree


class Learner:
    def __init__(
        self, student: Student, frozen: Values, devices: Sequence[Any], rate: float, steps: int
    ) -> None:
        self._student, self._mesh = student, Mesh(np.array(devices), (_ROWS,))
        self._frozen = jax.device_put(frozen, NamedSharding(self._mesh, P()))
        warm_up = int(_WARM_UP * steps)
        schedule = optax.warmup_cosine_decay_schedule(rate / (warm_up + 1), rate, warm_up, steps)
        self._optimiser = optimiser(schedule)

        shapes = {n: jax.ShapeDtypeStruct(s, np.float32) for n, s in student.shapes.items()}
        self.abstract = jax.tree.map(self._divided, jax.eval_shape(self._begin, shapes))
        layout = jax.tree.map(lambda like: like.sharding, self.abstract)
        self.begin = jax.jit(self._begin, out_shardings=layout)
        self._learn = jax.jit(self._step, donate_argnums=0, out_shardings=(layout, None))
        self._guess = jax.jit(self._rounds)

    def learn(
        self, progress: Progress, lessons: list[Lesson], anchors: Int[np.ndarray, "rows rounds"]
    ) -> tuple[Progress, float]:
        progress, loss = self._learn(progress, self._frozen, *self._placed(lessons, anchors))
        return progress, float(loss)

    def guess(
        self, progress: Progress, lessons: list[Lesson], anchors: Int[np.ndarray, "rows rounds"]
    ) -> Bool[np.ndarray, "rows drafts rounds"]:
        return np.asarray(
            self._guess(progress.values, self._frozen, *self._placed(lessons, anchors))
        )

    def _begin(self, values: Values) -> Progress:
        return Progress(values, self._optimiser.init(values))

    def _divided(self, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = P(_ROWS) if like.ndim and like.shape[0] % self._mesh.size == 0 else P()
        return like.update(sharding=NamedSharding(self._mesh, spec))

    def _placed(self, lessons: list[Lesson], anchors: np.ndarray) -> PyTree:
        stacked = jax.tree.map(lambda *each: np.stack(each), *lessons)
        return jax.device_put((stacked, anchors), NamedSharding(self._mesh, P(_ROWS)))

    def _step(
        self, progress: Progress, frozen: Values, *batch: PyTree
    ) -> tuple[Progress, Float[Array, ""]]:
        def on_each(values: Values, frozen: Values, *batch: PyTree) -> PyTree:
            def add(total: PyTree, row: PyTree) -> tuple[PyTree, None]:
                own = jax.value_and_grad(lambda v: self._run(v, frozen, row).loss)(values)
                return jax.tree.map(jnp.add, total, own), None

            zeros = optax.tree.zeros_like((0.0, values), dtype=jnp.float32)
            total, _ = lax.scan(add, zeros, batch)
            return lax.pmean(optax.tree.scale(1 / len(batch[1]), total), _ROWS)

        values, state = progress
        loss, gradients = self._by_rows(on_each, P(), values, frozen, *batch)
        updates, state = self._optimiser.update(gradients, state)
        return Progress(optax.apply_updates(values, updates), state), loss

    def _rounds(self, values: Values, frozen: Values, *batch: PyTree) -> Array:
        def on_each(values: Values, frozen: Values, *batch: PyTree) -> Array:
            return lax.map(functools.partial(self._run, values, frozen), batch).right

        return self._by_rows(on_each, P(_ROWS), values, frozen, *batch)

    def _by_rows(self, function: Any, result: P, values: Values, *rest: PyTree) -> PyTree:
        specs = P(), P(), P(_ROWS), P(_ROWS)
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=result, check_vma=False
        )(optax.tree.cast(values, self._student.dtype), *rest)

    def _run(self, values: Values, frozen: Values, row: tuple[Lesson, Array]) -> Outcome:
        return run_rounds(*self._student.holding(values | frozen), *row, self._student.drafts)
