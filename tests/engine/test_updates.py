"""Weights replaced in a running engine, and sleep. transformers is the oracle."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
from flax import nnx
from safetensors.numpy import load_file

from jspec import LLM, JspecError, SetupError
from jspec.api.config import EngineConfig
from jspec.convert import named_tensors
from jspec.executor.weights import DeviceWeights
from jspec.loader.update import plan_update
from jspec.plan import make_plan
from tests import tiny

PROMPT = tiny.prompt(37)
QUERY = "model.layers.0.self_attn.q_proj.weight"
PARAMS = tiny.params(8, logprobs=0)


def arrays_of(folder):
    return load_file(folder / "model.safetensors")


def assert_follows(llm, oracle):
    [result] = llm.generate([PROMPT], PARAMS, use_tqdm=False)
    tokens = result.outputs[0].token_ids
    expected = scipy.special.log_softmax(oracle.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1], -1)
    assert tokens == expected.argmax(-1).tolist()
    found = [step[t].logprob for step, t in zip(result.outputs[0].logprobs, tokens, strict=True)]
    np.testing.assert_allclose(found, expected.max(-1), atol=1e-4)
    return result


@pytest.fixture(scope="module")
def other(sibling):
    return tiny.Oracle(sibling)


@pytest.fixture(scope="module")
def shared(make_llm, sibling):
    with make_llm(sibling) as llm:
        yield llm


@pytest.fixture
def llm(shared, target):
    shared.wake_up()
    shared.update_weights(target, "first")
    return shared


def test_an_update_compiles_nothing_drops_prefixes_and_frees_the_old(llm, oracle, other):
    before = assert_follows(llm, oracle)
    assert assert_follows(llm, oracle).num_cached_tokens
    runner = tiny.engine(llm).runner
    programs, old = dict(runner.ready), jax.tree.leaves(runner.weights.modules.target)
    llm.update_weights(other.model, "second")
    after = assert_follows(llm, other)
    assert (before.weight_version, after.weight_version) == ("first", "second")
    assert not after.num_cached_tokens
    assert runner.ready == programs
    assert all(array.is_deleted() for array in old)


def test_a_flax_state_is_copied_and_not_shared(llm, sibling, other):
    flat = {}
    for name, values in arrays_of(sibling).items():
        *path, _ = name.split(".")
        leaf = "scale" if values.ndim == 1 else "embedding" if "embed" in name else "kernel"
        flat[*path, leaf] = nnx.Param(jnp.array(values.T if leaf == "kernel" else values))
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        llm.update_weights(state := nnx.from_flat_state(flat))
    for array in jax.tree.leaves(state):
        array.delete()
    assert assert_follows(llm, other).weight_version.isdecimal()
    with pytest.raises(SetupError, match="deleted or donated"):
        llm.update_weights(state)


def test_vllms_calls_take_parts_from_a_reused_buffer(llm, sibling, oracle, other):
    def reusing(pairs):
        for name, values in pairs:
            yield name, (buffer := torch.tensor(values))
            buffer.zero_()

    llm.init_weight_transfer_engine({"init_info": {}})
    llm.start_weight_update()
    for half in 0, 1:
        pairs = list(arrays_of(sibling).items())[half::2]
        llm.update_weights({"update_info": {"weights": reusing(pairs)}})
    assert_follows(llm, oracle)
    llm.finish_weight_update("v7")
    assert assert_follows(llm, other).weight_version == llm.get_weight_version() == "v7"


def test_a_drafter_that_becomes_the_target_is_always_right(llm, target, sibling, oracle):
    def rejected(folder):
        llm.start_draft_weight_update()
        llm.update_weights(folder)
        llm.finish_weight_update()
        drafts = assert_follows(llm, oracle).outputs[0].speculation
        return drafts.drafted - drafts.accepted

    assert rejected(target) == 0 < rejected(sibling)
    assert llm.get_weight_version() == "first"


def test_bad_weights_change_nothing(llm, sibling, checkpoint, oracle):
    good = arrays_of(sibling)
    for bad, message in [
        (good | {QUERY: good[QUERY][1:]}, r"q_proj.weight is \[31, 32\], not \[32, 32\]"),
        (good | {QUERY: good[QUERY].astype(np.int8)}, "is int8"),
        (good | {"model.nrom.weight": good[QUERY]}, "unknown names: model.nrom.weight"),
        (good | {QUERY: [1.0]}, "has no values"),
        (checkpoint(num_hidden_layers=1), "lack tensors: model.layers.1"),
        ({"update_info": {"names": []}}, "inproc"),
        ({}, "empty"),
        (7, "Give a folder"),
    ]:
        with pytest.raises(SetupError, match=message):
            llm.update_weights(bad)
    assert assert_follows(llm, oracle).weight_version == "first"


def test_a_running_request_goes_on_with_the_new_weights(llm, sibling, other):
    stream = llm.stream([PROMPT], tiny.params(40, logprobs=0))
    begun = next(stream).outputs[0].token_ids
    llm.update_weights(sibling, "second")
    rest = [chunk.outputs[0] for chunk in stream]
    assert [t for o in rest for t in o.token_ids] == other.greedy(PROMPT + begun, 40 - len(begun))
    assert rest[-1].weight_versions == {0: "first", len(begun): "second"}


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_memory_back(llm, level, sibling, oracle, other):
    assert_follows(llm, oracle)
    runner = tiny.engine(llm).runner
    held = [*runner.weights.arrays, *jax.tree.leaves(runner._state)]
    llm.sleep(level)
    assert all(array.is_deleted() for array in held)
    assert not llm.wake_up(["weights"])
    with pytest.raises(JspecError, match="asleep"):
        llm.generate("a")
    assert llm.wake_up(["kv_cache"])
    if level == 1:
        assert_follows(llm, oracle)
        return
    with pytest.raises(JspecError, match="were discarded"):
        llm.generate("a")
    with pytest.raises(SetupError, match="lack tensors"):
        llm.update_weights({QUERY: arrays_of(sibling)[QUERY]})
    llm.update_weights(sibling)
    assert_follows(llm, other)


def test_weights_that_were_never_replaced_are_read_again(make_llm, sibling, oracle):
    with make_llm(sibling) as llm:
        llm.sleep(2)
        llm.wake_up()
        assert_follows(llm, oracle)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_what_becomes_of_open_requests(llm, mode, oracle):
    stream = llm.stream([PROMPT], tiny.params(40, logprobs=0))
    chunks = [next(stream)]
    llm.sleep(1, mode)
    reader = threading.Thread(target=chunks.extend, args=[stream])
    reader.start()
    if mode == "keep":
        llm.wake_up()
    reader.join(60)
    tokens = [token for chunk in chunks for token in chunk.outputs[0].token_ids]
    assert chunks[-1].outputs[0].finish_reason == ("abort" if mode == "abort" else "length")
    assert tokens == oracle.greedy(PROMPT, len(tokens))
    tiny.assert_idle(llm)


def test_a_cell_that_runs_again_does_not_bring_the_old_weights_back(llm, sibling, other):
    llm.update_weights(sibling)
    tiny.engine(llm).unload()
    assert_follows(llm, other)


def test_a_model_in_memory(other):
    options = {"max_model_len": tiny.CONTEXT, "max_num_seqs": 4}
    for tokenizer in tiny.tokenizer(), None:
        plan = make_plan(EngineConfig.from_keywords({"model": other.model, "tokenizer": tokenizer}))
        assert plan.text.tokenizer.eos_token == "<eos>"
    with LLM(other.model, **options) as llm:
        assert_follows(llm, other)


@pytest.mark.slow
@pytest.mark.parametrize("ids", [[2, 3], tiny.extended([7])])
def test_beside_a_trainer_that_has_a_mesh_of_its_own(make_llm, sibling, other, ids, caplog):
    def held():
        runner._reader.submit(int).result()  # A burst that was launched ahead may be on its way.
        return sum(array.nbytes for array in jax.live_arrays() if id(array) not in others)

    def answers(llm):
        outputs = tiny.run(llm, [PROMPT] * 2, [PARAMS, tiny.params(8, temperature=1, seed=0)])
        return [(output.token_ids, output.logprobs) for output in outputs]

    trainer = jax.make_mesh((4,), ("fsdp",))
    arrays = jax.device_put(arrays_of(sibling), jax.NamedSharding(trainer, jax.P("fsdp")))
    others = {id(array): array for array in jax.live_arrays()}
    options = {"tensor_parallel_size": len(ids), "device_ids": ids}
    with jax.set_mesh(trainer), make_llm(**options) as llm:
        before, runner = answers(llm), tiny.engine(llm).runner
        programs = dict(runner.ready)
        llm.update_weights(arrays)  # The first compiles its copies.
        after, awake = answers(llm), held()
        llm.sleep(2)
        assert held() < 0.05 * awake
        with jax.log_compiles():
            llm.wake_up()
            llm.update_weights(arrays)
            assert answers(llm) == after != before
        assert "Compiling" not in caplog.text and runner.ready == programs
        assert_follows(llm, other)
        assert {device.id for array in runner.weights.arrays for device in array.devices()} == {
            *ids
        }
    with make_llm(model=sibling, **options) as fresh:
        assert answers(fresh) == after


def test_devices_that_do_not_fit_are_refused(make_llm):
    for ids in [0], [1, 1], [0, 99], ["a", "b"]:
        with pytest.raises(SetupError, match=r"device_ids is .* from 0 to"):
            make_llm(tensor_parallel_size=2, device_ids=ids)


def loaded(model, **options):
    plan = make_plan(EngineConfig.from_keywords({"model": model, **options}))
    weights = DeviceWeights(plan)
    weights.load()
    return plan, weights


def update(plan, weights, arrays):
    tensors = named_tensors(arrays)
    weights.change(plan_update(plan.target, plan.weights, tensors, "cpu", complete=False))


def assert_same(weights, fresh):
    for found, expected in zip(weights.arrays, fresh.arrays, strict=True):
        assert (found.dtype, found.sharding) == (expected.dtype, expected.sharding)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tensor_parallel_size": 4, "dtype": "bfloat16"}),
        ("llama", {"tensor_parallel_size": 2, "quantization": "int8"}),
        tiny.slow("qwen3_next", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        tiny.slow("gpt2", {"pipeline_parallel_size": 2}),
        tiny.extended("deepseek_v3", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        tiny.extended("gpt_oss", {"quantization": "fp8"}),
    ],
)
def test_arrays_from_devices_land_as_a_fresh_engine_holds_them(checkpoint, kind, options):
    plan, weights = loaded(checkpoint(kind), **options)
    new = checkpoint(kind, noise=0.15)
    trainer = jax.make_mesh((2,), ("fsdp",), devices=jax.devices()[5:7])

    def shard(values):
        axis = None if len(values) % 2 else "fsdp"
        return jax.device_put(values, jax.NamedSharding(trainer, jax.P(axis)))

    update(plan, weights, jax.tree.map(shard, arrays_of(new)))
    assert_same(weights, loaded(new, **options)[1])


@pytest.mark.parametrize("kind", [tiny.extended(kind) for kind in tiny.EVERY])
def test_every_architecture_is_taken_from_memory(checkpoint, kind):
    new = checkpoint(kind, noise=0.15)
    model, (_, fresh) = tiny.Oracle(new).model, loaded(new)
    assert_same(loaded(model)[1], fresh)
    plan, weights = loaded(checkpoint(kind))
    update(plan, weights, model)
    assert_same(weights, fresh)


def test_one_member_of_a_fused_weight_changes_alone(target, sibling):
    plan, weights = loaded(target, tensor_parallel_size=4)
    model, name = tiny.Oracle(target).model, QUERY.replace("q_proj", "v_proj")
    model.get_parameter(name).data = torch.tensor(values := arrays_of(sibling)[name])
    update(plan, weights, {name: values})
    assert_same(weights, loaded(model, tensor_parallel_size=4)[1])


def test_a_tied_head_cannot_part_from_its_embedding(checkpoint):
    plan, weights = loaded(folder := checkpoint(tie_word_embeddings=True))
    arrays = arrays_of(folder)
    with pytest.raises(SetupError, match="ties them"):
        update(plan, weights, arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"] + 1})


def test_an_update_that_fails_midway_leaves_no_mixture(target, sibling):
    plan, weights = loaded(target, quantization="int8")
    arrays = arrays_of(sibling)
    with pytest.raises(SetupError, match="NaN"):
        update(plan, weights, arrays | {QUERY: arrays[QUERY] * np.nan})
    assert not weights.is_whole
    update(plan, weights, arrays)
    assert_same(weights, loaded(sibling, quantization="int8")[1])


def test_ctrl_c_during_the_first_swap_leaves_no_mixture(target, sibling, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    plan, weights = loaded(target)
    swap = weights.swap
    monkeypatch.setattr(weights, "swap", lambda *a: (swap(*a), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        update(plan, weights, arrays_of(sibling))
    assert not weights.is_whole
