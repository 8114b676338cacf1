"""On every kind of mesh, the output is one device's, and each device holds only its share."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jspec import Drafter, Proposal
from jspec.__main__ import main
from jspec.models import _pipeline
from jspec.plan.memory import size_of
from jspec.sharding import STAGE
from tests import tiny
from tests.quantizers import quantize_checkpoint
from tests.scripted import Scripted

pytestmark = pytest.mark.skipif(jax.device_count() < 16, reason="needs 16 devices")

PROMPTS = [tiny.prompt(70), [5], tiny.prompt(20)]
WIDE = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8, "attention_bias": True}
THIRDS = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 48}
SHARING = {"num_hidden_layers": 4, "indexer_types": ("full", "shared", "shared", "full")}


def mesh(tensor=1, stages=1, experts=False, replicas=1):
    return {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": stages,
        "data_parallel_size": replicas,
        "enable_expert_parallel": experts,
    }


def held(llm):
    """The bytes that are really on each device."""
    runner, sizes = tiny.engine(llm).runner, collections.Counter()
    for array in jax.tree.leaves((runner.weights.arrays, runner._state)):
        for shard in array.addressable_shards:
            sizes[shard.device] += shard.data.nbytes
    return sizes


@pytest.mark.parametrize(
    ("model_type", "sizes", "options", "draft_ways"),
    [
        ("llama", WIDE, mesh(16), 1),
        tiny.extended("llama", THIRDS, mesh(6), 3),
        tiny.slow("gpt2", {"vocab_size": 301}, mesh(4), None),
        tiny.slow("gpt_oss", {}, mesh(4), 2),
        tiny.slow("qwen3_next", {}, mesh(2, 2, experts=True), 1),
        tiny.slow("deepseek_v3", {}, mesh(2, experts=True, replicas=2), None),
        tiny.extended("gpt_oss", {}, mesh(1, 2, experts=True, replicas=4), 1),
        tiny.extended("glm_moe_dsa", SHARING, mesh(2, 3), 1),
    ],
)
@pytest.mark.as_shipped("options")
def test_output_is_one_devices(
    make_llm, tmp_path, monkeypatch, model_type, sizes, options, draft_ways
):
    folder = tiny.save(tmp_path / "target", model_type, **sizes)
    sibling = tiny.save(tmp_path / "drafter", model_type, noise=0.05, **sizes)
    keys = {"method": "draft_model", "draft_tensor_parallel_size": draft_ways}
    llm = make_llm(sibling, 2, model=folder, speculative=keys, **options)

    oracle, seeded = tiny.Oracle(folder), tiny.params(12, temperature=1, seed=3)
    greedy, sampled = (tiny.run(llm, PROMPTS, params) for params in (tiny.params(12), seeded))
    monkeypatch.setattr("jspec.executor.sampling_inputs.COMPILE_EVERY_OPTION", False)
    single = make_llm(model=folder)
    assert [o.token_ids for o in greedy] == [oracle.greedy(prompt, 12) for prompt in PROMPTS]
    assert [o.token_ids for o in sampled] == [
        o.token_ids for o in tiny.run(single, PROMPTS, seeded)
    ]
    assert all(sum(o.speculation.accepted for o in outputs) > 6 for outputs in (greedy, sampled))

    plan, bytes_held = llm._plan, held(llm)
    assert len(bytes_held) == plan.config.num_devices
    assert set(bytes_held.values()) == {plan.memory.total - plan.memory.parts["temporaries"]}
    if options["pipeline_parallel_size"] == 1:  # With so few layers, stages are mostly idle slots.
        assert size_of(plan.target) < 0.6 * size_of(single._plan.target)


@pytest.mark.parametrize("stages", [2, tiny.extended(1)])
def test_replicas_share_out_the_requests(make_llm, sibling, oracle, stages):
    """One of them ends long before the other, and must not leave it waiting."""
    llm = make_llm(sibling, max_num_seqs=1, **mesh(stages=stages, replicas=2))
    requests = [tiny.params(count, prompt_logprobs=0) for count in (5, 20, 9)]
    stream = llm.stream([{"prompt_token_ids": prompt} for prompt in PROMPTS], requests)
    results = [next(stream)]
    assert [len(s.running) + len(s.waiting) for s in tiny.engine(llm).schedulers] == [2, 1]
    results += stream
    for index, (prompt, request) in enumerate(zip(PROMPTS, requests, strict=True)):
        own = [r.outputs[0].token_ids for r in results if r.request_id == str(index)]
        assert [t for tokens in own for t in tokens] == oracle.greedy(prompt, request.max_tokens)
    tiny.assert_idle(llm)


def test_a_dense_layer_has_two_all_reduces_and_greedy_gathers_no_logits(make_llm, oracle):
    drafter = Scripted(PROMPTS[2] + oracle.greedy(PROMPTS[2], 9), (3, 0))
    llm = make_llm(jax.device_put(drafter, jax.devices()[0]), **mesh(2))
    output = tiny.run_one(llm, PROMPTS[2], tiny.params(9))
    assert output.token_ids == oracle.greedy(PROMPTS[2], 9)
    assert 0 < output.speculation.accepted < output.speculation.drafted
    text = tiny.decoding_burst(llm._plan, rows=4).as_text()
    collectives = re.findall(r"= \w+\[([\d,]+)\]\S* (all-\w+|collective-\w+)\(", text)
    assert sorted(kind for _, kind in collectives) == ["all-gather"] + ["all-reduce"] * (2 * 2 + 1)
    assert all(np.prod(list(map(int, shape.split(",")))) <= 4 * 5 * 32 for shape, _ in collectives)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_", "options"), [("awq", mesh(4)), tiny.extended("modelopt-nvfp4", mesh(2, 2))]
)
def test_groups_that_the_mesh_would_cut(make_llm, checkpoint, tmp_path, format_, options):
    """An expert's 16 inputs are one group. The checkpoint goes through Orbax on the way."""
    twin = quantize_checkpoint(checkpoint("qwen3_moe"), tmp_path / "source", format_)
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "orbax")]) == 0
    llm = make_llm(model=tmp_path / "orbax", dtype="float32", kernels="interpret", **options)
    expected = tiny.Oracle(twin).greedy(PROMPTS[2], 12)
    assert tiny.run_one(llm, PROMPTS[2], tiny.params(12)).token_ids == expected
    assert llm._plan.target.layers[-1].mlp.experts.down_proj.weight.get_value().group_size < 16


