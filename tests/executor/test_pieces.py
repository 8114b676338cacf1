"""A deep model's programs are compiled in pieces, and later whole."""

from concurrent.futures import wait
from dataclasses import replace

import jax
import numpy as np
import pytest

from jspec import Drafter, Proposal
from jspec.api.config import EngineConfig
from jspec.decode.burst import burst
from jspec.engine.buckets import Buckets
from jspec.engine.dispatch import Dispatcher
from jspec.executor import runner
from jspec.executor.compiler import Compiler, ProgramKey
from jspec.executor.piecewise import Piecewise
from jspec.plan import forms, make_plan
from jspec.plan.hardware import PROCESS_BYTES
from jspec.plan.memory import size_of
from jspec.scheduler.batch import Capacity
from tests import tiny
from tests.sharding.test_meshes import mesh

PROMPTS = [tiny.prompt(70), [5], tiny.prompt(20)]


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr(forms, "_MOST_SHALLOW", 0)
    monkeypatch.setattr(forms.Forms, "gains_whole", lambda *_, **__: False)


def addresses(llm):
    """Where the target's caches lie, apart from counters."""
    caches = jax.tree.leaves(tiny.engine(llm).runner._state.cache)
    return [a.addressable_data(0).unsafe_buffer_pointer() for a in caches if a.ndim > 2]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", mesh()),
        tiny.slow("qwen3_next", mesh(2, 2)),
        tiny.slow("llama", mesh(replicas=2)),
        tiny.extended("gpt_oss", mesh(2, experts=True, replicas=2)),
        tiny.extended("glm_moe_dsa", mesh()),
        tiny.extended("qwen4_moe_text", {"engram_config": {"cpu_offload": True}}),
    ],
)
def test_pieces_give_the_targets_tokens_and_update_its_caches_in_place(
    make_llm, checkpoint, in_pieces, model_type, options
):
    if jax.device_count() < 4 and options != mesh():
        pytest.skip("needs 4 devices")
    folder, sibling = checkpoint(model_type), checkpoint(model_type, noise=0.05)
    with make_llm(
        sibling, 2, model=folder, speculative={"method": "draft_model"}, **options
    ) as llm:
        before, oracle = addresses(llm), tiny.Oracle(folder)
        outputs = tiny.run(llm, PROMPTS, tiny.params(12))
        assert [o.token_ids for o in outputs] == [oracle.greedy(prompt, 12) for prompt in PROMPTS]
        assert sum(o.speculation.accepted for o in outputs) > 6
        assert {type(program) for program in tiny.bursts(llm).values()} == {Piecewise}
        assert addresses(llm) == before


class Tapping(Drafter):
    """Keeps the states of the last token that it has seen, in each row's slot."""

    taps = (0, 1, 2)

    def init_state(self, layout):
        return jax.numpy.zeros((layout.num_slots, 3, 32))

    def observe(self, state, seen):
        last = jax.numpy.stack(seen.taps, 2)[np.arange(len(seen.slots)), seen.block.counts - 1]
        slots = jax.numpy.where(seen.block.counts > 0, seen.slots, len(state))
        return state.at[slots].set(last, mode="drop")

    def propose(self, state, context):
        return Proposal(context.last_tokens(1)), state


@pytest.mark.slow
def test_a_drafter_sees_the_states_between_pieces(make_llm, oracle, in_pieces):
    with make_llm(Tapping(), 1, max_num_seqs=1) as llm:
        tokens = PROMPTS[2] + tiny.run_one(llm, PROMPTS[2], tiny.params(5)).token_ids[:-1]
        [[seen]] = [a for a in jax.tree.leaves(tiny.engine(llm).runner._state) if a.ndim == 3]
    np.testing.assert_allclose(seen, [states[-1] for states in streams(oracle, tokens)], atol=1e-4)


