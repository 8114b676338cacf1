"""What the plan accepts, refuses and adds up, all without reading a weight."""

import contextlib
import json
import re
from types import SimpleNamespace

import jax
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.plan.memory import plan_memory
from tests import tiny

GIB = 2**30


@pytest.fixture(autouse=True)
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr("jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight."))


def plan(model, drafter=None, budget=64 * GIB, **options):
    if drafter:
        options |= {"spec_model": drafter, "spec_tokens": 4}
    config = EngineConfig.from_keywords({"model": model, **options})
    return make_plan(config, Hardware(jax.devices("cpu")[0], budget))


@pytest.mark.parametrize(
    ("name", "parameters", "bytes_per_token"),
    [
        ("Qwen--Qwen3-8B", 8_190_735_360, 147_456),
        ("Qwen--Qwen3-0.6B", 596_049_920, 114_688),
        ("meta-llama--Meta-Llama-3.1-8B", 8_030_261_248, 131_072),
        ("meta-llama--Llama-3.2-1B-Instruct", 1_235_814_400, 32_768),
        ("facebook--opt-125m", 125_239_296, 36_864),
        ("facebook--opt-6.7b", 6_658_473_984, 524_288),
        ("meta-llama--Meta-Llama-3.1-70B", 70_553_706_496, 327_680),
        ("meta-llama--Llama-3.1-70B-Instruct", 70_553_706_496, 327_680),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", 70_553_706_496, 327_680),
        ("Qwen--Qwen3-30B-A3B", 30_532_122_624, 98_304),
        ("Qwen--Qwen3-30B-A3B-FP8", 30_532_122_624, 98_304),
        ("Qwen--Qwen3-Next-80B-A3B-Instruct", 79_674_391_296, 24_576),
        ("Qwen--Qwen3.5-27B", 26_895_998_464, 65_536),
        ("Qwen--Qwen3.5-35B-A3B", 34_660_610_688, 20_480),
        ("deepseek-ai--DeepSeek-R1", 671_026_419_200, 70_272),
        ("zai-org--GLM-5.2", 743_377_019_904, 95_232),
        ("zai-org--GLM-5.2-FP8", 743_377_019_904, 95_232),
        ("nvidia--GLM-5.2-NVFP4", 743_377_019_904, 95_232),
        ("google--gemma-3-27b-it", 27_009_346_304, 81_920),
        ("openai--gpt-oss-20b", 20_914_757_184, 24_576),
        ("openai--gpt-oss-120b", 116_829_156_672, 36_864),
    ],
)
def test_real_configs_give_the_published_sizes(name, parameters, bytes_per_token):
    text = tiny.described(plan(tiny.CONFIGS / name, load_format="dummy", budget=2048 * GIB))
    assert f"{parameters:,} parameters" in text
    assert f"{bytes_per_token:,} bytes per token" in text


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("Qwen--Qwen3-Next-80B-A3B-Instruct", 72 + 1.6, 72 + 1.8 + 7 * 0.57),
        ("google--gemma-3-27b-it", 416, 416 * 1.05),
    ],
)
def test_state_per_sequence_is_one_state_or_one_window(name, low, high):
    options = {"load_format": "dummy", "budget": 2048 * GIB, "spec_method": "ngram"}
    assert (
        low < plan(tiny.CONFIGS / name, spec_tokens=7, **options).memory.slot_bytes / 2**20 < high
    )


def test_sequences_at_once_shrink_to_fit_unless_they_were_asked_for():
    model, options = (
        tiny.CONFIGS / "Qwen--Qwen3.5-27B",
        {"load_format": "dummy", "budget": 58 * GIB},
    )
    assert 1 < plan(model, **options).memory.layout.num_slots < 13
    with pytest.raises(SetupError, match=r"lower max_num_seqs to \d+"):
        plan(model, max_num_seqs=32, **options)


@pytest.mark.parametrize(
    ("name", "hardware", "options", "least"),
    [
        ("openai--gpt-oss-20b", "RTX4090", {"spec_method": "ngram", "spec_tokens": 4}, 32),
        ("Qwen--Qwen3.5-27B", "H100", {"spec_method": "mtp", "spec_tokens": 7}, 32),
        ("google--gemma-3-27b-it", "H100", {"max_model_len": 2048}, 12),
    ],
)
def test_a_gpu_gets_a_fair_number_of_sequences_and_a_remedy_that_works(
    name, hardware, options, least
):
    def slots(**more):
        keywords = {"model": tiny.CONFIGS / name, "load_format": "dummy", **options, **more}
        planned = make_plan(EngineConfig.from_keywords(keywords), Hardware.named(hardware, 0.9))
        return planned.memory.layout.num_slots

    assert slots() >= least
    with pytest.raises(SetupError, match="lower max_num_seqs to") as caught:
        slots(max_num_seqs=1024)
    advised = int(re.search(r"max_num_seqs to (\d+)", str(caught.value))[1])
    assert slots(max_num_seqs=advised) >= least
    with pytest.raises(SetupError):
        slots(max_num_seqs=advised + 1)


