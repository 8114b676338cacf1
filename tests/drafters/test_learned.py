"""Drafters that read the target's states, in every layout, against independent oracles."""

import functools
import itertools
import math

import numpy as np
import pytest

from jspec.engine.draft_control import Choice, DraftControl
from jspec.engine.step import Stepper
from tests import learned, tiny
from tests.drafters import spy

QUICK = ("eagle3", "dflash2", "dspark-glm", "medusa")
# Three more layouts run on meshes below. The rest differ from one of all these in a key or two.
SLOW = "eagle eagle3-speculators eagle3-qwen3 dflash-speculators dspark-deepspec dspark-rnn".split()
VARIANTS = {"dspark-rnn-skipping": ("dspark-rnn", {"sample_from_anchor": False})}


@functools.cache
def texts_of(target):
    return [prompt + tiny.Oracle(target).greedy(prompt, 20) for prompt in spy.PROMPTS]


@pytest.mark.parametrize(
    "case",
    [
        name if name in QUICK else (tiny.slow if name in SLOW else tiny.extended)(name)
        for name in [*learned.LAYOUTS, *VARIANTS]
    ],
)
def test_draft_logits_match_a_fresh_run_on_the_same_prefix(
    make_llm, checkpoint, monkeypatch, tmp_path, case
):
    """On the first round, and after any number of accepted drafts, chunked prefill, preemption."""
    name, changes = VARIANTS.get(case, (case, {}))
    target = checkpoint(num_hidden_layers=7)
    folder = learned.save(tmp_path, name, target, **changes)
    layout = learned.describe(folder)
    keys = {"model": folder, "enable_adaptive_verification": False}
    make = functools.partial(make_llm, model=target, speculative_config=keys)
    records, outputs = spy.draft_logits(make, monkeypatch, texts_of(target))
    assert len(outputs[0].speculation.drafted_by_position) == (layout.num_drafts or 3)

    oracles = [learned.Restated(folder, name, target)]
    if layout.package and case not in QUICK:
        oracles.append(learned.Packaged(folder, name, target))
    for oracle in oracles:
        for text, drafts, logits in records:
            np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)

    shifted = learned.Restated(folder, name, target, shift_tap=True)
    assert not any(np.allclose(r[2], shifted.logits(*r[:2]), atol=2e-4) for r in records[::10])


@pytest.mark.slow
@pytest.mark.adaptive
@pytest.mark.parametrize("name", [tiny.extended("eagle3"), "dflash"])
def test_and_after_rounds_with_fewer_drafts_or_none(
    make_llm, checkpoint, monkeypatch, tmp_path, name
):
    target, turns = checkpoint(num_hidden_layers=7), itertools.cycle([-1, -1, 0, 1, -1, 0, -1])
    monkeypatch.setattr(DraftControl, "choose", lambda _, __, ks, **___: Choice(ks[next(turns)]))
    monkeypatch.setattr(Stepper, "_burst_length", lambda *_: 1)  # Or timing would set the turns.
    monkeypatch.setattr(Stepper, "_launch_behind", lambda *_: None)
    folder = learned.save(tmp_path, name, target)
    make = functools.partial(make_llm, model=target, spec_model=folder)
    records, outputs = spy.draft_logits(make, monkeypatch, texts_of(target), at_least=20)
    speculation, oracle = outputs[0].speculation, learned.Restated(folder, name, target)
    assert speculation.rounds > speculation.drafted_by_position[0] + 1
    for text, drafts, logits in records:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)


@pytest.mark.slow
def test_dspark_cuts_drafts_where_its_confidence_runs_out(
    make_llm, checkpoint, monkeypatch, tmp_path
):
    target, threshold = checkpoint(num_hidden_layers=7), 0.1
    folder = learned.save(tmp_path, "dspark-glm", target)
    keys = {"model": folder, "confidence_threshold": threshold}
    make = functools.partial(make_llm, model=target, speculative_config=keys)
    records, outputs = spy.draft_logits(make, monkeypatch, texts_of(target))
    oracle = learned.Restated(folder, "dspark-glm", target)
    kept = [
        math.prod(oracle.confidence(text, drafts[:n]) for n in range(len(drafts) + 1)) >= threshold
        for text, drafts, _ in records
    ]
    assert not all(kept)
    first_of_one_token = outputs[1].speculation.drafted - sum(
        keep for keep, (text, *_) in zip(kept, records, strict=True) if text[0] == 5
    )
    assert 0 <= first_of_one_token <= 5  # The oracle cannot judge a round with no context.
    assert outputs[0].speculation.drafted + outputs[2].speculation.drafted == sum(
        keep for keep, (text, *_) in zip(kept, records, strict=True) if text[0] != 5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle3-specforge", {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}),
        tiny.extended(
            "dflash2", {"tensor_parallel_size": 2, "speculative_draft_tensor_parallel_size": 1}
        ),
        ("medusa-truncated", {"tensor_parallel_size": 2}),
        ("dflash-sliding", {"kernels": "interpret"}),
    ],
)
def test_draft_logits_are_the_same_on_a_mesh(
    make_llm, checkpoint, monkeypatch, tmp_path, name, options
):
    target = checkpoint(num_hidden_layers=7)
    folder = learned.save(tmp_path, name, target)
    make = functools.partial(make_llm, model=target, spec_model=folder, **options)
    oracle = learned.Restated(folder, name, target)
    for text, drafts, logits in spy.draft_logits(make, monkeypatch, texts_of(target))[0]:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)
