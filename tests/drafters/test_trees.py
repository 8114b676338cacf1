"""Trees in the engine: every kind of cache, every drafter, and every option."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jspec import DraftContext, SetupError, StructuredOutputsParams
from jspec.api.config import EngineConfig
from jspec.engine.draft_control import Budget, Choice, DraftControl
from jspec.engine.draft_lengths import DraftLengths
from jspec.executor.inputs import InputBuilder
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from tests import learned, mtp, tiny
from tests.drafters import spy
from tests.drafters.test_every_target import EXTRA, OPTIONS, PROMPTS, expected
from tests.scripted import Constant
from tests.trees import Forked

TREE = {"num_tree_nodes": 12}
MESH = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "data_parallel_size": 2}


def total(outputs, name):
    return sum(getattr(output.speculation, name) for output in outputs)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_next", {}),
        tiny.slow("gpt_oss", {}),
        tiny.slow("glm_moe_dsa", {}),
        tiny.slow("qwen3_5_text", {"kernels": "interpret"}),
        tiny.slow("qwen3_5_moe_text", MESH),
        *(tiny.extended(model_type, {}) for model_type in tiny.EVERY),
        *(tiny.extended(model_type, {"kernels": "interpret"}) for model_type in tiny.HYBRIDS),
        tiny.extended("minimax_m2", MESH),
        tiny.extended("gemma4_text", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        *(
            pytest.param(kind, {"kernels": "pallas"}, marks=[pytest.mark.slow, pytest.mark.gpu])
            for kind in tiny.DEFAULTS
        ),
    ],
    ids=str,
)
def test_output_is_the_targets_own(make_llm, checkpoint, with_head, model_type, options):
    make = with_head if model_type in mtp.TYPES else checkpoint
    texts, logprobs = expected(folder := make(model_type, **EXTRA.get(model_type, {})))
    llm = make_llm(Forked(texts), model=folder, speculative=TREE, **OPTIONS, **options)
    for _ in range(2):
        outputs = tiny.run(llm, PROMPTS, tiny.params(24, logprobs=0))
        for output, text, exact in zip(outputs, texts, logprobs, strict=True):
            assert output.token_ids == text[-24:]
            pairs = zip(output.logprobs, output.token_ids, strict=True)
            np.testing.assert_allclose([step[t].logprob for step, t in pairs], exact, atol=1e-4)
            assert output.speculation.branched > 0
        assert total(outputs, "accepted") < total(outputs, "drafted")
    assert tiny.preemptions(llm) > 0 or options is MESH
    tiny.assert_idle(llm)


@pytest.fixture(scope="module")
def branching(make_llm, sibling):
    """A random model is so unsure that it would give all its nodes to the anchor."""
    return make_llm(sibling, speculative=TREE | {"speculative_eagle_topk": 3})


def test_a_tree_of_depth_one_is_a_choice_of_next_tokens(make_llm, sibling, oracle):
    llm, prompt = make_llm(sibling, 1, speculative={"num_tree_nodes": 4}), tiny.prompt(9)
    output = tiny.run_one(llm, prompt, tiny.params(30))
    assert output.token_ids == oracle.greedy(prompt, 30)
    assert output.speculation.branched > 0 and list(output.tree.parents) == [-1] * 4


def test_a_cached_prefix_holds_the_path_that_was_accepted(branching, oracle):
    prompt = tiny.prompt(9)
    first = tiny.run_one(branching, prompt, tiny.params(45))
    assert first.speculation.branched > 0
    longer = {"prompt_token_ids": prompt + first.token_ids}
    [result] = branching.generate(longer, tiny.params(30), use_tqdm=False)
    assert result.num_cached_tokens == 48 and result.outputs[0].speculation.branched > 0
    assert first.token_ids + result.outputs[0].token_ids == oracle.greedy(prompt, 75)


def test_options_follow_each_nodes_path(branching, plain):
    """With a seed, even a sample is that of plain decoding."""
    options = [
        {"temperature": 1.0, "seed": 1},
        {"temperature": 0.7, "seed": 2, "top_k": 20, "top_p": 0.8, "frequency_penalty": 1.5},
        {"repetition_penalty": 1.8, "presence_penalty": 0.4, "logit_bias": {7: 3, 8: 3}},
        {"logit_bias": {9: 6}, "stop_token_ids": [9], "min_tokens": 25},
    ]
    requests = [tiny.params(60, logprobs=2, **own) for own in options]
    prompts = [tiny.prompt(6, seed) for seed in range(4)]
    outputs, plainly = (tiny.run(llm, prompts, requests) for llm in (branching, plain))
    for output, other in zip(outputs, plainly, strict=True):
        assert output.token_ids == other.token_ids and output.speculation.branched > 0
        assert output.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-3)
        assert [list(step) for step in output.logprobs] == [list(step) for step in other.logprobs]
    assert outputs[3].stop_reason == 9


@pytest.mark.slow
def test_so_does_a_grammar(branching, plain):
    pattern = "([xy]{2}1|1,[xy]){14}"
    bias = dict.fromkeys(tiny.tokenizer().encode("xy1,"), 9)  # Or no deep draft would be allowed.
    form = StructuredOutputsParams(regex=pattern)
    requests = [tiny.params(60, structured_outputs=form, ignore_eos=False, logit_bias=bias)] * 2
    prompts = [tiny.prompt(6, seed) for seed in range(2)]
    outputs, plainly = (tiny.run(llm, prompts, requests) for llm in (branching, plain))
    assert [output.token_ids for output in outputs] == [output.token_ids for output in plainly]
    assert all(re.fullmatch(pattern, output.text) for output in outputs)
    assert total(outputs, "branched") > 0 and len(outputs[0].speculation.accepted_by_position) > 1


@pytest.mark.slow
def test_noise_that_has_shaped_a_tree_is_not_drawn_again(make_llm, sibling, monkeypatch):
    """A chain would otherwise judge those positions by fresh noise, which is slightly biased."""
    seen, decode = [], InputBuilder.decode
    branching = make_llm(sibling, speculative=TREE, seed=None)
    branching._entropy = np.random.default_rng(0)

    def record(self, batch, rows, flags, *rest):
        inputs = decode(self, batch, rows, flags, *rest)
        if batch.decoding:
            seen.append((inputs.lengths[0], flags.num_nodes, inputs.sampling.randomness.coupled[0]))
        return inputs

    monkeypatch.setattr(InputBuilder, "decode", record)
    monkeypatch.setattr(DraftLengths, "allowed", lambda *_: (Budget(4, 0 if seen else 12),))
    monkeypatch.setattr(tiny.engine(branching).stepper, "max_rounds", 1)
    monkeypatch.setattr(tiny.engine(branching).stepper, "overlap", False)
    within = []
    for seed in range(8):
        seen.clear()
        tiny.run_one(branching, tiny.prompt(9, seed), tiny.params(20, temperature=0.3))
        (start, nodes, coupled), *chains = seen
        assert nodes and coupled and not chains[-1][2]
        within += [coupled for length, _, coupled in chains if length < start + 4]
    assert within and all(within)


def test_a_rounds_tree_is_drawn_with_its_path_marked(branching):
    output = tiny.run_one(branching, tiny.prompt(9), tiny.params(45))
    tree, drawn = output.tree, repr(output.tree).splitlines()
    path = [tree.token_ids[node] for node in tree.accepted]
    assert [tree.parents[node] for node in tree.accepted] == [-1, *tree.accepted[:-1]]
    assert any(output.token_ids[at : at + len(path)] == path for at in range(45))
    assert len(drawn) == 12 and sum(line.endswith("✓") for line in drawn) == len(path) > 1
    tree.texts[0] = "<b>"
    assert "<b>" not in tree._repr_html_() and "&lt;b&gt;" in tree._repr_html_()


@pytest.mark.parametrize("method", ["ngram", tiny.slow("suffix")])
def test_lookup_branches_where_matches_disagree(make_llm, oracle, method):
    """The prompt has the answer's start, and then twice a wrong end to it, which wins the vote."""
    bias, wrong = {7: 100, 8: 100, 9: 100}, 11
    llm = make_llm(method, 3, speculative=TREE | {"prompt_lookup_min": 1})
    prompt = [t for first in bias for second in (*bias, wrong, wrong) for t in (first, second, 12)]
    output = tiny.run_one(llm, prompt, tiny.params(30, logit_bias=bias))
    text = prompt + output.token_ids
    assert output.token_ids == (7 + oracle.logits(text)[-31:-1, 7:10].argmax(1)).tolist()
    assert output.speculation.branched > 0


