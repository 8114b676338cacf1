"""Four real layers of each family, with its drafter, compiled for an H100 that is absent."""

import json

import pytest
import transformers

from jspec.decode.burst import burst
from tests import tiny
from tests.compiled.programs import INT4, compile_program
from tests.compiled.test_gpu import plan_for

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.as_shipped]
FEWER_EXPERTS = {"n_routed_experts": 128}  # As one of several GPUs would hold.
CASES = {  # A published config or a model's type, what is changed in it, and whether it has a head.
    "glm4_moe": ("glm4_moe", {"head_dim": 128}, True),
    "three MTP modules": ("glm4_moe_lite", {"num_nextn_predict_layers": 3}, True),
    "glm4_moe_lite": ("glm4_moe_lite", {}, True),
    "deepseek_v32": ("deepseek-ai--DeepSeek-V3.2", FEWER_EXPERTS, True),
    "kimi_k25": ("moonshotai--Kimi-K2.5", FEWER_EXPERTS, False),
    "minimax_m2": ("MiniMaxAI--MiniMax-M2.5", {}, False),
    **{t: (t, {}, False) for t in ("ministral3", "mistral4", "olmo3", "phi3", "granite", "gemma2")},
    "gemma4_unified": ("gemma4_unified_text", {}, False),
    "activation order": (
        "Qwen--Qwen3-30B-A3B",
        {"quantization_config": INT4 | {"desc_act": True}},
        False,
    ),
}


def four_layers(source, folder, **changes):
    if (path := tiny.CONFIGS / source / "config.json").exists():
        config = json.loads(path.read_text())
        config = config.get("text_config", config)
    else:
        config = transformers.AutoConfig.for_model(source, num_hidden_layers=4).to_dict()
    config |= {key: config[key][:4] for key in config if key.endswith("_types") and config[key]}
    folder.mkdir()
    changes |= {"num_hidden_layers": 4, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def assert_copies_nothing(target, drafter):
    """`compile_program` looks for copies of caches and of weights."""
    plan = plan_for("NVIDIA H100", target, drafter, max_num_seqs=64)
    compiled = compile_program(plan, burst, 1)
    assert any(f"/{kind}_attention/" in compiled.as_text() for kind in ("paged", "latent"))
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27
    return plan


@pytest.mark.parametrize("case", CASES)
def test_no_cache_is_copied(tmp_path, case):
    source, changes, has_head = CASES[case]
    folder = four_layers(source, tmp_path / "target", **changes)
    plan = assert_copies_nothing(folder, folder if has_head else "ngram")
    assert plan.drafting.drafter.lookahead == changes.get("num_nextn_predict_layers", 1)


def test_nor_in_muse_glimmer_and_its_assistant(tmp_path):
    text = {"num_hidden_layers": 4}
    transformers.MuseGlimmerConfig(text_config=text, dtype="bfloat16").save_pretrained(tmp_path)
    assistant = transformers.MuseGlimmerAssistantConfig(
        num_hidden_layers=2, target_layer_ids=[0, 2]
    )
    assistant.save_pretrained(tmp_path / "assistant")
    assert_copies_nothing(tmp_path, tmp_path / "assistant")
