"""Lookup and predictions beside a drafter, whose state must not suffer from being passed over."""

import functools

import jax
import numpy as np
import pytest

from jspec import DraftContext
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from tests import learned, mtp, tiny
from tests.drafters.lookup_oracles import Follower, counts, rounds_of, suffix_drafts
from tests.drafters.spy import PROMPTS, SIZES
from tests.scripted import Constant

LENGTH, DRAFTS = 24, 3


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("mistral", "draft_model"),
        tiny.extended("qwen3_5_text", "draft_model"),
        tiny.slow("qwen3_5_text", "mtp"),
        tiny.extended("llama", "dspark"),
    ],
)
def test_draft_logits_after_a_takeover_match_a_fresh_run(
    make_llm, checkpoint, with_head, monkeypatch, tmp_path, model_type, method
):
    """The target drafts for itself, so a takeover may follow a round that accepted every draft."""
    window = {"sliding_window": 9} if model_type == "mistral" else {}
    folder = (with_head if method == "mtp" else checkpoint)(model_type, **window)
    oracle, seen, sample = tiny.Oracle(folder), [], DraftContext.sample
    answers = [oracle.greedy(prompt, LENGTH) for prompt in PROMPTS]

    def spy(context, logits, drafts, step):
        text = context.tokens(np.arange(context.max_length)[None])
        arrays = text, context.lengths, context.limits, drafts, logits
        jax.debug.callback(lambda *values: seen.append(jax.device_get(values)), step, *arrays)
        return sample(context, logits, drafts, step)

    monkeypatch.setattr(DraftContext, "sample", spy)
    keys = {"method": method, "prompt_lookup_min": 2, "suffix_decoding_corpus_tokens": 500}
    drafter = learned.save(tmp_path, "dspark-glm", folder) if method == "dspark" else folder
    llm = make_llm(drafter, DRAFTS, model=folder, speculative=keys, **SIZES)
    # Scraps of the answers, so that the corpus and the predictions take over and then give out.
    for answer in answers:
        tiny.engine(llm).runner._responses.add([*answer[9:19], 1])
    predictions = [[*answer[:2], 1, *answer[3:8], 1] for answer in answers]
    predictions[1] = None
    outputs = tiny.run(llm, PROMPTS, [tiny.params(LENGTH, prediction=p) for p in predictions])
    jax.effects_barrier()
    assert [output.token_ids for output in outputs] == answers
    assert tiny.preemptions(llm) > 0

    head = mtp.HeadOracle(folder) if method == "mtp" else None
    head = learned.Restated(drafter, "dspark-glm", folder) if method == "dspark" else head
    own_rounds = {prompt[0]: [] for prompt in PROMPTS}
    for step, *rows in seen:
        for text, length, limit, drafts, logits in zip(*rows, strict=True):
            if step < limit and length > 1:
                text, drafts = text[:length].tolist(), drafts[:step].tolist()
                fresh = head.logits(text, drafts) if head else oracle.logits(text + drafts)[-1]
                np.testing.assert_allclose(logits, fresh, atol=2e-4)
                own_rounds[text[0]] += [length] * int(step == 0)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        lengths = own_rounds[prompt[0]]
        assert len(lengths) < output.speculation.rounds - 1
    # It came back after rounds that were not its own.
    assert any(np.diff(lengths).max(initial=0) > DRAFTS + 1 for lengths in own_rounds.values())


def test_a_sure_prediction_comes_first_then_lookup_then_the_drafter(make_llm, plain):
    options = {"logit_bias": dict.fromkeys(range(5, 9), 20)}
    answer = tiny.run_one(plain, [9], tiny.params(60, **options)).token_ids
    follower, used = Follower([*answer[:9], 1, 1, *answer[40:50]]), set()

    def propose(output):
        predicted, found = follower.drafts(output, 4), suffix_drafts([9, *output], [], 4, 3, 4)
        source = "prediction" if follower.sure else "lookup" if found else "drafter"
        used.add(source)
        return {"prediction": predicted, "lookup": found, "drafter": [5] * 4}[source]

    llm = make_llm(Constant(5), speculative={"prompt_lookup_min": 3, "prompt_lookup_max": 4})
    output = tiny.run_one(llm, [9], tiny.params(60, prediction=follower.prediction, **options))
    assert output.token_ids == answer
    assert counts(output) == rounds_of(answer, propose, follower.commit)
    assert len(used) == 3


@pytest.mark.parametrize(
    ("keywords", "description"),
    [
        ({"ngram_prompt_lookup_max": 4}, "with n-gram lookup of 4 to 4 tokens"),
        (
            {"speculative_config": {"suffix_decoding_max_cached_requests": 0}},
            "with suffix lookup of 5 to 24 tokens in the request alone",
        ),
    ],
)
def test_lookup_keys_beside_a_model_add_lookup(target, keywords, description):
    keywords = {"model": target, "spec_model": target, "spec_tokens": 2, **keywords}
    assert f"{target}, {description}" in tiny.described(
        make_plan(EngineConfig.from_keywords(keywords))
    )


@pytest.mark.slow
def test_every_replica_drafts_from_every_response(make_llm, sibling, oracle):
    keys = {"suffix_decoding_max_tree_depth": 6, "prompt_lookup_min": 1}
    llm = make_llm(sibling, speculative=keys, data_parallel_size=2, pipeline_parallel_size=2)
    first = tiny.run_one(llm, [5], tiny.params(30))
    for output in tiny.run(llm, [[5], [5]], tiny.params(30)):
        assert output.token_ids == first.token_ids == oracle.greedy([5], 30)
        assert output.speculation.rounds <= 8 < first.speculation.rounds


@pytest.mark.slow
@pytest.mark.as_shipped("sizes", "optimised")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU backend's traps")
def test_taking_over_copies_no_cache_and_no_corpus(make_llm, target):
    make = functools.partial(make_llm, target, dtype="bfloat16", max_num_seqs=1)
    llm = make(speculative={"suffix_decoding_max_tree_depth": 4}, num_gpu_blocks_override=8192)
    compiled = tiny.decoding_burst(llm._plan, predictions=True)
    smallest = min(
        a.nbytes for a in jax.tree.leaves(tiny.engine(llm).runner._state) if a.size > 999
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20 < smallest
