"""Each family with trees, on a mesh, under preemption and from a cached prefix, all at once."""

import functools

import numpy as np
import pytest

from tests import mtp, muse, tiny
from tests.drafters import spy
from tests.drafters.test_assistant import expected_logits, save_assistant
from tests.drafters.test_trees import TREE, node_logits, texts_of, total
from tests.trees import Forked

pytestmark = [pytest.mark.slow, pytest.mark.extended]
MESH = {"tensor_parallel_size": 2}
WITH_DRAFTERS = [*mtp.RELATIVES, "gemma4_text", "muse_glimmer"]


def assert_reuses_a_prefix(llm, texts):
    llm.reset_prefix_cache()  # Or a snapshot of the prompt's first pages takes the one spare slot.
    prompt = {"prompt_token_ids": spy.PROMPTS[0]}
    for _ in range(2):
        [result] = llm.generate(prompt, tiny.params(), use_tqdm=False)
        assert result.outputs[0].token_ids == texts[0][-20:]
    assert result.num_cached_tokens == 65 and result.outputs[0].speculation.branched > 0
    tiny.assert_idle(llm)


@pytest.mark.parametrize("family", WITH_DRAFTERS)
def test_with_its_own_drafter(make_llm, checkpoint, with_head, monkeypatch, tmp_path, family):
    drafter = tmp_path / "drafter"
    if family == "muse_glimmer":
        expected = muse.Assistant(drafter, folder := muse.save_target(tmp_path / "target")).logits
    elif family == "gemma4_text":
        target = tiny.Oracle(folder := checkpoint(family)).model
        expected = functools.partial(expected_logits, target, save_assistant(drafter))
    else:
        expected = mtp.HeadOracle(drafter := (folder := with_head(family))).logits

    @functools.cache
    def make(**sizes):
        return make_llm(drafter, 3, model=folder, speculative=TREE, **MESH, **sizes)

    records = node_logits(make, monkeypatch, texts := texts_of(folder), shortest=1)
    for text, path, logits in records[::3]:
        np.testing.assert_allclose(logits, expected(text, path), atol=2e-4)
    assert_reuses_a_prefix(make(**spy.SIZES), texts)


@pytest.mark.parametrize("family", [*(t for t in tiny.RELATIVES if t not in WITH_DRAFTERS), "kimi"])
def test_with_a_drafter_that_knows_the_answer(make_llm, checkpoint, tmp_path, family):
    texts = texts_of(folder := checkpoint("deepseek_v3" if family == "kimi" else family))
    if family == "kimi":
        folder = tiny.copy(folder, tmp_path, model_type="kimi_k2")
    llm = make_llm(Forked(texts), model=folder, speculative=TREE, **MESH, **spy.SIZES)
    outputs = tiny.run(llm, spy.PROMPTS, tiny.params())
    assert [output.token_ids for output in outputs] == [text[-20:] for text in texts]
    assert total(outputs, "branched") > 0 and tiny.preemptions(llm) > 0
    assert_reuses_a_prefix(llm, texts)
