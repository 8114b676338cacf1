"""DeepSeek-R1 drafts with its own MTP layer: block fp8 on two hosts, or four bits on one."""

import json

import jax
import pytest

from jspec import LLM
from jspec.api.config import EngineConfig
from jspec.drafters.mtp import MTPDrafter
from jspec.plan import make_plan
from tests import mtp, tiny
from tests.compiled.gpus import assert_as_planned
from tests.compiled.programs import INT4
from tests.deployments import harness
from tests.deployments.harness import PROMPTS, full_size, keywords
from tests.engine.clock import with_clock
from tests.quantizers import quantize_checkpoint

R1, W4A16 = "deepseek-ai/DeepSeek-R1", "quantised/DeepSeek-R1-w4a16"
FLAGS = """--served-model-name deepseek-ai/deepseek-r1 --tensor-parallel-size 16
    --gpu-memory-utilization 0.95 --max-model-len 65536 --max-num-batched-tokens 8192
    --reasoning-parser deepseek_r1"""
MTP = """--speculative-config '{"method":"deepseek_mtp","num_speculative_tokens":1}'"""
LINE = f"{R1} {FLAGS} {MTP}"
ALSO_SEEN = """--enable-chunked-prefill --enable-prefix-caching --trust-remote-code
    --disable-log-requests --max-seq-len-to-capture 8192 --quantization fp8 --swap-space 0
    --compilation-config '{"full_cuda_graph": true}' --enforce-eager"""
ON_EIGHT = f"{W4A16} {FLAGS} --tensor-parallel-size 8"
SIZES = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "max_position_embeddings": 163840,
}


@pytest.fixture(scope="module")
def original(with_head, tmp_path_factory):
    folder = tiny.copy(with_head("deepseek_v3", **SIZES), tmp_path_factory.mktemp("r1"))
    return mtp.make_head_useful(folder, 60)


@pytest.fixture
def r1(hub, original, tmp_path):
    """Its oracle."""
    twin = quantize_checkpoint(original, tmp_path / "fp8", "fp8-block")
    hub(R1, tmp_path / "fp8")
    return tiny.Oracle(twin)


@pytest.fixture
def headless(hub, original, tmp_path):
    source = mtp.without_head(original, tmp_path / "headless")
    twin = quantize_checkpoint(source, tmp_path / "w4a16", "ct-int4")
    hub(W4A16, tmp_path / "w4a16")
    return tiny.Oracle(twin)


def speculating(**keys):
    return f"--speculative-config '{json.dumps(keys)}'"


@pytest.mark.slow
@pytest.mark.parametrize(("requests", "slots"), [(12, 8), tiny.extended(200, 32)])
def test_small_and_whole(r1, tmp_path, requests, slots):
    """The drafts are pinned. Left to choose, a CPU would make none for such a batch."""
    pinned = speculating(method="deepseek_mtp", num_speculative_tokens=1, adaptive=False)
    line = f"{R1} {FLAGS} {pinned} {ALSO_SEEN} --num-gpu-blocks-override 4096"
    with harness.server(line, tmp_path, hosts=2, slots=slots) as server:
        assert server.name == "deepseek-ai/deepseek-r1"
        prompts = [tiny.prompt(2 + n % 9, n) for n in range(requests)]
        harness.assert_follows(r1, server.complete(prompts, tokens=4))
        server.assert_chats()
    said = server.log.read_text()
    ignored = "swap_space", "enforce_eager", "compilation_config", "disable_log_requests"
    assert [said.count(f"{name} has no meaning") for name in ignored] == [1] * len(ignored)


@pytest.mark.slow
@pytest.mark.as_shipped
@pytest.mark.extended
def test_full_size(hub):
    assert_as_planned(full_size(keywords(f"{LINE} {ALSO_SEEN}"), "NVIDIA H100", hub))


