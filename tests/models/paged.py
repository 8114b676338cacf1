"""Runs a checkpoint's model by itself, through a paged cache."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.api.config import EngineConfig
from jspec.layers import Block, CacheLayout, PackedBlock
from jspec.pallas_kernels import compiler_options
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from tests import tiny
from tests.quick import UNOPTIMISED

TOKENS = tiny.prompt(46)


def paged_logits(folder, quick=True, **options):
    """Logits for TOKENS: 36 in one block, then 5 and 5, with a rejected block in between."""
    plan = make_plan(EngineConfig.from_keywords({"model": folder, **options}))
    table = jnp.asarray(np.random.default_rng(0).permutation(20)[None, :12])

    def run(model):
        def step(cache, inputs):
            tokens, start = inputs
            where = start[None], jnp.array([len(tokens)]), table
            block = Block(tokens[None], *where, plan.settings.kernels, jnp.array([0]))
            hidden, _, cache = model(block, cache)
            return cache, model.logits(hidden)[0]

        cache = model.init_cache(CacheLayout(20, 4, 1, rewind=5))
        cache, prompt = step(cache, (jnp.array(TOKENS[:36]), jnp.int32(0)))
        blocks = jnp.array([TOKENS[36:41], [9] * 5, TOKENS[41:]]), jnp.array([36, 41, 41])
        _, rounds = jax.lax.scan(step, cache, blocks)
        return jnp.concatenate([prompt, rounds[0], rounds[2]])

    platform = plan.hardware.platform
    options = UNOPTIMISED if quick and platform == "cpu" else compiler_options(platform)
    return jax.jit(run, compiler_options=options)(load_weights(plan).target)


def packed_logits(folder, **options):
    """Logits for TOKENS[:38] in one packed pass, beside another sequence and some padding."""
    plan = make_plan(EngineConfig.from_keywords({"model": folder, **options}))
    tables = jnp.asarray(np.random.default_rng(0).permutation(24).reshape(2, 12))

    def block(width, *rows):
        slots, starts, counts = jnp.array(rows).T
        tokens = jnp.array(TOKENS + [0] * width)[starts[:, None] + jnp.arange(width)[None]]
        return Block(tokens, starts, counts, tables[slots], plan.settings.kernels, slots)

    def run(model):
        chunks = block(16, (1, 0, 7), (0, 0, 16), (0, 16, 16), (0, 32, 3), (2, 0, 0))
        packed = PackedBlock.of((chunks, block(4, (2, 0, 0), (0, 35, 3), (1, 7, 1))), 48)
        hidden, _, _ = model(packed, model.init_cache(CacheLayout(24, 4, 2, rewind=3)))
        prompt, last = packed.unpack(model.logits(hidden))
        return jnp.concatenate([prompt[1], prompt[2], prompt[3, :3], last[1, :3]])

    options = UNOPTIMISED if plan.hardware.platform == "cpu" else {}
    return jax.jit(run, compiler_options=options)(load_weights(plan).target)
