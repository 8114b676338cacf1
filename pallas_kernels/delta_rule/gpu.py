"""The delta rule for NVIDIA GPUs, on Pallas's Triton backend, in three launches.

1. A program for each position lays its inputs in a window: a row's own, after those before it.
2. A program holds one band of one head's state in registers, and takes it through all the rows of
   one slot, convolving them a chunk at a time. The state is read once and written once, in place.
3. A program for each position norms and gates its output, and copies its inputs to the ring.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.pallas_kernels.delta_rule.chunk import Algebra, DeltaInputs, run_chunk
from jspec.pallas_kernels.delta_rule.operands import DeltaWeights, Paths, Recurrence, Spans
from jspec.pallas_kernels.delta_rule.rules import KimiRule, Rule
from jspec.pallas_kernels.masked import Ref, lanes, load, store
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage, to_storage

_CHUNK = 16  # The shortest side of a product. In a longer chunk, each token costs more arithmetic.
_REACH = 60  # The exponential of this, or of its negative, leaves float32 room to spare.


class Tiles(NamedTuple):
    band: int
    """Of a head's values."""
    warps: int


def fits(rule: Rule, paths: Paths | None) -> bool:
    """A decay for each channel must be within the reach of `_overlaps`, over a whole chunk.

    With such decays, a tree that is larger than a chunk would take minutes to compile.
    """
    if not isinstance(rule, KimiRule):
        return True
    bounded = rule.floor is not None and 0 <= -rule.floor * _CHUNK <= 2 * _REACH
    return bounded and (paths is None or paths.taps.shape[1] <= _CHUNK)


