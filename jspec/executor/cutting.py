"""Cuts a traced program at its layers, so that equal layers can be compiled once.

XLA inlines every call, and so compiles each layer anew. A scan over stacked layers would avoid
that, but slices their weights and caches, which copies them. Here the calls and loops around the
layers are opened instead, and all that lies between two layers becomes one piece:

    begin   loop( propose, embed   layer   layer   ...   layer   norm   accept   commit )   end

Accepting is a piece of its own. With its branch for every option it takes longest to compile, and
programs that differ only in how much they prefill find it in the compile cache.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array

from jspec.models import LAYER_CALLS
from jspec.sharding import DATA

Jaxpr = Any  # Open or closed.
JaxprEqn = Any  # JAX types its values as abstract ones, which have no shape.


@dataclass(eq=False)
class Value:
    """An array of the program, with its shape on one device."""

    shape: tuple[int, ...]
    dtype: Any
    whole: jax.ShapeDtypeStruct | None = None
    """How it lies on the mesh, if it is one of the program's arguments or results."""
    constant: Any = None

    @classmethod
    def like(cls, array: Any) -> "Value":
        return cls(array.shape, array.dtype)


class Operation(NamedTuple):
    function: Callable[..., Sequence[Array]]
    inputs: list[Value]
    outputs: list[Value]
    layer: Jaxpr | None = None
    """If it is a call of a layer. Equal layers have the same one."""
    has_effects: bool = False
    accepts: bool = False


class Piece(NamedTuple):
    """Operations that are compiled together."""

    operations: list[Operation]
    inputs: list[Value]
    outputs: list[Value]
    spent: set[Value]
    """The inputs that nothing reads afterwards, whose memory the outputs may take."""

    @property
    def layer(self) -> Jaxpr | None:
        return self.operations[0].layer


class Loop(NamedTuple):
    """The host runs it. Its `outputs` hold the `inputs`, and then the `results` of each turn.

    The first of them says whether to take another turn.
    """

    inputs: list[Value]
    outputs: list[Value]
    body: list[Any]
    results: list[Value]


class Cut(NamedTuple):
    arguments: list[Value]
    steps: list[Piece | Loop]
    results: list[Value]


def cut(
    jaxpr: Jaxpr,
    weights: list[jax.ShapeDtypeStruct],
    state: list[jax.ShapeDtypeStruct],
    inputs: list[jax.ShapeDtypeStruct],
    results: list[jax.ShapeDtypeStruct],
) -> Cut:
    """The state is donated. `jaxpr` takes the first three lists, end to end."""
    mesh = weights[0].sharding.mesh
    held, donated, sent, wanted = (
        [Value(like.shape, like.dtype, like) for like in part]
        for part in (weights, state, inputs, results)
    )
    opener = _Opener(mesh.shape[DATA] > 1)
    steps: list[Any] = [_copy(value) for value in sent]  # Or every layer would upload them again.
    found = opener.open(steps, jaxpr, [*held, *donated, *(step.outputs[0] for step in steps)])
    if mesh.size > 1:
        steps += map(_copy, found, wanted)
        found = wanted
    return Cut([*held, *donated, *sent], *_join(steps, donated, found)[:2])