def node_logits(make_llm, monkeypatch, texts, shortest=0, deepest=2):
    """The text, path and logits of each node that a drafter expands. Some are made right."""
    truths, seen = jnp.array([np.resize(text, 2 * tiny.CONTEXT) for text in texts]), []

    def steer(context, logits, paths, step):
        text = context.tokens(np.arange(context.max_length)[None])
        limits = context.limits * (context._room >= context.num_nodes)
        arrays = text, context.lengths, limits, paths, logits
        jax.debug.callback(lambda *values: seen.append(jax.device_get(values)), step, *arrays)
        position = context.lengths + step
        truth = truths[(text[:, :1] == truths[None, :, 0]).argmax(1), position]
        tokens = (truth[:, None] + jnp.arange(2)[None] - position[:, None] % 3) % tiny.VOCAB
        shape = (*logits.shape[:2], 2)
        chances = jnp.broadcast_to(jnp.log(jnp.array([0.55, 0.4])), shape)
        return chances, jnp.broadcast_to(tokens[:, None], shape)

    monkeypatch.setattr(DraftContext, "candidates", steer)
    llm = make_llm(**spy.SIZES)
    outputs = tiny.run(llm, spy.PROMPTS, tiny.params())
    jax.effects_barrier()
    assert [output.token_ids for output in outputs] == [text[-20:] for text in texts]
    assert total(outputs, "branched") > 0 and tiny.preemptions(llm) > 0
    records = [
        (text[:length].tolist(), path[:step].tolist(), logits)
        for step, *rows in seen
        for text, length, limit, paths, beam in zip(*rows, strict=True)
        for path, logits in zip(paths, beam, strict=True)
        if step < limit and (path >= 0).sum() == step and length > shortest
    ]
    assert len(records) > 30 and max(len(path) for _, path, _ in records) == deepest
    return records[::2]


