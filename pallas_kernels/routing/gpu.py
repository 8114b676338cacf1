"""Routing for NVIDIA GPUs, on Pallas's Triton backend.

It has two steps. For each block of tokens, a program chooses the experts and counts their loads.
For each tile, a program then finds its expert from those loads, and collects that expert's tokens.
A single block takes one launch: each tile's program makes all the choices for itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.masked import Ref, lanes, load, store
from jspec.pallas_kernels.matmul.groups import Groups, group_by_expert, tiling
from jspec.pallas_kernels.routing.rule import Ballot, Routes, RoutingRule

_BLOCK = 16
_GROUPED_TOKENS = 512  # Every tile's program reads all choices, so XLA sorts any more than this.


class Launch(NamedTuple):
    warps: int


@functools.partial(jax.jit, static_argnames=("rule", "held", "sizes", "interpret"))
def route(ballot: Ballot, rule: RoutingRule, held: int, sizes: Launch, interpret: bool) -> Routes:
    tokens, experts = ballot.logits.shape
    ballot = ballot._replace(real=ballot.real.astype(jnp.int32), first=ballot.first[None])
    blocks, (tiles, tile) = pl.cdiv(tokens, _BLOCK), tiling((tokens, rule.choices), held, experts)
    choices = _ints(tokens, rule.choices), jax.ShapeDtypeStruct((tokens, rule.choices), jnp.float32)
    grouping = Groups(_ints(tiles, tile), _ints(tiles), _ints(1))

    def launch(kernel: Callable[..., None], programs: int, results: Any, name: str) -> Any:
        return pl.pallas_call(
            functools.partial(kernel, rule=rule, held=held),
            results,
            grid=(programs,),
            compiler_params=triton.CompilerParams(num_warps=sizes.warps, num_stages=1),
            interpret=interpret,
            name=name,
        )

    if blocks == 1:
        chosen, shares, groups = launch(_route, tiles, (*choices, grouping), "routing")(ballot)
    else:
        counts = _ints(blocks, experts)
        chosen, shares, loads = launch(_count, blocks, (*choices, counts), "routing")(ballot)
        if tokens > _GROUPED_TOKENS:
            return Routes(chosen, shares, group_by_expert(chosen, held, "pallas", experts))
        [groups] = launch(_group, tiles, [grouping], "grouping")(ballot.first, chosen, loads)
    return Routes(chosen, shares, groups._replace(used=groups.used[0]))


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _route(
    ballot: Ref, chosen_ref: Ref, shares_ref: Ref, groups: Ref, *, rule: RoutingRule, held: int
) -> None:
    tokens, experts = lanes(chosen_ref.shape[0]), _experts(ballot.logits.shape[1], rule)
    chosen, shares, loads = _choose(ballot, tokens, experts, rule, held)
    _fill_tile(groups, chosen, chosen_ref.shape, loads, experts - ballot.first[0])

    @pl.when(pl.program_id(0) == 0)
    def _() -> None:
        store(chosen_ref, tokens[:, None], lanes(rule.choices)[None], values=chosen)
        store(shares_ref, tokens[:, None], lanes(rule.choices)[None], values=shares)


def _count(
    ballot: Ref, chosen_ref: Ref, shares_ref: Ref, loads_ref: Ref, *, rule: RoutingRule, held: int
) -> None:
    block = pl.program_id(0)
    tokens, experts = block * _BLOCK + lanes(_BLOCK), _experts(ballot.logits.shape[1], rule)
    chosen, shares, loads = _choose(ballot, tokens, experts, rule, held)
    store(chosen_ref, tokens[:, None], lanes(rule.choices)[None], values=chosen)
    store(shares_ref, tokens[:, None], lanes(rule.choices)[None], values=shares)
    store(loads_ref, block, experts, values=loads)


def _group(
    first_ref: Ref, chosen_ref: Ref, loads_ref: Ref, groups: Ref, *, rule: RoutingRule, held: int
) -> None:
    tokens, (blocks, experts) = lanes(chosen_ref.shape[0]), map(lanes, loads_ref.shape)
    chosen = load(chosen_ref, tokens[:, None], lanes(rule.choices)[None], other=held)
    loads = load(loads_ref, blocks[:, None], experts[None]).sum(0)
    _fill_tile(groups, chosen, chosen_ref.shape, loads, experts - first_ref[0])


def _experts(count: int, rule: RoutingRule) -> Int[Array, " lanes"]:
    """The expert in each lane. Each group is padded to a power of two, with `count` or more."""
    if rule.kept_groups == rule.groups:
        return lanes(count)
    size = count // rule.groups
    group, within = lanes(rule.groups)[:, None], lanes(size)[None]
    return jnp.where(within < size, group * size + within, count).reshape(-1)


def _choose(
    ballot: Ref,
    tokens: Int[Array, " block"],
    experts: Int[Array, " lanes"],
    rule: RoutingRule,
    held: int,
) -> tuple[Int[Array, "block choices"], Float[Array, "block choices"], Int[Array, " lanes"]]:
    """Each token's choices and shares, and how many of them chose each expert that is held."""
    scores = rule.scores(load(ballot.logits, tokens[:, None], experts[None], other=-jnp.inf))
    merits = scores
    if ballot.corrections is not None:
        merits += load(ballot.corrections, experts)[None]
    merits = jnp.where(jnp.isnan(merits), jnp.inf, merits)
    eligible = jnp.broadcast_to(experts[None] < ballot.logits.shape[1], merits.shape)
    if rule.kept_groups < rule.groups:
        eligible &= _in_best_groups(merits, eligible, rule)
    local, turns = (experts - ballot.first[0])[None], lanes(rule.choices)[None]
    mine = (load(ballot.real, tokens) > 0)[:, None] & (local >= 0) & (local < held)

    def take(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, chosen, shares = carry
        best = _best(merits, left)
        expert = jnp.where(best & mine, local, held).min(1, keepdims=True)
        score = jnp.where(best, scores, 0).sum(1, keepdims=True)
        now = turns == turn
        return left & ~best, jnp.where(now, expert, chosen), jnp.where(now, score, shares)

    shape = len(tokens), turns.size
    start = eligible, jnp.full(shape, held, jnp.int32), jnp.zeros(shape, jnp.float32)
    left, chosen, shares = lax.fori_loop(0, rule.choices, take, start)
    return chosen, rule.shares(shares), (eligible & ~left & mine).sum(0)


def _in_best_groups(
    merits: Float[Array, "block lanes"], eligible: Bool[Array, "block lanes"], rule: RoutingRule
) -> Bool[Array, "block lanes"]:
    groups = lanes(rule.groups)
    by_group, left = (x.reshape(len(x), len(groups), -1) for x in (merits, eligible))
    totals = _most(by_group, left) + _most(by_group, left & ~_best(by_group, left))
    rejected = jnp.broadcast_to(groups[None] < rule.groups, totals.shape)
    rejected = lax.fori_loop(0, rule.kept_groups, lambda _, x: x & ~_best(totals, x), rejected)
    return jnp.broadcast_to(~rejected[..., None], by_group.shape).reshape(merits.shape)


def _most(merits: Float[Array, "*batch size"], among: Array) -> Float[Array, "*batch"]:
    return jnp.where(among, merits, -jnp.inf).max(-1)


def _best(merits: Float[Array, "*batch size"], among: Array) -> Bool[Array, "*batch size"]:
    """Marks the first of the greatest."""
    index = lax.broadcasted_iota(jnp.int32, merits.shape, merits.ndim - 1)
    greatest = among & (merits == _most(merits, among)[..., None])
    return index == jnp.where(greatest, index, merits.shape[-1]).min(-1, keepdims=True)


def _fill_tile(
    groups: Ref,
    chosen: Int[Array, "padded_tokens padded_choices"],
    shape: tuple[int, int],
    loads: Int[Array, " lanes"],
    experts: Int[Array, " lanes"],
) -> None:
    """Write this program's tile of `groups`. `shape` is that of `chosen` without its padding."""
    index, tile, (tokens, choices) = pl.program_id(0), groups.members.shape[1], shape
    spans = lax.div(loads + tile - 1, tile)
    earlier = index - (jnp.cumsum(spans) - spans)  # Tiles of the same expert, if it is this one.
    here = (earlier >= 0) & (earlier < spans)
    expert, skipped, total = (jnp.where(here, x, 0).sum() for x in (experts, earlier * tile, loads))
    groups.experts[index] = expert

    numbers = lanes(tokens)[:, None] * choices + lanes(choices)[None]
    members = jnp.where(chosen == expert, numbers, -1).max(1)  # A token takes an expert only once.
    ranks = jnp.cumsum((members >= 0).astype(jnp.int32)) - 1
    mine = (members >= 0) & (ranks >= skipped) & (ranks < total)
    store(groups.members, index, jnp.where(mine, ranks - skipped, tile), values=members)
    padding, empty = jnp.full(tile, tokens * choices), lanes(tile) >= total - skipped
    store(groups.members, index, lanes(tile), values=padding, where=empty)

    @pl.when(index == 0)
    def _() -> None:
        groups.used[0] = spans.sum()
