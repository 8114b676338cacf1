"""Runs a checkpoint's model by itself, through a paged cache."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.config import EngineConfig
from jspec.layers import Block, CacheLayout
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from pallas_kernels import compiler_options
from tests import tiny

TOKENS = tiny.prompt(46)


def paged_logits(folder, quick=True, **options):
    """Logits for TOKENS: 36 in one block, then 5 and 5, with a rejected block in between."""
    plan = make_plan(EngineConfig.from_keywords({"model": folder, **options}))
    load_weights(plan)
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
    options = tiny.UNOPTIMISED if quick and platform == "cpu" else compiler_options(platform)
    return jax.jit(run, compiler_options=options)(plan.target)