def test_the_longest_context_fits_and_the_head_shares_the_embedding(hub):
    longest = "--max-model-len 131072 --gpu-memory-utilization 0.99"
    plan = full_size(keywords(f"{LINE} {longest}"), "H100", hub)
    assert plan.memory.max_model_len == 131072
    shapes = [leaf.shape for leaf in jax.tree.leaves(plan.drafting.drafter)]
    assert shapes and not any(plan.target.vocab_size in shape for shape in shapes)


def test_four_bits_fit_on_eight_gpus(hub, tmp_path):
    config = INT4 | {"group_size": 128}
    folder = tiny.copy(
        tiny.CONFIGS / R1.replace("/", "--"), tmp_path / "4", quantization_config=config
    )
    plan = full_size(keywords(f"{ON_EIGHT} {MTP}"), "H100", hub, {W4A16: folder})
    assert plan.memory.parts["target weights"] < 50 * 2**30 and plan.memory.max_model_len == 65536


def test_a_mistyped_key_is_refused_with_the_right_one(refusal):
    assert "Did you mean 'num_speculative_tokens'?" in refusal(
        LINE.replace("e_tokens", "e_tokeens")
    )


def test_a_lost_head_is_refused_with_its_tensors_and_the_remedies(headless, refusal):
    message = refusal(f"{ON_EIGHT} {MTP}")
    assert all(part in message for part in ("model.layers.2.enorm", '"model": NAME', "ngram"))


@pytest.mark.slow
def test_the_head_can_come_from_the_original(headless, r1):
    remedy = speculating(method="deepseek_mtp", model=R1, num_speculative_tokens=1)
    harness.assert_follows(headless, harness.complete(f"{ON_EIGHT} {remedy}"))


@pytest.mark.slow
def test_lookup_needs_no_head(headless):
    remedy = speculating(method="ngram", prompt_lookup_min=1, num_speculative_tokens=2)
    answers = harness.complete(f"{ON_EIGHT} {remedy}")
    harness.assert_follows(headless, answers, accepted=None)
    assert any(answer.accepted + answer.rejected for answer in answers)


def test_a_guessed_name_is_told_the_argument_and_other_names_work(r1, original, refusal, tmp_path):
    line = f"{R1} {FLAGS} --num-speculative-tokens 2 --speculative-model"
    message = refusal(f"{line} DeepSeekV3MTP")
    assert "part of its target" in message and '{"method": "mtp"' in message
    (alone := tmp_path / "alone").mkdir()
    (alone / "nextn.safetensors").write_bytes((original / "head.safetensors").read_bytes())
    for name in R1, alone:
        plan = make_plan(EngineConfig.from_keywords(keywords(f"{line} {name}")))
        assert isinstance(plan.drafting.drafter, MTPDrafter) and plan.settings.num_drafts == 2


@pytest.mark.slow
def test_a_broken_head_changes_no_output_and_gets_one_warning(hub, with_head, caplog):
    oracle = tiny.Oracle(hub(R1, with_head("deepseek_v3")))
    with LLM(**keywords(f"{R1} {MTP} --max-num-seqs 2")) as llm:
        outputs = tiny.run(llm, PROMPTS * 2, tiny.params(50))
    assert [o.token_ids for o in outputs] == [oracle.greedy(prompt, 50) for prompt in PROMPTS] * 2
    assert caplog.text.count("first drafts were accepted") == 1 and "Likely causes" in caplog.text


@pytest.mark.slow
@pytest.mark.adaptive
@pytest.mark.extended
def test_two_drafts_back_off_where_each_costs_more_than_it_brings(r1):
    sizes = "--max-num-seqs 1 --max-model-len 256 --max-num-batched-tokens 16"
    drafting = speculating(method="deepseek_mtp", num_speculative_tokens=2)
    with LLM(**keywords(f"{R1} {drafting} {sizes}")) as llm:
        lengths = with_clock(llm, lambda drafts, _: 1 + 2 * drafts)
        tiny.run_one(llm, PROMPTS[1], tiny.params(240))
    assert lengths[0] == 2 and lengths[-100:].count(0) > 90