@functools.cache
def texts_of(target):
    return [prompt + tiny.Oracle(target).greedy(prompt, 20) for prompt in spy.PROMPTS]


SLOW = "eagle3", "dspark-rnn", "medusa"  # DSpark branches from DFlash's block.


@pytest.mark.parametrize(
    "name", [(tiny.slow if name in SLOW else tiny.extended)(name) for name in learned.LAYOUTS]
)
def test_a_learned_drafters_nodes_have_the_logits_of_their_paths(
    make_llm, checkpoint, monkeypatch, tmp_path, name
):
    target = checkpoint(num_hidden_layers=7)
    folder = learned.save(tmp_path, name, target)
    make = functools.partial(make_llm, folder, 3, model=target, speculative=TREE)
    oracle = learned.Restated(folder, name, target)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(target)):
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        tiny.slow("glm_moe_dsa", {"index_share_for_mtp_iteration": True}),
        *(tiny.extended(model_type, {}) for model_type in mtp.TYPES),
    ],
)
def test_so_have_an_mtp_heads(make_llm, with_head, monkeypatch, model_type, options):
    oracle = mtp.HeadOracle(folder := with_head(model_type, **options))
    make = functools.partial(make_llm, folder, 3, model=folder, speculative=TREE)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(folder)):
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_so_have_several_mtp_modules(make_llm, with_head, monkeypatch):
    oracle = mtp.HeadOracle(folder := with_head("glm4_moe", 3), 3)
    make = functools.partial(make_llm, folder, 4, model=folder, speculative=TREE)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(folder), 3, 3):
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=1e-4)


@pytest.mark.adaptive
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [tiny.slow("qwen3_5_text", {"prompt_lookup_min": 1}), tiny.extended("gemma3_text", {})],
)
def test_so_have_a_draft_models_between_chains_and_plain_rounds(
    make_llm, checkpoint, target, monkeypatch, model_type, keys
):
    """The hybrid shares its trees with lookup."""
    folder, turns = checkpoint(model_type), itertools.cycle([-1, -1, -3, -1, -1, 0])
    monkeypatch.setattr(DraftControl, "choose", lambda _, __, ks, **___: Choice(ks[next(turns)]))
    make = functools.partial(make_llm, folder, 3, speculative=TREE | keys)
    oracle = tiny.Oracle(folder)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(target)):
        exact = log_softmax(oracle.logits(text + path)[-1])
        np.testing.assert_allclose(log_softmax(logits), exact, atol=2e-4)


@pytest.mark.parametrize(
    ("keys", "nodes", "children"),
    [
        ({"num_tree_nodes": 12}, 12, 32),
        ({"speculative_num_steps": 4, "speculative_num_draft_tokens": 9}, 8, 32),
        ({"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}, 15, 4),
        ({"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 5}, 0, 1),
        ({"adaptive": False}, 0, 32),
    ],
)
def test_the_keys_that_ask_for_a_tree(target, sibling, keys, nodes, children):
    plan = planned(target, {"model": sibling, **keys})
    assert (plan.memory.nodes_for(1), plan.settings.num_children) == (nodes, children)
    assert ("trees of up to" in tiny.described(plan)) == bool(nodes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_tree_nodes": 65}, "num_tree_nodes"),
        ({**TREE, "rejection_sample_method": "block"}, "only to chains"),
        ({**TREE, "speculative_eagle_topk": 1}, "contradicts num_tree_nodes"),
        ({**TREE, "speculative_num_draft_tokens": 12}, r"must be num_tree_nodes \+ 1"),
        ({"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 9}, "tokens to 5"),
        ({"speculative_num_steps": 2}, "contradicts num_speculative_tokens"),
        ({**TREE, "model": Constant(3)}, "Constant drafts only chains"),
    ],
)
def test_those_that_cannot_be_honoured_are_refused(target, sibling, keys, message):
    with pytest.raises(SetupError, match=message):
        planned(target, {"model": sibling, **keys})


@pytest.mark.adaptive
def test_nodes_are_budgeted_for_the_batch():
    def memory(**keys):
        keys, hardware = {"model": "ngram", **keys}, Hardware.named("H100", 0.9)
        return planned(tiny.CONFIGS / "Qwen--Qwen3-8B", keys, hardware, load_format="dummy").memory

    usual, wide, chains = memory(), memory(num_tree_nodes=64), memory(num_tree_nodes=0)
    assert [usual.nodes_for(rows) for rows in (1, 4, 16, 32, 64)] == [63, 63, 15, 7, 0]
    assert usual.parts == wide.parts == chains.parts
    assert memory(rejection_sample_method="block").nodes_for(1) == chains.nodes_for(1) == 0


def planned(model, keys, hardware=None, **options):
    keywords = {"model": model, "speculative_config": {"num_speculative_tokens": 4, **keys}}
    return make_plan(EngineConfig.from_keywords(keywords | options), hardware)