def streams(oracle, tokens):
    """As it enters each layer, and leaves the last."""
    found, inner = [], oracle.model.model
    keep = lambda _, inputs: found.append(inputs[0][0].numpy())  # noqa: E731
    hooks = [part.register_forward_pre_hook(keep) for part in [*inner.layers, inner.norm]]
    oracle.logits(tokens)
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [("gemma3_text", 2), tiny.slow("qwen3_next", 2), tiny.slow("qwen3_moe", 2)],
)
def test_what_is_compiled_does_not_grow_with_depth(checkpoint, tmp_path, model_type, kinds):
    def operations(layers):
        pattern = tiny.DEFAULTS[model_type].get("layer_types")
        types = {"layer_types": pattern * (layers // 2)} if pattern else {}
        folder = tiny.copy(checkpoint(model_type), tmp_path, num_hidden_layers=layers, **types)
        plan = make_plan(EngineConfig.from_keywords({"model": folder, "load_format": "dummy"}))
        first = Dispatcher(plan, compiling := Compiler(plan)).first_programs()[0]
        texts = [piece.as_text() for piece in compiling.lower_in_pieces(first).pieces]
        assert sum("@jit_layer" in text for text in texts) == kinds
        return [text.count("stablehlo.") for text in texts]

    assert operations(8) == operations(80)


@pytest.mark.as_shipped("sizes", "options")
def test_programs_that_prefill_more_share_the_piece_that_samples(target):
    plan = make_plan(EngineConfig.from_keywords({"model": target}))
    first = Dispatcher(plan, compiling := Compiler(plan)).first_programs()[0]
    larger = Buckets(plan).packed(1, first.settings)[2]
    few, many = (compiling.compile_in_pieces(key).pieces for key in (first, larger))
    assert larger.capacity.tokens > first.capacity.tokens and set(few) != set(many)
    assert max(few, key=lambda piece: len(piece.as_text())) in many


def test_whole_programs_take_only_the_memory_that_the_plan_shows(checkpoint, tmp_path, monkeypatch):
    folder = tiny.copy(checkpoint(), tmp_path, num_hidden_layers=8)
    plan = make_plan(EngineConfig.from_keywords({"model": folder, "load_format": "dummy"}))
    room = 20 * forms._LAYER_BYTES
    plan = replace(plan, memory=replace(plan.memory, budget=plan.memory.total + room))
    assert forms.Forms(plan).process_bytes == PROCESS_BYTES + room

    monkeypatch.setattr(Compiler, "compile", lambda *_: "whole")
    monkeypatch.setattr(Compiler, "compile_in_pieces", lambda *_: "pieces")
    compiling = Compiler(plan)
    *early, late = (ProgramKey(burst, Capacity(rows), plan.settings) for rows in (1, 2, 4, 8))
    compiling.start(late)
    for program in early:
        compiling.start(program, final=True)
    compiling.start_whole(late)
    assert list(map(compiling.result, early)) == ["whole", "whole", "pieces"]
    assert compiling.result(late) == "pieces" and not (compiling.wholes or compiling.provisional)


@pytest.mark.as_shipped("sizes", "optimised")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is the CPU backend's trap")
@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        tiny.extended("qwen3_next"),
        *map(tiny.extended, ["glm_moe_dsa", *tiny.HYBRIDS]),
    ],
)
def test_a_layer_that_prefills_beside_decoding_copies_no_cache(checkpoint, model_type):
    options = {"model": checkpoint(model_type), "num_gpu_blocks_override": 2**16}
    plan = make_plan(EngineConfig.from_keywords(options | {"max_num_seqs": 2**14}))
    first = Dispatcher(plan, compiling := Compiler(plan)).first_programs()[0]
    layers = [p for p in compiling.lower_in_pieces(first).pieces if "@jit_layer" in p.as_text()]
    least = min(size_of(a) for a in jax.tree.leaves(compiling.state.cache) if a.ndim > 2)
    assert first.capacity.tokens and first.capacity.rows
    assert max(layer.compile().memory_analysis().temp_size_in_bytes for layer in layers) < least


@pytest.mark.background
def test_the_whole_program_takes_over_in_the_midst_of_an_answer(make_llm, oracle, monkeypatch):
    monkeypatch.setattr(forms, "_MOST_SHALLOW", 0)
    monkeypatch.setattr(forms.Forms, "gains_whole", lambda *_, **__: True)
    monkeypatch.setattr(forms, "_MOST_DIRECT", 0)
    monkeypatch.setattr(runner, "_TRIAL_ON_CPU", 0)
    with make_llm() as llm:
        engine, tokens, kinds = tiny.engine(llm), [], []
        engine.stepper.max_rounds = 2
        for result in llm.stream({"prompt_token_ids": PROMPTS[2]}, tiny.params(20)):
            tokens += result.outputs[0].token_ids
            kinds += map(type, tiny.bursts(llm).values())
            wait(
                [*engine.runner.compiler.started.values(), *engine.runner.compiler.wholes.values()]
            )
    assert tokens == oracle.greedy(PROMPTS[2], 20)
    assert (kinds[0], kinds[-1]) == (Piecewise, jax.stages.Compiled)
