"""The model decides which cache each layer is given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.layers import Block, CacheLayout
from jspec.models.llama import Llama
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from tests.quick import UNOPTIMISED


def share(monkeypatch):
    monkeypatch.setattr(Llama, "cache_owner", lambda self, index: 0)


def test_layers_that_share_a_cache_have_one_and_write_it_in_turn(target, monkeypatch):
    plan = make_plan(EngineConfig.from_keywords({"model": target}))
    model, one = load_weights(plan).target, jnp.ones(1, int)
    block = Block(jnp.array([[5, 6, 7]]), 0 * one, 3 * one, 0 * one[None], "reference", 0 * one)

    def caches():
        run = lambda model: model(block, model.init_cache(CacheLayout(1, 4, 1))).cache  # noqa: E731
        return jax.jit(run, compiler_options=UNOPTIMISED)(model)

    first, last = caches()
    share(monkeypatch)
    shared, nothing = caches()
    assert nothing is None and not np.allclose(first.keys, last.keys)
    np.testing.assert_allclose(shared.keys, last.keys, atol=1e-6)
    sharing = make_plan(EngineConfig.from_keywords({"model": target}))
    assert 2 * sharing.memory.page_bytes == plan.memory.page_bytes


def test_stages_do_not_separate_them(target, monkeypatch):
    share(monkeypatch)
    with pytest.raises(SetupError, match="share a cache"):
        make_plan(EngineConfig.from_keywords({"model": target, "pipeline_parallel_size": 2}))
