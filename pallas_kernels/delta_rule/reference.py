"""The delta rule in plain `jnp`: a loop over the rows in use, with the states updated in place."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jspec.pallas_kernels.delta_rule.chunk import Algebra, DeltaInputs, run_chunk
from jspec.pallas_kernels.delta_rule.operands import DeltaWeights, Paths, Recurrence, Spans
from jspec.pallas_kernels.precision import einsum
from jspec.pallas_kernels.storage import after, from_storage, to_storage


def run(
    qkvz: Float[Array, "rows width channels+heads*value_dim"],
    ba: Float[Array, "rows width gates"],
    weights: DeltaWeights,
    cache: Recurrence,
    spans: Spans,
    paths: Paths | None = None,
    *,
    dtype: DTypeLike,
) -> tuple[Float[Array, "rows width heads*value_dim"], Recurrence]:
    (rows, width), (ring, key_heads) = qkvz.shape[:2], cache.recent.shape[1:3]
    rewind, real = weights.rewind(cache), jnp.arange(width)[None] < spans.counts[:, None]
    qkv, z = jnp.split(qkvz, [len(weights.convolution)], -1)
    parts = qkv, *jnp.split(ba, [ba.shape[2] - len(weights.rate_biases)], -1)
    parts = tuple(part.reshape(rows, width, key_heads, -1) for part in parts if part.size)
    new = from_storage(to_storage(jnp.concatenate(parts, -1), cache.recent.dtype))
    # The chunk's products would spread a NaN to earlier positions, so it goes around them.
    sound = jnp.isfinite(new).all((2, 3))
    new = jnp.where((sound & real)[..., None, None], new, 0)
    inputs = jnp.concatenate([_earlier(new, spans, cache.recent), new], 1, dtype=jnp.float32)

    settled = jnp.where(spans.firsts > 0, cache.settled[spans.slots], 0)
    positions = spans.starts[:, None] + jnp.arange(-rewind, width)[None]
    unsettled = _prepare(
        inputs, positions >= settled[:, None], weights, cache.state.shape[2], paths
    )
    follows, trailing = (_follows(paths, rewind + 1), 0) if paths else (None, rewind)
    kept = jnp.where(spans.counts > 0, rewind + 1, 0) if paths else spans.counts
    algebra = Algebra(_solve if weights.rule.corrects else None, _overlaps)
    outputs, state = _recur(cache.state, unsettled, spans, kept, follows, algebra)

    # XLA would copy the ring and `settled` unless their writes depend on what read them. The
    # outputs are always finite, but it cannot know that.
    written = (spans.counts > 0) & jnp.isfinite(outputs[:, 0, 0, 0])
    slots, positions = jnp.where(written, spans.slots, len(state)), positions[:, rewind:]
    newest = real & (positions >= spans.ends[:, None] - ring) & (positions < spans.ends[:, None])
    places = slots[:, None], jnp.where(newest, positions % ring, ring)
    recent = cache.recent.at[places].set(to_storage(new, cache.recent.dtype), mode="drop")
    settled = cache.settled.at[slots].set(jnp.maximum(settled, spans.ends - trailing), mode="drop")
    pending = to_storage(inputs, recent.dtype) if paths else None

    def norm(x: Array) -> Array:
        x *= lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + weights.eps)
        return x * weights.gains[None, None]

    if weights.skips is not None:
        outputs += weights.skips[None, :, None, None] * unsettled.values
    z = z.reshape(rows, width, -1, weights.gains.shape[1])
    outputs = outputs[:, :, rewind:].swapaxes(1, 2).reshape(z.shape)
    gated = weights.rule.finish(outputs, z, norm).reshape(rows, width, -1)
    gated = jnp.where(real[..., None], jnp.where(sound[..., None], gated, jnp.nan), 0)
    return gated.astype(dtype), Recurrence(state, settled, recent, pending)


def _earlier(
    new: Float[Array, "rows width *inputs"],
    spans: Spans,
    recent: Shaped[Array, "slots ring *inputs"],
) -> Float[Array, "rows ring *inputs"]:
    """The inputs that precede each row: from the rows above it, or else from the ring."""
    (rows, width), ring = new.shape[:2], recent.shape[1]
    back = jnp.arange(-ring, 0)[None]
    positions = spans.starts[:, None] + back
    above = new.reshape(rows * width, *new.shape[2:])[jnp.arange(rows)[:, None] * width + back]
    stored = from_storage(recent[spans.slots[:, None], positions % ring])
    stored = jnp.where((positions >= 0)[..., None, None], stored, 0)
    return jnp.where((positions >= spans.firsts[:, None])[..., None, None], above, stored)


def _prepare(
    inputs: Float[Array, "rows tokens+taps-1 key_heads inputs"],
    live: Bool[Array, "rows tokens"],
    weights: DeltaWeights,
    key_dim: int,
    paths: Paths | None,
) -> DeltaInputs:
    """Convolve, and split by head. A token that is not `live` leaves the state as it is."""
    (rows, tokens), count = live.shape, weights.convolution.shape[1]
    kernel = weights.convolution.reshape(1, 1, inputs.shape[2], -1, count)
    channels = kernel.shape[3]
    taps = [inputs[:, i : i + tokens, :, :channels] for i in range(count)]
    if paths:
        nodes, row = paths.taps.shape[1], jnp.arange(rows)[:, None]
        gathered = inputs[row[None], jnp.moveaxis(paths.taps, 2, 0) - nodes - 1, :, :channels]
        taps = [tap.at[:, -nodes:].set(own) for tap, own in zip(taps, gathered, strict=True)]
    taps = [tap * kernel[..., i] for i, tap in enumerate(taps)]
    if weights.offsets is not None:
        taps.append(weights.offsets.reshape(kernel.shape[:4]))
    mixed = weights.activation(sum(taps[1:], taps[0]))
    queries, keys, values = jnp.split(mixed, [key_dim, 2 * key_dim], -1)
    rule, heads, gates = weights.rule, len(weights.log_rates), inputs[:, -tokens:, :, channels:]
    b, a = jnp.split(gates, [heads * rule.corrects // gates.shape[2]], -1)
    a = a.reshape(rows, tokens, heads, -1) + weights.rate_biases.reshape(1, 1, heads, -1)
    b = b.reshape(rows, tokens, heads, 1) if rule.corrects else a
    by_token = DeltaInputs(
        *rule.scaled(queries, keys, key_dim),
        values.reshape(rows, tokens, heads, -1),
        jnp.where(
            live[..., None, None], rule.log_decays(a, weights.log_rates[None, None, :, None]), 0
        ),
        jnp.where(live[..., None, None], rule.strengths(b), 0),
    )
    return DeltaInputs(*(part.swapaxes(1, 2) for part in by_token))


def _follows(paths: Paths, shared: int) -> Bool[Array, "rows tokens tokens"]:
    """For a tree's nodes after so many tokens in a line."""
    rows, nodes, _ = paths.ancestors.shape
    line = jnp.tile(jnp.tri(shared + nodes, dtype=bool)[None], (rows, 1, 1))
    return line.at[:, shared:, shared:].set(paths.ancestors | jnp.eye(nodes, dtype=bool)[None])


