"""Muse Glimmer's assistant, against transformers'."""

import functools

import numpy as np
import pytest
import transformers

from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from tests import muse, tiny
from tests.drafters.spy import PROMPTS, draft_logits


@pytest.mark.slow
def test_draft_logits_match(make_llm, tmp_path, monkeypatch):
    target = muse.save_target(tmp_path / "target")
    oracle, assistant = tiny.Oracle(target), muse.Assistant(tmp_path / "assistant", target)
    texts = [prompt + oracle.greedy(prompt, 20) for prompt in PROMPTS]
    make = functools.partial(make_llm, tmp_path / "assistant", 3, model=target)
    for text, drafts, logits in draft_logits(make, monkeypatch, texts)[0]:
        np.testing.assert_allclose(logits, assistant.logits(text, drafts), atol=2e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_it_is_chosen_and_planned_at_full_size(hub, tmp_path):
    name = "meta-models/Muse-Glimmer-30B"
    transformers.MuseGlimmerConfig(dtype="bfloat16").save_pretrained(tmp_path / "target")
    transformers.MuseGlimmerAssistantConfig().save_pretrained(tmp_path / "assistant")
    hub(name, tmp_path / "target")
    hub(f"{name}-assistant", tmp_path / "assistant")
    keywords = {"model": name, "speculative_config": "auto", "load_format": "dummy"}
    plan = make_plan(EngineConfig.from_keywords(keywords), Hardware.named("H200", 0.9))
    assert (plan.settings.num_drafts, plan.drafting.drafter.taps) == (15, (2, 14, 26, 38, 50))
    assert plan.memory.parts["drafter weights"] == pytest.approx(5.11e9, rel=0.01)  # As published.