@pytest.mark.parametrize(
    ("format_", "options"),
    [
        tiny.slow("gptq-sorted", mesh(4)),
        tiny.extended("ct-sorted", mesh(2, 2, experts=True) | {"kernels": "interpret"}),
    ],
)
def test_groups_that_are_scattered_over_the_devices(
    make_llm, checkpoint, tmp_path, format_, options
):
    source = checkpoint("qwen3_moe", moe_intermediate_size=32)
    twin = quantize_checkpoint(source, tmp_path / "source", format_)
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "orbax")]) == 0
    assert '"format_version": 2' in (tmp_path / "orbax" / "jspec.json").read_text()
    llm = make_llm(model=tmp_path / "orbax", dtype="float32", **options)
    expected = tiny.Oracle(twin).greedy(PROMPTS[2], 12)
    assert tiny.run_one(llm, PROMPTS[2], tiny.params(12)).token_ids == expected


@pytest.mark.slow
def test_a_hybrids_kernels_serve_replicas_that_pool_their_experts(make_llm, checkpoint):
    oracle = tiny.Oracle(folder := checkpoint("qwen3_next"))
    expected = [oracle.greedy(prompt, 9) for prompt in PROMPTS]
    drafter = Scripted(PROMPTS[0] + expected[0], (3, 0, 1))
    llm = make_llm(drafter, model=folder, kernels="interpret", **mesh(2, experts=True, replicas=2))
    outputs = tiny.run(llm, PROMPTS, tiny.params(9))
    assert [output.token_ids for output in outputs] == expected
    assert 0 < outputs[0].speculation.accepted < outputs[0].speculation.drafted


@pytest.mark.as_shipped("sizes")
def test_taps_cross_the_stages_which_overlap_in_prefill(make_llm, checkpoint, monkeypatch):
    taps, ticks = [], ([], [], [])

    class Tapping(Drafter):
        taps = (0, 1, 2)

        def observe(self, state, seen):
            if not seen.proposed:
                jax.debug.callback(lambda x: taps.append(np.asarray(x)), jnp.stack(seen.taps))
            return state

        def propose(self, state, context):
            return Proposal(context.last_tokens(context.num_drafts)), state

    def note(stage, busy, start):
        ticks[stage].append(int(start) if busy else None)

    def spy(slot, block, layers, busy, *rest):
        jax.debug.callback(note, jax.lax.axis_index(STAGE), busy, block.starts[0])
        return run_slot(slot, block, layers, busy, *rest)

    run_slot = _pipeline.run_slot
    monkeypatch.setattr(_pipeline, "run_slot", spy)
    folder, prompt = checkpoint(num_hidden_layers=3), tiny.prompt(90)
    llm = make_llm(Tapping(), model=folder, max_num_batched_tokens=96, **mesh(stages=3))
    tiny.run_one(llm, prompt, tiny.params(1))
    jax.effects_barrier()

    states = tiny.Oracle(folder).model(torch.tensor([prompt[:-1]]), output_hidden_states=True)
    expected = torch.cat(states.hidden_states[:3]).detach()
    np.testing.assert_allclose(taps[0].reshape(3, -1, 32)[:, :89], expected, atol=1e-4)
    width = llm._plan.memory.chunk_width
    assert (2 * width, width, 0) in zip(*ticks, strict=True)  # All three are busy at once.
