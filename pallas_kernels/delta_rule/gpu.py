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

from jspec.pallas_kernels.delta_rule.chunk import DeltaInputs, run_chunk
from jspec.pallas_kernels.delta_rule.operands import DeltaWeights, Paths, Recurrence, Spans, unit
from jspec.pallas_kernels.masked import Ref, lanes, load, store
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage, to_storage

_CHUNK = 16  # The shortest side of a product. In a longer chunk, each token costs more arithmetic.


class Tiles(NamedTuple):
    band: int
    """Of a head's values."""
    warps: int


@functools.partial(jax.jit, static_argnames=("dtype", "tiles", "interpret"))
def run(
    qkvz: Float[Array, "rows width channels+heads*value_dim"],
    ba: Float[Array, "rows width 2*heads"],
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
    (heads, _, value_dim), ring = state.shape[1:], recent.shape[1]
    rewind = weights.rewind(cache)
    tokens = rewind + width

    def launch(kernel: Callable[..., None], name: str, warps: int = 8, **options: Any) -> Any:
        params = triton.CompilerParams(num_warps=warps, num_stages=1)
        return pl.pallas_call(
            kernel, compiler_params=params, interpret=interpret, name=name, **options
        )

    def like(array: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(array.shape, array.dtype)

    windows, sound = launch(
        _gather,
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
            ShapeDtypeStruct((rows, width, heads, value_dim), dtype),
        ],
        input_output_aliases={0: 0, 1: 1},
    )(settled, recent, outputs, qkvz, windows, sound, weights, spans)
    return gated.reshape(rows, width, -1), Recurrence(
        state, settled, recent, windows if paths else None
    )


def _gather(
    qkvz_ref: Ref, ba_ref: Ref, recent_ref: Ref, spans: Ref, windows_ref: Ref, sound_ref: Ref
) -> None:
    row, index, width = pl.program_id(0), pl.program_id(1), qkvz_ref.shape[1]
    ring, key_heads, inputs = recent_ref.shape[1:]
    group = ba_ref.shape[2] // 2 // key_heads
    channels, key_head = inputs - 2 * group, lanes(key_heads)[:, None]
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
            (ba_ref, 0, group, channels),
            (ba_ref, key_heads * group, group, channels + group),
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
    group, taps = heads // key_heads, weights.convolution.shape[1]
    key_head, member, channels = lax.div(head, group), lax.rem(head, group), inputs - 2 * group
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
            return jnp.where(inside, weights.activation(total), 0)

        columns = channels + member, channels + group + member
        gates = (load(windows_ref, row, convolves[-1], key_head, i) for i in columns)
        b, a = (from_storage(gate).astype(jnp.float32) for gate in gates)
        rates = jnp.exp(weights.log_rates[head]) * jax.nn.softplus(a + weights.rate_biases[head])
        live = spans.starts[row] - rewind + tokens >= settled
        return DeltaInputs(
            unit(convolved(0, lines, key_dim)) * key_dim**-0.5,
            unit(convolved(key_dim, lines, key_dim)),
            convolved(2 * key_dim + member * value_dim, band, value_dim),
            jnp.where(live, -rates, 0),
            jnp.where(live, jax.nn.sigmoid(b), 0),
        )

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
            own = own._replace(log_decays=jnp.cumsum(own.log_decays))
            outputs, ahead = run_chunk(states[1], own, jnp.minimum(length, _CHUNK), _solve)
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
        own = own._replace(log_decays=jnp.where(follows, own.log_decays[None], 0).sum(1))
        outputs, _ = run_chunk(state, own, jnp.int32(0), _solve, follows)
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
    row, offset, (heads, value_dim) = pl.program_id(0), pl.program_id(1), gated_ref.shape[2:]
    ring, key_heads, inputs = recent_ref.shape[1:]
    head, column = lanes(heads)[:, None], lanes(value_dim)[None]
    real, position = offset < spans.counts[row], spans.starts[row] + offset
    slot, end = spans.slots[row], spans.ends[row]

    outputs = load(outputs_ref, row, rewind + offset, head, column, where=real)
    outputs *= lax.rsqrt((outputs * outputs).sum(1, keepdims=True) / value_dim + weights.eps)
    z = load(qkvz_ref, row, offset, weights.convolution.shape[0] + head * value_dim + column)
    gated = outputs * load(weights.gains, column).astype(jnp.float32) * jax.nn.silu(z)
    gated = jnp.where(real, jnp.where(sound_ref[row, ring + offset] > 0, gated, jnp.nan), 0)
    store(gated_ref, row, offset, head, column, values=gated)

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