def test_an_fp8_cache_is_half_the_size_and_within_the_kernels_reach():
    model, gpu = tiny.CONFIGS / "openai--gpt-oss-20b", SimpleNamespace(platform="gpu")
    keywords = {"model": model, "load_format": "dummy", "kv_cache_dtype": "fp8"}
    config = EngineConfig.from_keywords(keywords)
    planned = plan(**keywords)
    assert "in fp8, 12,288 bytes per token" in tiny.described(planned)
    memory = plan_memory(config, Hardware(gpu, 90 * GIB), planned.target, planned.drafting, 0)
    assert memory.layout.num_pages * 16 * 8 * 64 == 2**31


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' .* not supported. Use .*gpt2, gpt_oss, granite"),
        ({"model_type": "olmo2"}, "'olmo2' .* The nearest that is supported is 'olmo3'"),
        ({"model_type": "mistral3"}, "needs a text_config"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"draft_vocab_size": 100}, "is a drafter, which cannot run without its target"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "'dynamic'",
        ),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"hidden_size": "wide"}, "bad config.json"),
        ({"num_key_value_heads": 3}, "cannot share 3 key heads"),
        ({"num_hidden_layers": 3}, r"lacks tensors: model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for: model\.layers\.1\."),
        ({"intermediate_size": 64}, r"down_proj.weight is \[32, 48\], not \[32, 64\]"),
    ],
)
def test_a_config_that_cannot_work(target, tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        plan(tiny.copy(target, tmp_path, **changes))


def test_a_window_costs_memory_per_sequence_unless_the_context_is_as_short(target, tmp_path):
    folder = tiny.copy(target, tmp_path, model_type="mistral", sliding_window=32)
    long, short = (plan(folder, max_model_len=length).memory for length in (128, 32))
    assert long.page_bytes == 0 < long.slot_bytes
    assert short.slot_bytes == 0 < short.page_bytes
    assert plan(target, folder).memory.window == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(target, tmp_path, encoding):
    path = tiny.copy(target, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert tiny.described(plan(tmp_path)).replace(str(tmp_path), "") == tiny.described(
        plan(target)
    ).replace(str(target), "")


def test_every_problem_is_reported_together(target, tmp_path):
    broken = tiny.copy(target, tmp_path / "target")
    (broken / "tokenizer.json").unlink()
    tensors = load_file(broken / "model.safetensors")
    del tensors["lm_head.weight"]
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.int8)
    save_file(tensors, broken / "model.safetensors")
    with pytest.raises(SetupError) as caught:
        plan(broken, tmp_path / "absent")
    causes = ["has no tokenizer", "lacks tensors: lm_head.weight", "is int8", "no folder"]
    assert all(cause in problem for cause, problem in zip(causes, caught.value.args, strict=True))


def test_a_drafter_whose_tokenizer_has_two_ids_swapped(target, tmp_path, caplog):
    first, second, *rest = tiny._WORDS
    tiny.tokenizer([second, first, *rest]).save_pretrained(tiny.copy(target, tmp_path))
    named = "2 ids differ. Id 258 is 'ab' for it and 'aa' for the"
    with pytest.raises(SetupError, match=named):
        plan(target, tmp_path, speculative_config={"use_heterogeneous_vocab": False})
    assert plan(target, tmp_path).drafting.drafter.own_tokens[257:261].tolist() == [
        257,
        259,
        258,
        260,
    ]
    assert named in caplog.text


def test_speculation_needs_a_drafter_and_a_number_of_drafts(target, sibling):
    with pytest.raises(SetupError, match="needs a drafter"):
        plan(target, num_speculative_tokens=3)
    with pytest.raises(SetupError, match="needs num_speculative_tokens"):
        plan(target, spec_model=sibling)


def test_a_context_past_the_model_or_the_pool(target):
    with pytest.raises(SetupError, match="past the 128 positions"):
        plan(target, max_model_len=129)
    with pytest.raises(SetupError, match=r"holds 32 tokens.*Raise it to 7"):
        plan(target, max_model_len=100, num_gpu_blocks_override=2)


def test_the_drafter_counts_against_the_budget():
    big, small = tiny.CONFIGS / "Qwen--Qwen3-8B", tiny.CONFIGS / "Qwen--Qwen3-0.6B"
    options = {"load_format": "dummy", "max_model_len": 8192, "max_num_seqs": 1}
    budget = plan(big, **options).memory.total + GIB // 2
    with pytest.raises(SetupError, match=r"(?s)drafter weights +1\.11 GiB.*smaller drafter"):
        plan(big, small, budget, **options)


def test_the_context_shrinks_to_fit_unless_it_was_asked_for(caplog):
    model, options = tiny.CONFIGS / "Qwen--Qwen3-0.6B", {"load_format": "dummy", "budget": 3 * GIB}
    memory = plan(model, **options).memory
    assert 3 * GIB - 8 * memory.page_bytes < memory.total <= 3 * GIB
    assert f"The context is {memory.max_model_len:,} tokens" in caplog.text
    with pytest.raises(SetupError, match=f"lower max_model_len to {memory.max_model_len}"):
        plan(model, max_model_len=40960, **options)


def test_a_t4_gets_float16_and_the_reference_with_one_notice(caplog):
    def gpu(name, capability):
        return Hardware(
            SimpleNamespace(platform="gpu", device_kind=name, compute_capability=capability), GIB
        )

    t4, a100, auto = gpu("Tesla T4", "7.5"), gpu("A100", "8.0"), EngineConfig(model="m")
    assert (a100.choose_dtype(auto, "bfloat16"), a100.choose_kernels(auto)) == (
        "bfloat16",
        "pallas",
    )
    for _ in range(2):
        assert (t4.choose_dtype(auto, "bfloat16"), t4.choose_kernels(auto)) == (
            "float16",
            "reference",
        )
    assert len(caplog.records) == 1
    with pytest.raises(SetupError, match="T4 has no bfloat16"):
        t4.choose_dtype(EngineConfig(model="m", dtype="bfloat16"), None)
    with pytest.raises(SetupError, match="A100 on"):
        t4.choose_kernels(EngineConfig(model="m", kernels="pallas"))


def test_a_checkpoints_tokenizer_code_is_not_run(target, tmp_path):
    folder, marker = tiny.copy(target, tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["custom.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with contextlib.suppress(SetupError):
        plan(folder)
    assert not marker.exists()