@functools.partial(jax.jit, static_argnames=("dtype", "tiles", "interpret"))
def run(
    qkvz: Float[Array, "rows width channels+heads*value_dim"],
    ba: Float[Array, "rows width gates"],
    weights: DeltaWeights,
    cache: Recurrence,
    spans: Spans,
    paths: Paths | None = None,
    *,
    dtype: DTypeLike,
    tiles: Tiles,
    interpret: bool,
) -> tuple[Float[Array, "rows width heads*value_dim"], Recurrence]:
    (rows, width), (state, settled, recent, _) = qkvz.shape[:2], cache
    (heads, key_dim, value_dim), (ring, key_heads) = state.shape[1:], recent.shape[1:3]
    rewind, size = weights.rewind(cache), weights.gains.shape[1]
    tokens, by_norm = rewind + width, (heads * value_dim // size, size)

    def launch(kernel: Callable[..., None], name: str, warps: int = 8, **options: Any) -> Any:
        params = triton.CompilerParams(num_warps=warps, num_stages=1)
        return pl.pallas_call(
            kernel, compiler_params=params, interpret=interpret, name=name, **options
        )

    def like(array: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(array.shape, array.dtype)

    windows, sound = launch(
        functools.partial(_gather, gates=weights.rule.gate_sizes(heads // key_heads, key_dim)),
        "delta_inputs",
        grid=(rows, ring + width),
        out_shape=[
            ShapeDtypeStruct((rows, ring + width, *recent.shape[2:]), recent.dtype),
            ShapeDtypeStruct((rows, ring + width), jnp.int32),
        ],
    )(qkvz, ba, recent, spans)

    # A slot's first row runs all of its rows.
    together = (spans.slots[:, None] == spans.slots[None]) & (spans.counts > 0)[None]
    runs = jnp.where(together.argmax(1) == jnp.arange(rows), together.sum(1), 0)
    outputs, state = launch(
        functools.partial(_recur, rewind=rewind, band_size=tiles.band),
        "delta_rule",
        warps=tiles.warps,
        grid=(rows, heads, pl.cdiv(value_dim, tiles.band)),
        out_shape=[ShapeDtypeStruct((rows, tokens, heads, value_dim), jnp.float32), like(state)],
        input_output_aliases={0: 1},
    )(state, settled, windows, weights, spans, runs, jax.tree.map(jnp.int32, paths))

    settled, recent, gated = launch(
        functools.partial(_finish, rewind=rewind, trailing=0 if paths else rewind),
        "delta_outputs",
        grid=(rows, width),
        out_shape=[
            like(settled),
            like(recent),
            ShapeDtypeStruct((rows, width, *by_norm), dtype),
        ],
        input_output_aliases={0: 0, 1: 1},
    )(
        settled,
        recent,
        outputs.reshape(rows, tokens, *by_norm),
        qkvz,
        windows,
        sound,
        weights,
        spans,
    )
    return gated.reshape(rows, width, -1), Recurrence(
        state, settled, recent, windows if paths else None
    )


def _gather(
    qkvz_ref: Ref,
    ba_ref: Ref,
    recent_ref: Ref,
    spans: Ref,
    windows_ref: Ref,
    sound_ref: Ref,
    *,
    gates: tuple[int, int],
) -> None:
    row, index, width = pl.program_id(0), pl.program_id(1), qkvz_ref.shape[1]
    ring, key_heads, inputs = recent_ref.shape[1:]
    (b_size, a_size), channels, key_head = gates, inputs - sum(gates), lanes(key_heads)[:, None]
    count, offset = spans.counts[row], index - ring
    position = spans.starts[row] + offset

    @pl.when((count > 0) & (position < spans.firsts[row]))
    def _from_the_ring() -> None:
        place = spans.slots[row], lax.rem(jnp.maximum(position, 0), ring)
        stored = load(recent_ref, *place, key_head, lanes(inputs)[None], where=position >= 0)
        store(windows_ref, row, index, key_head, lanes(inputs)[None], values=stored)

    @pl.when((count > 0) & (position >= spans.firsts[row]))
    def _from_this_row_or_one_above() -> None:
        token = lax.div(row * width + offset, width), lax.rem(row * width + offset, width)
        parts = [  # An array, the part's start in it, its size, and its start in a window.
            (qkvz_ref, 0, channels, 0),
            *[(ba_ref, 0, b_size, channels)] * bool(b_size),
            (ba_ref, key_heads * b_size, a_size, channels + b_size),
        ]
        loaded, faults = [], jnp.int32(0)
        for ref, source, size, start in parts:
            column = lanes(size)[None]
            inside = (key_head < key_heads) & (column < size)
            values = load(ref, *token, source + key_head * size + column, where=inside)
            values = to_storage(values, windows_ref.dtype)
            faults += (~jnp.isfinite(from_storage(values).astype(jnp.float32))).sum()
            loaded.append((start + column, values, inside))
        sound_ref[row, index] = (faults == 0).astype(jnp.int32)
        # The chunk's products would spread a NaN to earlier positions, so it goes around them.
        for column, values, inside in loaded:
            values = jnp.where((faults == 0) & (offset < count), values, 0)
            store(windows_ref, row, index, key_head, column, values=values, where=inside)


def _recur(
    states_ref: Ref,
    settled_ref: Ref,
    windows_ref: Ref,
    weights: Ref,
    spans: Ref,
    runs_ref: Ref,
    paths: Ref | None,
    outputs_ref: Ref,
    new_states_ref: Ref,
    *,
    rewind: int,
    band_size: int,
) -> None:
    first, head = pl.program_id(0), pl.program_id(1)
    (heads, key_dim, value_dim), (key_heads, inputs) = states_ref.shape[1:], windows_ref.shape[2:]
    group, taps, rule = heads // key_heads, weights.convolution.shape[1], weights.rule
    key_head, member = lax.div(head, group), lax.rem(head, group)
    b_size, a_size = rule.gate_sizes(group, key_dim)
    channels = inputs - b_size - a_size
    algebra = Algebra(_solve if rule.corrects else None, _overlaps)
    lines = lanes(key_dim, _CHUNK)
    band = pl.program_id(2) * band_size + lanes(min(value_dim, band_size), _CHUNK)
    slot, continued = spans.slots[first], spans.starts[first] > 0

    def prepare(row: Array, convolves: list[Array], settled: Array) -> DeltaInputs:
        """For each tap, where the tokens' inputs are in the window. The last are their own."""
        tokens = convolves[-1] - taps + 1

        def convolved(start: Array | int, columns: Array, size: int) -> Array:
            inside, columns = columns[None] < size, start + columns[None]
            total = jnp.zeros((len(tokens), columns.size), jnp.float32)
            for tap, sources in enumerate(convolves):
                x = load(windows_ref, row, sources[:, None], key_head, columns, where=inside)
                kernel = load(weights.convolution, key_head * channels + columns, tap, where=inside)
                total += from_storage(x).astype(jnp.float32) * kernel.astype(jnp.float32)
            if weights.offsets is not None:
                offsets = load(weights.offsets, key_head * channels + columns, where=inside)
                total += offsets.astype(jnp.float32)
            return jnp.where(inside, weights.activation(total), 0)

        def gate(columns: Array) -> Array:
            stored = load(windows_ref, row, convolves[-1][:, None], key_head, channels + columns)
            return from_storage(stored).astype(jnp.float32)

        # Lanes past a head's last channel read another's gate, but have no key to decay.
        count, own = (key_dim, lines[None]) if rule.by_channel else (1, lanes(1)[None])
        a = gate(b_size + member * count + own) + load(weights.rate_biases, head * count + own)
        b = gate(member + lanes(1)[None]) if rule.corrects else a
        live = (spans.starts[row] - rewind + tokens >= settled)[:, None]
        queries, keys = (convolved(start, lines, key_dim) for start in (0, key_dim))
        queries, keys = rule.scaled(queries, keys, key_dim)
        return DeltaInputs(
            queries,
            keys,
            convolved(2 * key_dim + member * value_dim, band, value_dim),
            jnp.where(live, rule.log_decays(a, weights.log_rates[head]), 0),
            jnp.where(live, rule.strengths(b), 0),
        )

    def advance(state: Array, own: DeltaInputs, kept: Array, *tree: Any) -> tuple[Array, Array]:
        outputs, state = run_chunk(state, own, kept, algebra, *tree)
        if weights.skips is not None:
            outputs += weights.skips[head] * own.values
        return outputs, state

    def run_row(row: Array, state: Array, settled: Array) -> Array:
        """The state moves on by `kept` tokens. A copy goes further, if any outputs are left."""
        kept, left = (spans.counts[row], rewind) if paths is None else (jnp.int32(rewind + 1), 0)
        chunks = pl.cdiv(kept, _CHUNK)
        further = (chunks * _CHUNK < kept + left).astype(jnp.int32) * pl.cdiv(left, _CHUNK)

        def step(index: Array, states: tuple[Array, Array]) -> tuple[Array, Array]:
            keeps = index < chunks
            start = jnp.where(keeps, index * _CHUNK, kept + (index - chunks) * _CHUNK)
            length, tokens = jnp.where(keeps, kept - start, _CHUNK), start + lanes(_CHUNK)
            own = prepare(row, [tokens + tap for tap in range(taps)], settled)
            own = own._replace(log_decays=jnp.cumsum(own.log_decays, 0))
            outputs, ahead = advance(states[1], own, jnp.minimum(length, _CHUNK))
            new = ((keeps | (tokens >= chunks * _CHUNK)) & (tokens < kept + left))[:, None]
            store(outputs_ref, row, tokens[:, None], head, band[None], values=outputs, where=new)
            return jnp.where(keeps, ahead, states[0]), ahead

        return lax.fori_loop(0, chunks + further, step, (state, state))[0]

    def run_nodes(paths: Ref, state: Array, settled: Array) -> None:
        """From the state after the anchor, which they leave as it is."""
        nodes, anchor = lanes(paths.taps.shape[1], _CHUNK), rewind + taps - 1
        convolves = [anchor + load(paths.taps, first, nodes, tap) for tap in range(taps)]
        own = prepare(first, convolves, settled)
        follows = load(paths.ancestors, first, nodes[:, None], nodes[None]) > 0
        if rule.by_channel:
            decayed = dot(follows.astype(jnp.float32), own.log_decays)
        else:
            decayed = jnp.where(follows, own.log_decays.sum(1)[None], 0).sum(1, keepdims=True)
        tree = follows, lambda: prepare(first, convolves, settled).queries
        outputs, _ = advance(state, own._replace(log_decays=decayed), jnp.int32(0), *tree)
        store(outputs_ref, first, rewind + 1 + nodes[:, None], head, band[None], values=outputs)

    @pl.when(runs_ref[first] > 0)
    def _() -> None:
        settled = settled_ref[slot] * continued
        step = functools.partial(run_row, settled=settled)
        state = load(states_ref, slot, head, lines[:, None], band[None], where=continued)
        state = lax.fori_loop(first, first + runs_ref[first], step, state)
        store(new_states_ref, slot, head, lines[:, None], band[None], values=state)
        if paths is not None:
            run_nodes(paths, state, settled)


def _finish(
    settled_ref: Ref,
    recent_ref: Ref,
    outputs_ref: Ref,
    qkvz_ref: Ref,
    windows_ref: Ref,
    sound_ref: Ref,
    weights: Ref,
    spans: Ref,
    new_settled_ref: Ref,
    new_recent_ref: Ref,
    gated_ref: Ref,
    *,
    rewind: int,
    trailing: int,
) -> None:
    row, offset, (norms, size) = pl.program_id(0), pl.program_id(1), gated_ref.shape[2:]
    ring, key_heads, inputs = recent_ref.shape[1:]
    part, column = lanes(norms)[:, None], lanes(size)[None]
    real, position = offset < spans.counts[row], spans.starts[row] + offset
    slot, end = spans.slots[row], spans.ends[row]

    def norm(x: Array) -> Array:
        x *= lax.rsqrt((x * x).sum(1, keepdims=True) / size + weights.eps)
        gains = load(weights.gains, part if weights.gains.shape[0] > 1 else 0, column)
        return x * gains.astype(jnp.float32)

    outputs = load(outputs_ref, row, rewind + offset, part, column, where=real)
    place = weights.convolution.shape[0] + part * size + column
    gated = weights.rule.finish(
        outputs, load(qkvz_ref, row, offset, place, where=column < size), norm
    )
    gated = jnp.where(real, jnp.where(sound_ref[row, ring + offset] > 0, gated, jnp.nan), 0)
    store(gated_ref, row, offset, part, column, values=gated)

    @pl.when(real & (position >= end - ring) & (position < end))
    def _keep_its_inputs() -> None:
        entry = lanes(key_heads)[:, None], lanes(inputs)[None]
        stored = load(windows_ref, row, ring + offset, *entry)
        store(new_recent_ref, slot, lax.rem(position, ring), *entry, values=stored)

    @pl.when(real & (position == end - 1))
    def _settle() -> None:
        settled = settled_ref[slot] * (spans.firsts[row] > 0)
        new_settled_ref[slot] = jnp.maximum(settled, end - trailing)


def _solve(lower: Array, right: Array) -> Array:
    """Invert diagonal blocks of doubling size. Unlike a power series, this loses no accuracy."""
    index = jnp.arange(len(lower))
    apart = index[:, None] ^ index[None]  # Its top bit is the size of the block that joins two.
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0))
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= dot(dot(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return dot(inverse, right)


def _overlaps(readers: Array, keys: Array, decayed: Array, follows: Array) -> Array:
    """The decay between two tokens is a factor for each, measured from the middle of its range."""
    apart = decayed - decayed.min(0, keepdims=True) / 2
    return jnp.where(follows, dot(readers * jnp.exp(apart), keys * jnp.exp(-apart), (1, 1)), 0)
