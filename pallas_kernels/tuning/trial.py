"""Checks and times the candidates of one problem on one device."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from jspec.pallas_kernels.backend import Device, compiler_options
from jspec.pallas_kernels.tuning.problem import XLA, Problem

Clock = Callable[[], float]
# In a model, a whole pass lies between two reads of an array. So on a GPU, calls take turns over
# copies of their inputs, which together are larger than its cache.
_CACHE_BYTES, _MOST_COPIES = 2**27, 8
_RUN_SECONDS, _MOST_TURNS, _RUNS = 0.005, 64, 3
_FLOAT32_TOLERANCE = 1e-4


class Unfit(Exception):
    """A candidate is wrong, or needs more memory than it may take."""


class Trial:
    """Its arrays and a candidate's together stay within `memory` bytes."""

    def __init__(self, problem: Problem[Any], device: Device, memory: int) -> None:
        self._problem, self._platform, self._room = problem, device.platform, memory
        self._mesh = Mesh(np.array([device]), ("device",))
        self._sharding = NamedSharding(self._mesh, PartitionSpec())
        inputs = jax.eval_shape(self._example)
        results = jax.eval_shape(self._reference, inputs)
        wanted = math.ceil(_CACHE_BYTES / _size(inputs)) if self._platform == "gpu" else 1
        copies = min(wanted, _MOST_COPIES, max(memory // (2 * _size((inputs, results))), 1))
        self._shapes = [inputs] * copies, results
        self._arrays: tuple[PyTree, ...] = ()

    def compile_inputs(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The programs that `make_inputs` takes."""
        (inputs, *others), _ = self._shapes
        example = self._compile(self._example, held=others)
        return example, self._compile(self._reference, inputs, held=others)

    def compile(self, candidate: Any) -> jax.stages.Compiled:
        """The program that `time` takes. Compiling touches no array, so any thread may do it."""
        repeat = functools.partial(_repeat, functools.partial(self._problem.run, candidate))
        return self._compile(repeat, *self._shapes, np.int32(0))

    def make_inputs(self, example: jax.stages.Compiled, reference: jax.stages.Compiled) -> None:
        copies = [example() for _ in self._shapes[0]]
        self._arrays = copies, reference(copies[0])

    def free(self) -> None:
        self._arrays = ()

    def time(self, program: jax.stages.Compiled, clock: Clock = time.perf_counter) -> float:
        """Seconds for each call, from the least disturbed of a few runs."""

        def run(turns: int) -> float:
            began = clock()
            error, _ = jax.device_get(program(*self._arrays, np.int32(turns)))
            if not error <= 1:
                raise Unfit(f"Its error is {error:.3g} times what rounding would explain.")
            return max(clock() - began, 1e-9)

        run(1)  # This one loads the program.
        turns = min(math.ceil(_RUN_SECONDS / run(1)), _MOST_TURNS)
        return min(run(turns) for _ in range(_RUNS)) / (turns * len(self._shapes[0]))

    def _example(self) -> PyTree:
        return self._problem.example(jax.random.key(0, impl="rbg"))

    def _reference(self, inputs: PyTree) -> PyTree:
        return self._problem.run(XLA, *inputs)

    def _compile(
        self, function: Callable[..., Any], *arguments: PyTree, held: PyTree = ()
    ) -> jax.stages.Compiled:
        """`held` is what else is on the device while it runs."""
        options = compiler_options(self._platform)
        if self._platform == "gpu":  # Or XLA would wait for the other hosts to compile it too.
            options["xla_gpu_shard_autotuning"] = False
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding), arguments
        )
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh), jax.enable_x64(False):
            program = jax.jit(function, out_shardings=self._sharding, compiler_options=options)
            compiled = program.lower(*arguments).compile()
        used: Any = compiled.memory_analysis()
        needed = _size((held, arguments)) + used.output_size_in_bytes + used.temp_size_in_bytes
        if needed > self._room:
            raise Unfit(f"It needs {needed / 2**20:,.0f} MiB, of {self._room / 2**20:,.0f}.")
        return compiled


def _repeat(
    run: Callable[..., PyTree], copies: list[PyTree], expected: PyTree, turns: Int[Array, ""]
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """Their `error_of`, after running on each copy so many times within one program."""

    def turn(_: Array, carried: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        # Tied to a count that is returned, the calls can be neither hoisted nor dropped.
        inputs, count = lax.optimization_barrier((copies, carried[1]))
        return [run(*own) for own in inputs], count + 1

    blank = [jax.tree.map(jnp.zeros_like, expected)] * len(copies)
    results, count = lax.fori_loop(0, turns, turn, (blank, jnp.int32(0)))
    return error_of(results, [expected] * len(copies), copies), count


def error_of(results: PyTree, expected: PyTree, inputs: PyTree) -> Float[Array, ""]:
    """The largest difference, where 1 is the most that rounding would explain.

    That is two units in the last place of an array's largest value, in the narrowest float among
    it and the inputs. Integers have to be equal.
    """

    def of_array(result: Array, wanted: Array) -> Array:
        if not _is_float(wanted):
            return jnp.where((result == wanted).all(), 0, jnp.inf)
        floats = filter(_is_float, jax.tree.leaves((inputs, wanted)))
        share = max(_FLOAT32_TOLERANCE, *(2 * float(jnp.finfo(x.dtype).eps) for x in floats))
        result, wanted = result.astype(jnp.float32), wanted.astype(jnp.float32)
        gaps = jnp.where(result == wanted, 0, jnp.abs(result - wanted))
        largest = jnp.abs(wanted).max(where=jnp.isfinite(wanted), initial=1e-30)
        return jnp.where(jnp.isnan(gaps), jnp.inf, gaps).max() / (share * largest)

    return jnp.stack(jax.tree.leaves(jax.tree.map(of_array, results, expected))).max()


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _size(arrays: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
