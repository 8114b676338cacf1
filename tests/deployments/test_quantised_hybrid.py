"""Qwen3-Next in int4: with its MTP head on one H100, over five stages of 24 GB, and with both."""

import json

import pytest

from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.memory import size_of
from tests import mtp, tiny
from tests.compiled.gpus import assert_as_planned
from tests.compiled.programs import INT4, first_layers
from tests.deployments import harness
from tests.deployments.harness import PROMPTS, full_size, keywords
from tests.quantizers import quantize_checkpoint

AWQ, ORIGINAL = "cpatonn/Qwen3-Next-80B-A3B-Instruct-AWQ-4bit", "Qwen/Qwen3-Next-80B-A3B-Instruct"
WITH_MTP = f"""{AWQ} --served-model-name NAME --gpu-memory-utilization .85
    --speculative-config '{{"method": "mtp", "num_speculative_tokens": 7}}'"""
STAGED = f"""{AWQ} --pipeline-parallel-size 5 --kv-cache-dtype fp8 --dtype float16 --swap-space 40
    --tool-call-parser qwen3_xml --enable-auto-tool-choice --reasoning-parser qwen3"""
_BORROWED = json.dumps({"method": "mtp", "model": ORIGINAL, "num_speculative_tokens": 7})
BOTH = f"{STAGED} --speculative-config '{_BORROWED}'"
_FOUR = ("linear_attention",) * 3 + ("full_attention",)


@pytest.fixture
def headless(hub, with_head, tmp_path):
    """Publishes an original, and one in int4 that has lost its head. Gives that one's oracle."""

    def publish(layers):
        source = with_head(
            "qwen3_next", num_hidden_layers=layers, layer_types=_FOUR * (layers // 4)
        )
        original = mtp.make_head_useful(hub(ORIGINAL, source), 150 * layers**0.5)
        source = mtp.without_head(original, tmp_path / "headless")
        twin = quantize_checkpoint(source, tmp_path / "int4", "ct-int4", only=r"\.experts\.")
        hub(AWQ, tmp_path / "int4")
        return tiny.Oracle(twin)

    return publish


@pytest.fixture
def real_configs(tmp_path):
    original = tiny.CONFIGS / ORIGINAL.replace("/", "--")
    experts_only = INT4 | {"dynamic": {r"-:.*(attn|shared_expert|mtp).*": {}}}
    return {AWQ: tiny.copy(original, tmp_path / "int4", quantization_config=experts_only)}


@pytest.mark.slow
def test_seven_drafts_from_one_layer(hub, with_head, tmp_path):
    source = with_head("qwen3_next", num_hidden_layers=4, layer_types=_FOUR)
    source = mtp.make_head_useful(tiny.copy(source, tmp_path / "source"), 200)
    twin = quantize_checkpoint(source, tmp_path / "int4", "ct-int4", only=r"^model.*\.experts\.")
    hub(AWQ, tmp_path / "int4")
    with harness.server(WITH_MTP, tmp_path) as server:
        assert server.name == "NAME"
        harness.assert_follows(tiny.Oracle(twin), server.complete(PROMPTS))


@pytest.mark.slow
def test_five_stages_with_the_originals_head(headless, tmp_path):
    oracle = headless(20)
    with harness.server(BOTH, tmp_path) as server:
        harness.assert_follows(oracle, server.complete(PROMPTS, logprobs=0), 0.02)
        server.assert_chats(tools=True)


@pytest.mark.slow
@pytest.mark.extended
def test_five_stages_alone(headless):
    harness.assert_follows(headless(20), harness.complete(STAGED), 0.02, accepted=None)


@pytest.mark.slow
@pytest.mark.extended
def test_all_forty_eight_layers_in_float32(headless):
    oracle, line = headless(48), f"{BOTH} --dtype float32 --kv-cache-dtype auto"
    harness.assert_follows(oracle, harness.complete(line))
    staged, whole = (
        make_plan(EngineConfig.from_keywords(keywords(f"{STAGED} -pp {stages}"))).target.layers
        for stages in (5, 1)
    )
    assert size_of(staged) <= size_of(whole) / 4


def test_a_lost_head_is_refused_with_where_to_find_it(headless, refusal):
    headless(4)
    message = refusal(WITH_MTP)
    assert "mtp.fc" in message and '"model": NAME' in message


@pytest.mark.slow
@pytest.mark.as_shipped
@pytest.mark.parametrize("layers", [5, tiny.extended(48)])  # One to a stage, or all.
def test_full_size(hub, real_configs, tmp_path, layers):
    for name in AWQ, ORIGINAL:
        source = real_configs.get(name, name.replace("/", "--"))
        real_configs[name] = first_layers(source, tmp_path / name, layers)
    assert_as_planned(full_size(keywords(BOTH), "NVIDIA L4", hub, real_configs))


@pytest.mark.parametrize(
    ("line", "gpu"), [(WITH_MTP, "H100"), (STAGED, "L4")], ids=["mtp", "stages"]
)
def test_each_alone_fits_with_its_whole_context(hub, real_configs, line, gpu):
    assert full_size(keywords(line), gpu, hub, real_configs).memory.max_model_len == 262144
