"""A program that the host runs piece by piece. Compiling it takes no longer for more layers.

It has the arguments and results of the whole program, and copies no weight and no cache. The price
is a launch for each layer, and a wait for the device in each turn of a loop.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, MutableMapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jspec.executor.cutting import Cut, Loop, Piece, Value, pieces_of

Options = dict[str, Any]
SharedPieces = MutableMapping[Hashable, jax.stages.Compiled]


class Piecewise:
    """Made by lowering. Like a lowered program, it can be called once it has been compiled.

    `options` are the compiler's for layers, and `between` for the other pieces.
    """

    def __init__(
        self, name: str, cut: Cut, structure: Any, mesh: Mesh, options: Options, between: Options
    ) -> None:
        self._cut, self._structure, self._mesh = cut, structure, mesh
        alike: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in pieces_of(cut.steps):
            alike[piece.layer or id(piece), *map(self._on_mesh, piece.inputs)].append(piece)
        self._options = [between if each[0].layer is None else options for each in alike.values()]
        self.pieces: list[Any] = [
            self._lower(name, each, own)
            for each, own in zip(alike.values(), self._options, strict=True)
        ]
        """The distinct ones: lowered, and later compiled."""
        self._numbers = {id(p): number for number, each in enumerate(alike.values()) for p in each}
        self._constants = {
            value: np.asarray(value.constant, value.dtype)
            for piece in pieces_of(cut.steps)
            for value in piece.inputs
            if value.constant is not None
        }

    def compile(self, shared: SharedPieces) -> "Piecewise":
        """It takes what pieces it can from `shared`, and adds the others."""
        for number, (piece, options) in enumerate(zip(self.pieces, self._options, strict=True)):
            text = piece.as_text()
            key = hashlib.sha256(text.encode()).digest(), piece.in_avals[0], *options.items()
            self.pieces[number] = shared.get(key) or piece.compile()
            # The text does not say which of the host's functions it calls.
            if "callback" not in text and "host_transfer" not in text:
                shared[key] = self.pieces[number]
        return self

    def __call__(self, *arguments: PyTree) -> PyTree:
        arrays = dict(zip(self._cut.arguments, jax.tree.leaves(arguments), strict=True))
        self._run(self._cut.steps, arrays := arrays | self._constants)
        return jax.tree.unflatten(self._structure, [arrays[value] for value in self._cut.results])

    def _run(self, steps: list[Piece | Loop], arrays: dict[Value, Any]) -> None:
        def move(sources: list[Value], targets: list[Value]) -> None:
            arrays.update(zip(targets, [arrays.pop(value) for value in sources], strict=True))

        for step in steps:
            if isinstance(step, Loop):
                move(step.inputs, step.outputs)
                while np.any(np.array(arrays[step.outputs[0]].addressable_data(0))):
                    self._run(step.body, arrays)
                    move(step.results, step.outputs)
            else:
                found = self.pieces[self._numbers[id(step)]](*map(arrays.__getitem__, step.inputs))
                for value in step.spent:
                    del arrays[value]
                arrays.update(zip(step.outputs, found, strict=True))

    def _lower(self, name: str, alike: list[Piece], options: Options) -> jax.stages.Lowered:
        operations, inputs, outputs, _ = piece = alike[0]
        taken, given = ([self._on_mesh(value) for value in part] for part in (inputs, outputs))

        def run(*arguments: Array) -> tuple[Array, ...]:
            arrays = {
                value: array[0] if self._is_stacked(value) else array
                for value, array in zip(inputs, arguments, strict=True)
            }
            for function, read, made, *_ in operations:
                found = function(*(arrays.get(value, value.constant) for value in read))
                arrays.update(zip(made, found, strict=True))
            return tuple(arrays[v][None] if self._is_stacked(v) else arrays[v] for v in outputs)

        program: Any = run
        if self._mesh.size > 1:
            ins, outs = (tuple(like.sharding.spec for like in part) for part in (taken, given))
            program = jax.shard_map(
                run, mesh=self._mesh, in_specs=ins, out_specs=outs, check_vma=False
            )
        program.__name__ = f"part_of_{name}" if piece.layer is None else "layer"
        room, donated = Counter(given), []
        for index, like in enumerate(taken):
            if room[like] and all(each.inputs[index] in each.spent for each in alike):
                room[like] -= 1
                donated.append(index)
        return jax.jit(
            program,
            donate_argnums=donated,
            keep_unused=True,  # So that equal texts take equal arguments.
            out_shardings=tuple(like.sharding for like in given),
            compiler_options=options,
        ).lower(*taken)

    def _is_stacked(self, value: Value) -> bool:
        """Between pieces, arrays are held as the state is: a leading axis counts the devices."""
        return self._mesh.size > 1 and value.whole is None and value.constant is None

    def _on_mesh(self, value: Value) -> jax.ShapeDtypeStruct:
        if value.whole is not None:
            return value.whole
        stacked = self._is_stacked(value)
        shape = (self._mesh.size, *value.shape) if stacked else value.shape
        sharding = NamedSharding(self._mesh, P(self._mesh.axis_names) if stacked else P())
        return jax.ShapeDtypeStruct(shape, value.dtype, sharding=sharding)