class _Opener:
    """Lists a jaxpr's operations, with those of every call and loop that holds a layer."""

    def __init__(self, has_replicas: bool) -> None:
        self._has_replicas = has_replicas
        self._holds_layers: Callable[[Jaxpr], bool] = functools.cache(
            lambda jaxpr: any(_is_layer(e) or self._opens(e) for e in jaxpr.eqns)
        )
        self._openers = {
            "jit": self._call,
            "shard_map": self._call,
            "while": self._while,
            "scan": self._scan,
        }

    def open(self, steps: list[Any], jaxpr: Jaxpr, arguments: list[Value]) -> list[Value]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = Value(var.aval.shape, var.aval.dtype, constant=constant)

        def read(var: Any) -> Value:
            if isinstance(var, Literal):
                return replace(Value.like(var.aval), constant=var.val)
            return values[var]

        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if self._opens(eqn):
                outputs = self._openers[eqn.primitive.name](steps, eqn, inputs)
            else:
                outputs, layer = _outputs(eqn), eqn.params["jaxpr"] if _is_layer(eqn) else None
                function = functools.partial(_bind, eqn)
                accepts = str(eqn.source_info.name_stack).split("/")[0] == "accept"
                steps.append(
                    Operation(function, inputs, outputs, layer, bool(eqn.effects), accepts)
                )
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _opens(self, eqn: JaxprEqn) -> bool:
        known = eqn.primitive.name in self._openers and not eqn.params.get("reverse")
        known &= eqn.params.get("length") != 0
        return known and any(map(self._holds_layers, jaxprs_in_params(eqn.params)))

    def _call(self, steps: list[Any], eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        return self.open(steps, eqn.params["jaxpr"], inputs)

    def _while(self, steps: list[Any], eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Replicas take each turn together, as they do anyway when they share experts."""
        body, first = eqn.params["body_jaxpr"], len(inputs) - len(eqn.outvars)
        split = first - (len(body.in_avals) - len(eqn.outvars))

        def test(steps: list[Any], carry: list[Value]) -> Value:
            [wanted] = self.open(steps, eqn.params["cond_jaxpr"], [*inputs[:split], *carry])
            return _apply(steps, _in_any_replica, wanted, wanted) if self._has_replicas else wanted

        def turn(steps: list[Any], carry: list[Value]) -> list[Value]:
            return self.open(steps, body, [*inputs[split:first], *carry])

        return _loop(steps, inputs[first:], _outputs(eqn), test, turn)

    def _scan(self, steps: list[Any], eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """As a loop that carries an index and the stacked outputs too."""
        body, length, outputs = eqn.params["jaxpr"], eqn.params["length"], _outputs(eqn)
        carried = sum(
            v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True)
        )
        whole = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
        index, fixed = Value((), jnp.dtype("int32")), inputs[: whole - carried]

        def test(steps: list[Any], carry: list[Value]) -> Value:
            return _apply(steps, lambda i: i < length, Value((), jnp.dtype(bool)), carry[0])

        def turn(steps: list[Any], carry: list[Value]) -> list[Value]:
            i, *carry = carry
            xs = [
                _apply(steps, lambda x, i: jnp.asarray(x)[i], like, x, i)
                for x, like in zip(inputs[whole:], body.in_avals[whole:], strict=True)
            ]
            found = self.open(steps, body, [*fixed, *carry[:carried], *xs])
            stacked = [
                _apply(steps, lambda ys, y, i: ys.at[i].set(y), ys, ys, y, i)
                for ys, y in zip(carry[carried:], found[carried:], strict=True)
            ]
            return [_apply(steps, lambda i: i + 1, i, i), *found[:carried], *stacked]

        start, *blanks = (
            _apply(steps, functools.partial(jnp.zeros, like.shape, like.dtype), like)
            for like in (index, *outputs[carried:])
        )
        first = [start, *inputs[len(fixed) : whole], *blanks]
        return _loop(steps, first, [index, *outputs], test, turn)[1:]


def _loop(
    steps: list[Any],
    first: list[Value],
    carry: list[Value],
    test: Callable[[list[Any], list[Value]], Value],
    turn: Callable[[list[Any], list[Value]], list[Value]],
) -> list[Value]:
    """The test ends the piece before the loop and the body's last, and so needs none of its own."""
    body: list[Any] = []
    begins, last = test(steps, first), turn(body, carry)
    results = [test(body, last), *last]
    steps.append(Loop([begins, *first], [Value.like(begins), *carry], body, results))
    return carry


def _join(
    steps: list[Any], donated: list[Value], results: list[Value]
) -> tuple[list[Piece | Loop], list[Value], set[Value]]:
    """Going backwards, drop what nothing reads, and join the operations between layers and loops.

    Also returns the results, and the values that the steps take from outside.
    """
    own = {*donated, *(value for step in steps for value in step.outputs)}
    joined: list[Piece | Loop] = []
    gathered: list[Operation] = []
    needed: set[Value] = set()  # By all that follows the gathered operations.
    live: set[Value] = set()  # By those too.

    def gather(operation: Operation) -> None:
        gathered.append(operation)
        live.difference_update(operation.outputs)
        live.update(operation.inputs)

    def finish_piece() -> None:
        if gathered:
            joined.append(_piece(gathered[::-1], needed, own))
        gathered.clear()
        needed.clear()
        needed.update(live)

    def hand_over(values: list[Value]) -> list[Value]:
        """Whoever takes these may overwrite them, so any that is not ours to give is copied."""
        copies = {}
        for index, value in enumerate(values):
            if value not in own or value in live:
                copies[index] = _copy(value)
            live.update(copies[index].outputs if index in copies else [value])
        finish_piece()
        for copy in copies.values():
            gather(copy)
        return [copies[i].outputs[0] if i in copies else v for i, v in enumerate(values)]

    results = hand_over(results)
    for step in reversed(steps):
        if isinstance(step, Loop):
            finish_piece()
            body, last, outside = _join(step.body, step.outputs, step.results)
            live.update(outside)
            live.difference_update(step.outputs)
            joined.append(Loop(hand_over(step.inputs), step.outputs, body, last))
        elif step.has_effects or not live.isdisjoint(step.outputs):
            if step.layer is not None or (gathered and gathered[-1].accepts != step.accepts):
                finish_piece()
            gather(step)
            if step.layer is not None:
                finish_piece()
    finish_piece()
    return joined[::-1], results, live


def _piece(operations: list[Operation], needed: set[Value], own: set[Value]) -> Piece:
    """Inputs and outputs keep their order, which is how JAX pairs a cache with its update."""
    made = dict.fromkeys(value for operation in operations for value in operation.outputs)
    read = [value for operation in operations for value in operation.inputs]
    if operations[0].layer is not None:  # Every call has the same signature, whatever is needed.
        spent = {value for value in read if read.count(value) == 1}
        return Piece(operations, read, list(made), spent & own - needed)
    inputs = [v for v in dict.fromkeys(read) if v not in made and v.constant is None]
    return Piece(operations, inputs, [v for v in made if v in needed], {*inputs} & own - needed)


def pieces_of(steps: Iterable[Piece | Loop]) -> Iterable[Piece]:
    for step in steps:
        yield from pieces_of(step.body) if isinstance(step, Loop) else [step]


def _is_layer(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] in LAYER_CALLS


def _outputs(eqn: JaxprEqn) -> list[Value]:
    return [Value.like(var.aval) for var in eqn.outvars]


def _bind(eqn: JaxprEqn, *inputs: Array) -> Sequence[Array]:
    with eqn.ctx.manager:
        found = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return found if eqn.primitive.multiple_results else [found]


def _apply(steps: list[Any], function: Callable[..., Array], like: Any, *inputs: Value) -> Value:
    output = Value.like(like)
    steps.append(Operation(lambda *arrays: [function(*arrays)], list(inputs), [output]))
    return output


def _copy(value: Value, into: Value | None = None) -> Operation:
    """A result of a compiled piece always has memory of its own."""
    return Operation(lambda x: [jnp.asarray(x, value.dtype)], [value], [into or Value.like(value)])


def _in_any_replica(flag: Array) -> Array:
    return lax.psum(flag.astype(jnp.int32), DATA) > 0
