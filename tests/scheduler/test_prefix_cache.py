"""A warm start gives the target's and the drafter's logits of a cold one."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jspec import DraftContext
from tests import learned, mtp, tiny
from tests.scripted import Constant

SHARED = tiny.prompt(48)
PROMPTS = [SHARED + tiny.prompt(length, seed=1) for length in (9, 1, 14)]


def generate(llm, prompts, max_tokens=6, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, tiny.params(max_tokens, logprobs=0, **options), use_tqdm=False)


def assert_exact(oracle, results):
    for result in results:
        for output in result.outputs:
            tokens = output.token_ids
            logits = oracle.logits(result.prompt_token_ids + tokens[:-1])[-len(tokens) :]
            actual = [step[t].logprob for step, t in zip(output.logprobs, tokens, strict=True)]
            expected = log_softmax(logits, -1)[np.arange(len(tokens)), tokens]
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def count_prefilled(llm, monkeypatch):
    counts, runner = {"prefill": 0, "catch_up": 0}, tiny.engine(llm).runner
    launch, catch_up = runner.launch, runner.catch_up

    def launching(program, batches, rounds):
        counts["prefill"] += sum(chunk.size for batch in batches for chunk in batch.chunks)
        return launch(program, batches, rounds)

    def catching_up(program, chunks):
        counts["catch_up"] += sum(chunk.size for own in chunks for chunk in own)
        return catch_up(program, chunks)

    monkeypatch.setattr(runner, "launch", launching)
    monkeypatch.setattr(runner, "catch_up", catching_up)
    return counts


def test_a_batch_and_its_samples_prefill_what_they_share_once(
    make_llm, sibling, oracle, monkeypatch
):
    llm = make_llm(sibling)
    counts = count_prefilled(llm, monkeypatch)
    results = generate(llm, PROMPTS[::2], n=2, temperature=1, seed=0)
    assert [result.num_cached_tokens for result in results] == [0, 32]
    assert counts == dict.fromkeys(counts, 57 + 9 + 30 + 14)
    assert_exact(oracle, results)
    tiny.assert_idle(llm)


def test_a_next_turn_starts_after_the_answer(make_llm, sibling, oracle):
    llm = make_llm(sibling)
    [first] = generate(llm, PROMPTS[:1], 20)
    [second] = results = generate(llm, [PROMPTS[0] + first.outputs[0].token_ids + [9, 9]])
    assert second.num_cached_tokens == 64
    assert_exact(oracle, results)


def test_what_is_not_reused(make_llm, sibling):
    def cached(llm, **options):
        return [generate(llm, PROMPTS[:1], **options)[0].num_cached_tokens for _ in range(2)]

    assert cached(make_llm(sibling, enable_prefix_caching=False)) == [0, 0]
    llm = make_llm(sibling)
    assert cached(llm, prompt_logprobs=0) == [0, 0]
    tiny.engine(llm).forget()
    assert cached(llm) == [0, 48]


def test_a_users_drafter_sees_every_token_unless_it_opts_in(make_llm, caplog):
    drafter = Constant(3)
    assert make_llm(drafter, enable_prefix_caching=True)._plan.reuse is None
    assert "set its shares_prefixes to True" in caplog.text
    drafter.shares_prefixes = True
    assert make_llm(drafter)._plan.reuse == "pages"


@pytest.mark.parametrize(
    ("model_type", "kind", "options"),
    [
        ("qwen3_next", "mtp", {}),
        tiny.extended("llama", "eagle3", {}),
        tiny.extended("llama", "medusa", {}),
        tiny.slow("llama", "dflash-sliding", {}),
        tiny.slow("glm_moe_dsa", "mtp", {}),
        tiny.extended("deepseek_v3", "two-mtp", {}),
        tiny.slow("gemma3_text", "sibling", {}),
        tiny.extended("qwen3_next", "sibling", {"pipeline_parallel_size": 2}),
    ],
)
def test_warm_logits_equal_cold_ones(
    make_llm, checkpoint, with_head, monkeypatch, tmp_path, model_type, kind, options
):
    depth = {"num_hidden_layers": 7} if kind in learned.LAYOUTS else {}
    prompts, ahead = PROMPTS, 1
    if kind == "two-mtp":  # One more token is shared, which is not enough for the second module.
        prompts, ahead = [[*SHARED, 7, *prompt[len(SHARED) :]] for prompt in PROMPTS], 2
        kind, depth = "mtp", {"modules": 2}
    folder = (with_head if model_type in mtp.TYPES else checkpoint)(model_type, **depth)
    drafter = {"mtp": lambda: folder, "sibling": lambda: checkpoint(model_type, noise=0.05)}.get(
        kind, lambda: learned.save(tmp_path, kind, folder)
    )()
    seen, sample = [], DraftContext.sample

    def spy(context, logits, drafts, step):
        arrays = step, context.lengths[0], context.limits[0], logits[0]
        jax.debug.callback(lambda *values: seen.append(jax.device_get(values)), *arrays)
        return sample(context, logits, drafts, step)

    def run(prompt):
        seen.clear()
        [result] = generate(llm, [prompt], 8)
        jax.effects_barrier()
        return result, {(int(n), int(step)): x for step, n, limit, x in seen if step < limit}

    monkeypatch.setattr(DraftContext, "sample", spy)
    keys = {"method": "draft_model"} if kind == "sibling" else {}
    # A size that no other test uses, so that this is traced with the spy.
    llm = make_llm(drafter, 2, model=folder, speculative=keys, block_size=6, **options)
    _, cold = run(prompts[2])
    tiny.engine(llm).forget()
    first, second = (run(prompt)[0] for prompt in prompts[:2])
    third, warm = run(prompts[2])

    # The token after the shared 48 differs, which costs their last page.
    needs_snapshot = llm._plan.reuse == "snapshots"
    assert needs_snapshot == (model_type in ("qwen3_next", "gemma3_text") or "sliding" in kind)
    cached = [result.num_cached_tokens for result in (first, second, third)]
    assert cached == [0, 0 if needs_snapshot else 42, 42]
    assert warm.keys() == cold.keys() and len(cold) > 3
    for place, logits in cold.items():
        np.testing.assert_allclose(warm[place], logits, atol=1e-4)

    tiny.engine(llm).forget()
    counts = count_prefilled(llm, monkeypatch)
    samples = generate(llm, prompts[2:], n=4)
    assert counts["prefill"] == len(prompts[2]) + 3 * (1 + ahead)
    assert_exact(tiny.Oracle(folder), [second, third, *samples])
    tiny.assert_idle(llm)
