"""GLM-5.2 in NVFP4 or FP8, with a DSpark drafter, on eight B200s."""

import itertools
import json

import jax
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.plan.memory import size_of
from tests import learned, tiny
from tests.compiled.gpus import assert_as_planned
from tests.deployments import harness
from tests.deployments.harness import PROMPTS, full_size, keywords
from tests.quantizers import quantize_checkpoint

TARGET, FP8 = "nvidia/GLM-5.2-NVFP4", "zai-org/GLM-5.2-FP8"
DRAFTER = "RedHatAI/GLM-5.2-speculator.dspark"
SHARED = """--tensor-parallel-size 8 --enable-expert-parallel --kv-cache-dtype fp8_e4m3
    --trust-remote-code --reasoning-parser glm45 --tool-call-parser glm47
    --enable-auto-tool-choice"""
LINE = f"{TARGET} {SHARED} --spec-model {DRAFTER} --spec-method dspark --spec-tokens 7"
ALSO_SEEN = """--max-model-len auto --max-num-seqs 20 --safetensors-load-strategy=prefetch
    --default-chat-template-kwargs '{"thinking": true, "reasoning_effort": "high"}'"""
_CONFIG = json.dumps({"model": DRAFTER, "num_speculative_tokens": 7, "method": "dspark"})
FP8_LINE = f"{FP8} {SHARED} --speculative-config '{_CONFIG}' {ALSO_SEEN}"
SIZES = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "indexer_types": ("full", "shared") * 2,
    "index_topk": 24,
}


def drafter_for(target, folder, texts):
    """Its Markov head knows most of the pairs of tokens in `texts`."""
    sizes = {"block_size": 8, "heads": 8, "kv_heads": 8, "head_dim": 8, "markov_rank": tiny.VOCAB}
    learned.save(folder, "dspark-glm", target, taps=(0, 1, 2, 3, 4), **sizes)
    table = torch.zeros(tiny.VOCAB, tiny.VOCAB)
    for text in texts:
        for index, (first, second) in enumerate(itertools.pairwise(text)):
            table[second, first] = 30 * (index % 10 < 9)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["markov_head.markov_w1.weight"] = torch.eye(tiny.VOCAB)
    tensors["markov_head.markov_w2.weight"] = table
    tensors["confidence_head.proj.bias"] += 9
    save_file(tensors, folder / "model.safetensors")
    return folder


def publish(hub, checkpoint, tmp_path, name, format_, fp8_cache):
    source = checkpoint("glm_moe_dsa", **SIZES)
    twin = quantize_checkpoint(source, tmp_path / "target", format_, only=r"\.experts\.")
    oracle = tiny.Oracle(twin, fp8_cache=fp8_cache)
    answers = [oracle.greedy(prompt, harness.TOKENS) for prompt in PROMPTS]
    hub(name, tmp_path / "target")
    return oracle, hub(DRAFTER, drafter_for(twin, tmp_path / "drafter", answers))


@pytest.mark.slow
def test_small_and_whole(hub, checkpoint, tmp_path):
    """The oracle rounds its cache to fp8 too."""
    oracle, _ = publish(hub, checkpoint, tmp_path, TARGET, "modelopt-nvfp4", fp8_cache=True)
    with harness.server(LINE, tmp_path) as server:
        harness.assert_follows(oracle, server.complete(PROMPTS))
        server.assert_chats(tools=True)


@pytest.mark.slow
@pytest.mark.extended
def test_the_fp8_checkpoint_with_an_unquantised_cache(hub, checkpoint, tmp_path):
    oracle, _ = publish(hub, checkpoint, tmp_path, FP8, "fp8-block", fp8_cache=False)
    harness.assert_follows(oracle, harness.complete(f"{FP8_LINE} --kv-cache-dtype auto"))


@pytest.mark.slow
@pytest.mark.as_shipped
@pytest.mark.extended
def test_full_size(hub):
    assert_as_planned(full_size(keywords(f"{LINE} {ALSO_SEEN}"), "NVIDIA B200", hub))


def test_a_drafter_whose_input_is_sized_for_its_layers_is_refused(
    hub, checkpoint, tmp_path, refusal
):
    hub(TARGET, target := checkpoint("glm_moe_dsa", **SIZES))
    path = hub(DRAFTER, drafter_for(target, tmp_path / "drafter", [])) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"fc.weight": torch.zeros(32, 3 * 32)}, path)
    message = refusal(LINE)
    assert "fc.weight" in message and "96" in message and "160" in message


def test_the_plan_counts_the_drafter_and_pages_count_tokens(hub):
    plan = full_size(keywords(FP8_LINE), "B200", hub)
    drafter, memory = plan.drafting.drafter, plan.memory
    assert (len(drafter.layers), drafter.fc.weight.stored_shape) == (3, (6144, 5 * 6144))
    caches = jax.eval_shape(
        lambda: (plan.target.init_cache(memory.layout), drafter.init_state(memory.layout))
    )
    paged = [a for a in jax.tree.leaves(caches) if a.shape[0] == memory.layout.num_pages]
    assert len({size_of(array) for array in paged}) > 1

    assert memory.parts["drafter weights"] and memory.parts["drafter cache"]
    assert memory.total <= memory.budget


def test_auto_picks_the_longest_context_that_fits_beside_the_drafter(hub):
    tight = keywords(f"{FP8_LINE} --gpu-memory-utilization 0.7")
    longest = full_size(tight, "B200", hub).memory.max_model_len
    alone = full_size(tight | {"speculative_config": None}, "B200", hub).memory.max_model_len
    assert longest < alone < 2**20
    full_size(tight | {"max_model_len": longest}, "B200", hub)
    with pytest.raises(SetupError, match=r"(?s)drafter weights.*lower max_model_len to"):
        full_size(tight | {"max_model_len": alone}, "B200", hub)