def _recur(
    states: Float[Array, "slots heads key_dim value_dim"],
    inputs: DeltaInputs,
    spans: Spans,
    kept: Int[Array, " rows"],
    follows: Bool[Array, "rows tokens tokens"] | None,
    algebra: Algebra,
) -> tuple[Float[Array, "rows heads tokens value_dim"], Float[Array, "slots heads ..."]]:
    """A row moves its slot's state on by `kept` tokens."""
    every_head = jax.vmap(run_chunk, (0, 0, None, None, None))
    slots, fresh, in_use = spans.slots, spans.starts == 0, jnp.argsort(kept == 0)
    if follows is None:
        decayed = jnp.cumsum(inputs.log_decays, 2)
    else:
        decayed = einsum("rts,rhsd->rhtd", follows.astype(jnp.float32), inputs.log_decays)
    inputs = inputs._replace(log_decays=decayed)

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        row = in_use[index]
        heads = states.shape[1]
        own = jax.tree.map(lambda x: jnp.repeat(x[row], heads // x.shape[1], 0), inputs)
        # Copied out whole, or XLA would copy all the states to read this one after the update.
        state = lax.optimization_barrier(jnp.where(fresh[row], 0, states[slots[row]]))
        output, state = every_head(
            state, own, kept[row], algebra, None if follows is None else follows[row]
        )
        if algebra.solve is None:  # Corrections would have made the write wait for that read.
            state = after(output, state)
        return outputs.at[row].set(output), states.at[slots[row]].set(state)

    return lax.fori_loop(0, (kept > 0).sum(), step, (jnp.zeros_like(inputs.values), states))


def _solve(lower: Array, right: Array) -> Array:
    if len(lower) == 1:
        return right
    return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True, unit_diagonal=True)


def _overlaps(readers: Array, keys: Array, decayed: Array, follows: Array) -> Array:
    between = jnp.exp(jnp.where(follows[..., None], decayed[:, None] - decayed[None], -jnp.inf))
    return (readers[:, None] * keys[None] * between).sum(-1)
