"""Gemma 4's assistant, against transformers'."""

import functools

import numpy as np
import pytest
import torch
import transformers

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from tests import tiny
from tests.drafters.spy import PROMPTS, draft_logits

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 30, "centroid_intermediate_top_k": 9}


def save_assistant(folder, **options):
    plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    plain |= {"enable_moe_block": False, "use_double_wide_mlp": False, "num_kv_shared_layers": 2}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": tiny.VOCAB}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "model_type": "gemma4_text"}
    config = transformers.Gemma4AssistantConfig(
        text_config=tiny.RELATIVES["gemma4_text"] | plain | sizes | kinds,
        **{"backbone_hidden_size": 32} | options,
    )
    model = tiny.randomise(transformers.Gemma4AssistantForCausalLM(config).eval())
    if model.masked_embedding:
        order = np.random.default_rng(0).permutation(tiny.VOCAB)
        model.masked_embedding.token_ordering.copy_(torch.tensor(order))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def expected_logits(target, assistant, text, drafts):
    """As transformers drafts, given the part of the window that the newest token will see."""
    output = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
    shared, state = dict(output.shared_kv_states), output.last_hidden_state[:, -1:]
    first = 1 - target.config.sliding_window
    shared["sliding_attention"] = tuple(x[:, :, first:] for x in shared["sliding_attention"])
    for token in text[-1], *drafts:
        both = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
        position = torch.tensor([[len(text) - 1]])
        output = assistant(inputs_embeds=both, position_ids=position, shared_kv_states=shared)
        state = output.last_hidden_state
    return output.logits[0, 0].numpy()


@pytest.mark.parametrize(
    "options", [tiny.slow(CLUSTERS), tiny.extended({})], ids=["clusters", "whole"]
)
def test_draft_logits_match(make_llm, checkpoint, tmp_path, monkeypatch, options):
    oracle = tiny.Oracle(folder := checkpoint("gemma4_text"))
    assistant = save_assistant(tmp_path, **options)
    texts = [prompt + oracle.greedy(prompt, 20) for prompt in PROMPTS]
    make = functools.partial(make_llm, tmp_path, 3, model=folder)
    for text, drafts, logits in draft_logits(make, monkeypatch, texts)[0]:
        expected = expected_logits(oracle.model, assistant, text, drafts)
        if options:  # transformers gives the tokens of other clusters one low score.
            expected[expected == expected.min()] = -np.inf
        np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_its_trees_on_a_mesh_leave_the_output_alone(make_llm, checkpoint, tmp_path):
    oracle = tiny.Oracle(folder := checkpoint("gemma4_text"))
    save_assistant(tmp_path, **CLUSTERS)
    tree = {"num_tree_nodes": 40, "speculative_eagle_topk": 20, "adaptive": False}
    llm = make_llm(tmp_path, 3, model=folder, speculative=tree, tensor_parallel_size=2)
    outputs = tiny.run(llm, PROMPTS, tiny.params())
    assert [o.token_ids for o in outputs] == [oracle.greedy(prompt, 20) for prompt in PROMPTS]
    assert sum(output.speculation.drafted for output in outputs) > 50


def test_it_is_refused_where_it_cannot_work(checkpoint, target, tmp_path):
    save_assistant(tmp_path, backbone_hidden_size=64)
    gemma = {"model": checkpoint("gemma4_text"), "spec_model": tmp_path}
    for keywords, message in [
        ({"model": tmp_path}, "is a drafter"),
        (gemma | {"model": target}, "only for Gemma 4"),
        (gemma, "hidden size is 64, and the target's is 32"),
        (gemma | {"tensor_parallel_size": 2, "speculative_draft_tensor_parallel_size": 1}, "alike"),
    ]:
        with pytest.raises(SetupError, match=message):
            make_plan(EngineConfig.from_keywords(keywords))
