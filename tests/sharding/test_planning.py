"""Plans for meshes that are not there."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.generate import main
from jspec.plan import make_plan
from jspec.sharding import IDLE, schedule_stages
from tests import tiny


@given(st.text("abc", min_size=1, max_size=40), st.integers(1, 40))
def test_stages_run_every_layer_once_in_order_in_a_slot_of_its_kind(kinds, stages):
    schedule = schedule_stages(kinds, min(stages, len(kinds)))
    by_stage = [
        [layer for layer in stage if layer != IDLE] for stage in zip(*schedule, strict=True)
    ]
    assert [layer for stage in by_stage for layer in stage] == list(range(len(kinds)))
    assert max(map(len, by_stage)) - min(map(len, by_stage)) <= 1
    assert all(len({kinds[layer] for layer in slot if layer != IDLE}) == 1 for slot in schedule)


def dry_run(model, hardware, *flags):
    return main(["--model", str(tiny.CONFIGS / model), "--dry-run", "--hardware", hardware, *flags])


def test_sixteen_gpus_share_eight_key_heads(capsys):
    assert dry_run("meta-llama--Llama-3.1-70B-Instruct", "16xH100") == 0
    text = capsys.readouterr().out
    assert "70,553,706,496 parameters" in text and "on each of 16 devices" in text
    assert f"{327_680 // 8:,} bytes per token" in text


@pytest.mark.parametrize(
    ("hardware", "flags", "message"),
    [
        ("1xH100", [], "use more devices"),
        (
            "6xH100",
            [],
            "among 6 devices. Use a tensor parallel size of: 1, 2, 4, 8, 16, 32, 64.",
        ),
        ("8xH100", ["-tp", "16"], "need 16 devices, but JAX has 8"),
        ("99xH100", ["-pp", "81"], "more than the model's 80 layers"),
        ("8xH101", [], "like 16xH100"),
    ],
)
def test_refusals(capsys, hardware, flags, message):
    assert dry_run("meta-llama--Llama-3.1-70B-Instruct", hardware, *flags) == 2
    assert message in capsys.readouterr().err


def test_replicas_divide_a_latent_cache_that_tensor_parallelism_cannot(capsys):
    def tokens(replicas, *flags):
        flags = "-dp", str(replicas), "--max-model-len", "8192", *flags
        assert dry_run("deepseek-ai--DeepSeek-R1", "16xH200", *flags) == 0
        return replicas * int(
            re.search(r"([\d,]+) pages", capsys.readouterr().out)[1].replace(",", "")
        )

    assert tokens(16, "--enable-expert-parallel") > 8 * tokens(1)


def test_a_drafter_is_divided_as_far_as_it_allows(checkpoint):
    target, drafter = checkpoint(), checkpoint(num_attention_heads=2)
    keywords = {"model": target, "spec_model": drafter, "spec_tokens": 2, "tensor_parallel_size": 4}
    assert make_plan(EngineConfig.from_keywords(keywords)).drafting.module.split.ways() == 2
    with pytest.raises(SetupError, match="2 attention heads cannot be divided among 4"):
        make_plan(
            EngineConfig.from_keywords(keywords | {"speculative_draft_tensor_parallel_size": 4})
        )
