import jax
import numpy as np
import pytest
import torch

from jspec import DraftContext
from tests import tiny

PROMPT = tiny.prompt(45)


def test_draft_logits_match_a_fresh_run_on_the_same_prefix(make_llm, sibling, monkeypatch):
    """After chunked prefill, rejections, whole acceptances and preemption alike."""
    seen, sample = [], DraftContext.sample

    def spy(context, logits, drafts, step):
        text = context.tokens(np.arange(context.max_length)[None])
        arrays = text, context.lengths, context.limits, drafts, logits
        jax.debug.callback(lambda *values: seen.append(jax.device_get(values)), step, *arrays)
        return sample(context, logits, drafts, step)

    monkeypatch.setattr(DraftContext, "sample", spy)
    # Sizes that no other test uses, so that this is traced with the spy and not shared.
    options = {"max_num_batched_tokens": 16, "block_size": 5, "num_gpu_blocks_override": 21}
    llm = make_llm(sibling, 2, max_num_seqs=2, **options)
    outputs = tiny.run(llm, [PROMPT, [7]], tiny.params(45))
    jax.effects_barrier()
    assert tiny.preemptions(llm) > 0
    assert all(0 < o.speculation.accepted < o.speculation.drafted for o in outputs)

    fresh, checked = tiny.Oracle(sibling), 0
    for step, *rows in seen:
        for text, length, limit, drafts, logits in zip(*rows, strict=True):
            if step < limit:
                expected = fresh.logits([*text[:length], *drafts[:step]])[-1]
                np.testing.assert_allclose(logits, expected, atol=1e-4)
                checked += 1
    assert checked == sum(output.speculation.drafted for output in outputs)


def test_the_target_as_its_own_drafter_is_always_right(make_llm, target):
    options = {"temperature": 0.8, "top_k": 20, "frequency_penalty": 1.0}
    requests = [tiny.params(21), tiny.params(21, **options), tiny.params(21, seed=1, **options)]
    for output in tiny.run(make_llm(target), [PROMPT] * 3, requests):
        assert output.speculation.accepted == output.speculation.drafted == 16


def test_a_drafter_with_a_shorter_context_stops_drafting(make_llm, checkpoint, oracle):
    llm = make_llm(checkpoint("gpt2", max_position_embeddings=50))
    prompts = [PROMPT, tiny.prompt(70)]
    crossing, beyond = outputs = tiny.run(llm, prompts, tiny.params())
    assert [o.token_ids for o in outputs] == [oracle.greedy(prompt, 20) for prompt in prompts]
    assert 0 < crossing.speculation.drafted <= 4 + 4 + 4 + 3 + 2 + 1
    assert beyond.speculation.drafted == 0


@pytest.mark.parametrize("padded", ["target", "drafter"])
def test_differently_padded_vocabularies(make_llm, target, tmp_path, padded):
    model = tiny.build()
    torch.manual_seed(0)
    model.resize_token_embeddings(tiny.VOCAB + 20, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[tiny.VOCAB :].normal_(std=0.4)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    folder, drafter = (tmp_path, target) if padded == "target" else (target, tmp_path)

    requests = [tiny.params(40), tiny.params(40, temperature=1, seed=3)]
    greedy, seeded = tiny.run(make_llm(drafter, model=folder), [PROMPT] * 2, requests)
    assert greedy.token_ids == tiny.Oracle(folder).greedy(PROMPT, 40)
    assert seeded.token_ids == tiny.run_one(make_llm(model=folder), PROMPT, requests[1]).token_ids
    assert (max(greedy.token_ids + seeded.token_ids) >= tiny.VOCAB) == (padded == "target")
    assert greedy.speculation.accepted + seeded.speculation.accepted > 0
