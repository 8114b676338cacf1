"""OPT-125M drafts for OPT-6.7B on one A100: torch's files, float16 and a table of positions."""

import openai
import pytest
import torch

from tests import tiny
from tests.compiled.gpus import assert_as_planned
from tests.deployments import harness
from tests.deployments.harness import PROMPTS, full_size, keywords

pytestmark = pytest.mark.slow

LINE = """--model facebook/opt-6.7b --seed 42 -tp 1 --download-dir DIR --gpu_memory_utilization 0.8
    --speculative_config '{"model": "facebook/opt-125m", "num_speculative_tokens": 5}'"""


@pytest.fixture
def downloaded(hub, tmp_path):
    """The command line, and the target. They are not in the usual cache."""
    for name, noise in ("facebook/opt-125m", 0.06), ("facebook/opt-6.7b", 0):
        model = tiny.build("opt", noise, max_position_embeddings=2048).half()
        model.config.dtype, folder = "float16", tmp_path / name
        model.config.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        torch.save(model.model.state_dict(), folder / "pytorch_model.bin")
        tiny.publish(tmp_path / "downloads", name, folder)
    return LINE.replace("DIR", str(tmp_path / "downloads")), tiny.Oracle(folder)


def test_small_and_whole(downloaded, tmp_path):
    line, oracle = downloaded
    with harness.server(line, tmp_path) as server:
        to_the_last_position = tiny.prompt(2048 - harness.TOKENS)
        harness.assert_follows(
            oracle, server.complete([*PROMPTS, to_the_last_position], logprobs=0), 0.02
        )
        with pytest.raises(openai.BadRequestError, match="max_model_len=2048"):
            server.complete([tiny.prompt(2048)])


def test_in_float32(downloaded):
    line, oracle = downloaded
    harness.assert_follows(oracle, harness.complete(f"{line} --dtype float32"))


@pytest.mark.as_shipped
@pytest.mark.extended
def test_full_size(hub):
    plan = full_size(keywords(LINE), "NVIDIA A100", hub)
    assert (plan.place.dtype, plan.memory.max_model_len) == ("float16", 2048)
    assert "paged_attention" in assert_as_planned(plan).as_text()
