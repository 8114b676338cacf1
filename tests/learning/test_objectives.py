"""The loss that `jspec train` and a learning drafter share."""

import jax
import numpy as np
import pytest
import torch

from jspec.api.config import EngineConfig
from jspec.learning import objectives
from jspec.learning.rows import lay_out
from jspec.learning.unpaged import RowCache
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from jspec.training.options import TrainConfig
from jspec.training.student import Student
from tests import tiny


@pytest.mark.parametrize(
    ("model_type", "vocab"), [("granite", tiny.VOCAB), ("gemma2", 40)], ids=["gain", "cap"]
)
def test_the_loss_follows_the_targets_own_logits(checkpoint, monkeypatch, model_type, vocab):
    """A stand-in for the drafter's layers gives the target's state, a position too early."""
    folder = checkpoint(model_type)
    plan = make_plan(EngineConfig.from_keywords({"model": folder, "max_model_len": 32}))
    student = Student.design(plan, TrainConfig(drafts=1, draft_vocab_size=vocab))
    frozen = student.frozen(load_weights(plan).target, np.arange(tiny.VOCAB))
    values = frozen | student.initial(frozen, np.random.default_rng(0))

    model, tokens, anchors = tiny.Oracle(folder).model, tiny.prompt(12), np.arange(2, 10)
    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens])).last_hidden_state[0]
        logits, raw = (
            x[:, -vocab:] for x in (model(torch.tensor([tokens])).logits[0], model.lm_head(hidden))
        )
    guessed = (logits if vocab == tiny.VOCAB else raw)[anchors - 1]  # As the engine would draft.
    losses = torch.nn.functional.cross_entropy(
        guessed, logits[anchors].softmax(-1), reduction="none"
    )
    counted = np.array(tokens)[anchors + 1] >= tiny.VOCAB - vocab
    assert counted.any() and not torch.allclose(logits, raw, atol=0.1)

    def echo(drafter, target, lesson, anchors, _):
        return drafter.head(target, lesson.hidden[anchors - 1])[None], None

    def loss(values, lesson):
        return objectives.run_rounds(*student.holding(values), lesson, anchors, 1).loss

    monkeypatch.setattr(objectives, "_chain", echo)
    lesson = objectives.Lesson(lay_out([(tokens[:2], tokens[2:])], 12), (), hidden.numpy())
    assert jax.jit(loss)(values, lesson) == pytest.approx(float(losses[counted].mean()), rel=1e-4)


def test_a_causal_block_is_trained_without_its_later_slots():
    """One round of three slots, after a row of two positions."""
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 1, 5, 2, 4)).astype("f4")
    cache = RowCache(np.ones((1, 2), bool), np.stack([keys[0, :2], values[0, :2]]), causal=True)
    mixed = jax.jit(lambda *own: cache.attend(*own, 0.5)[0])(
        queries[:, 2:], keys[:, 2:], values[:, 2:]
    )
    expected = jax.nn.dot_product_attention(queries, keys, values, scale=0.5, is_causal=True)
    np.testing.assert_allclose(mixed, expected[:, 2:], atol=1e-5)
