"""The families that have layers of their own, with what does not depend on the family."""

import functools

import jax
import numpy as np
import pytest
import torch

from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.convert import named_tensors
from jspec.learning.rows import lay_out
from jspec.loader.update import plan_update, replaceable
from jspec.plan import make_plan
from jspec.plan.load import load_weights, read_weight
from jspec.training.teacher import _read_states
from tests import tiny
from tests.engine.test_lora import adapt, assert_follows, run
from tests.models.paged import TOKENS, paged_logits
from tests.quick import UNOPTIMISED

pytestmark = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.parametrize("family", ["deepseek_v4", *tiny.HYBRIDS, "qwen4_moe_text"]),
]


def planned(folder):
    return make_plan(EngineConfig(model=str(folder)))


def values(folder):
    plan = planned(folder)
    return [w.get_value() for w in replaceable(load_weights(plan).target, plan.weights)]


def test_an_adapter_gives_the_output_of_peft(make_llm, checkpoint, tmp_path, family):
    """It changes every plain projection of the layers, where both PEFT and jspec allow that."""
    modules = tiny.Oracle(folder := checkpoint(family)).model.named_modules()
    barred = ("kv_b_proj", "mixer.out_proj")
    names = [
        name
        for name, module in modules
        if type(module) is torch.nn.Linear and ".layers." in name and not name.endswith(barred)
    ]
    oracle = adapt(folder, tmp_path, r=2, lora_alpha=2, target_modules=names)
    llm = make_llm(None, model=folder, enable_lora=True, default_lora=str(tmp_path))
    assert_follows(run(llm, [None])[0], oracle)


def test_new_weights_may_be_those_of_a_model_in_memory(checkpoint, family):
    plan, other = planned(checkpoint(family)), checkpoint(family, noise=0.5)
    tensors = named_tensors(tiny.Oracle(other).model.state_dict())
    changes = plan_update(plan.target, plan.weights, tensors, "cpu", complete=True)
    for (weight, members), expected in zip(changes, values(other), strict=True):
        np.testing.assert_array_equal(read_weight(members, weight), expected)


def test_converting_changes_no_weight(checkpoint, tmp_path, family):
    main(["convert", str(checkpoint(family)), str(tmp_path / "converted")])
    jax.tree.map(
        np.testing.assert_array_equal, values(tmp_path / "converted"), values(checkpoint(family))
    )


def test_int8_weights_and_an_fp8_cache_change_most_logits_little(checkpoint, family):
    """Not all of them, since rounding can change which positions and experts a token takes."""
    exact = tiny.Oracle(folder := checkpoint(family)).logits(TOKENS)
    rounded = paged_logits(folder, quantization="int8", kv_cache_dtype="fp8", dtype="bfloat16")
    assert np.isfinite(rounded).all()
    assert 1e-3 < np.median(np.abs(rounded - exact)) < 0.15 * exact.std()


def test_training_reads_the_targets_own_states(checkpoint, family):
    oracle = tiny.Oracle(folder := checkpoint(family))
    target = load_weights(planned(folder)).target
    texts = np.array(TOKENS), np.array(tiny.prompt(9))
    row = lay_out([(text[:4], text[4:]) for text in texts], 128)
    read = functools.partial(_read_states, taps=(1,), kernels="reference")
    _, ([tap], hidden) = jax.jit(read, compiler_options=UNOPTIMISED)(target, None, None, row)
    assert tap.shape == hidden.shape
    for text, first in zip(texts, (0, 64), strict=True):
        expected = oracle.model.model(torch.tensor(text[None])).last_hidden_state[0].detach()
        actual = np.asarray(hidden[first : first + len(text)], np.float32)
        np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=1e-4)  # They are bfloat16.
