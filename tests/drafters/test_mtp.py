"""MTP heads against transformers', and the ways that users point to one."""

import functools

import jax
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.cli.flags import engine_keywords
from jspec.drafters.draft_model import DraftModel
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from tests import mtp, tiny
from tests.drafters.spy import PROMPTS, draft_logits
from tests.quantizers import quantize_checkpoint


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_next", {}),
        ("glm_moe_dsa", {"index_share_for_mtp_iteration": True}),
        *(tiny.slow(model_type, {}) for model_type in ("deepseek_v3", "qwen3_5_text")),
        *(tiny.extended(model_type, {}) for model_type in ("glm_moe_dsa", "qwen3_5_moe_text")),
        *(tiny.extended(model_type, {}) for model_type in mtp.RELATIVES),
    ],
)
def test_draft_logits_match_a_fresh_run_on_the_same_prefix(
    make_llm, with_head, monkeypatch, model_type, options
):
    """After chunked prefill, any number of accepted drafts, preemption and a slot's reuse."""
    folder = with_head(model_type, **options)
    oracle = mtp.HeadOracle(folder)
    texts = [prompt + tiny.Oracle(folder).greedy(prompt, 20) for prompt in PROMPTS]
    make = functools.partial(make_llm, model=folder, spec_method="mtp", spec_tokens=3)
    records, outputs = draft_logits(make, monkeypatch, texts)
    assert len(records) == sum(output.speculation.drafted for output in outputs)
    for text, drafts, logits in records:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "modules", "drafts"),
    [tiny.slow("glm4_moe", 2, 3), tiny.extended("deepseek_v32", 3, 3)],
)
def test_each_module_makes_its_own_draft_and_the_last_the_rest(
    make_llm, with_head, monkeypatch, model_type, modules, drafts
):
    oracle = mtp.HeadOracle(folder := with_head(model_type, modules), modules)
    texts = [prompt + tiny.Oracle(folder).greedy(prompt, 20) for prompt in PROMPTS]
    make = functools.partial(make_llm, model=folder, spec_method="mtp", spec_tokens=drafts)
    records, outputs = draft_logits(make, monkeypatch, texts, shortest=modules)
    assert len(records) == sum(output.speculation.drafted for output in outputs)
    for text, path, logits in records:
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("drafts", [1, 7])
def test_a_seed_gives_one_text_with_any_number_of_drafts(make_llm, with_head, drafts):
    folder, seeded = with_head("qwen3_5_text"), tiny.params(40, temperature=3, seed=1)
    llm = make_llm(folder, drafts, model=folder)
    output = tiny.run_one(llm, PROMPTS[2], seeded)
    assert output.token_ids == tiny.run_one(make_llm(model=folder), PROMPTS[2], seeded).token_ids
    assert 0 < output.speculation.accepted < output.speculation.drafted

    # Nothing of hundreds of other requests stays behind to change a single draft.
    others = [tiny.prompt(1 + index % 50, index) for index in range(300)]
    tiny.run(llm, others, tiny.params(3, temperature=3))
    assert tiny.run_one(llm, PROMPTS[2], seeded).speculation == output.speculation


@pytest.mark.slow
def test_a_head_that_gives_nan_changes_nothing(make_llm, with_head, tmp_path):
    folder = tiny.copy(with_head("qwen3_5_text"), tmp_path)
    tensors = load_file(folder / "head.safetensors")
    tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"] * np.nan
    save_file(tensors, folder / "head.safetensors")
    seeded = tiny.params(40, temperature=3, seed=1)
    broken, plain = make_llm(folder, 1, model=folder), make_llm(model=folder)
    outputs = [tiny.run_one(llm, PROMPTS[2], seeded) for llm in (broken, plain)]
    assert outputs[0].token_ids == outputs[1].token_ids


def plan(target, **speculative):
    keys = {"num_speculative_tokens": 2, **speculative}
    return make_plan(EngineConfig.from_keywords({"model": target, "speculative_config": keys}))


def head_values(planned):
    leaves = jax.tree.leaves(load_weights(planned).drafter)
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


@pytest.mark.parametrize(
    ("model_type", "tensor"),
    [("deepseek_v3", r"model\.layers\.2\.enorm"), ("qwen3_next", r"mtp\.fc")],
)
def test_a_dropped_head_is_named_and_can_come_from_elsewhere(
    checkpoint, with_head, tmp_path, model_type, tensor
):
    headless, whole = checkpoint(model_type), with_head(model_type)
    with pytest.raises(SetupError, match=f'no MTP head.*{tensor}.*"model": NAME.*ngram'):
        plan(headless, method="mtp")

    expected = head_values(plan(whole, method="deepseek_mtp"))
    other = tiny.copy(whole, tmp_path / "other")
    (other / "body.safetensors").unlink()  # Only the head's file is needed.
    alone = tmp_path / "alone"
    alone.mkdir()
    tensors = {
        n.replace("layers.2.", "layers.0."): t
        for n, t in load_file(whole / "head.safetensors").items()
    }
    save_file(tensors, alone / "nextn.safetensors")
    for source in (other, alone):
        np.testing.assert_array_equal(head_values(plan(headless, model=source)), expected)


@pytest.mark.parametrize(
    ("model_type", "layers"), [("glm4_moe", "model.layers.{}."), ("qwen3_5_text", "mtp.layers.{}.")]
)
def test_as_many_modules_are_loaded_as_there_are_drafts_and_tensors_for(
    with_head, tmp_path, model_type, layers
):
    folder, first = with_head(model_type, 3), 0 if "qwen" in model_type else 2

    def loaded(folder, **keys):
        keywords = {"model": folder, "speculative_config": {"method": "mtp", **keys}}
        planned = make_plan(EngineConfig.from_keywords(keywords))
        names = " ".join(planned.drafting.weights.checkpoint.tensors)
        return [
            n for n in range(3) if layers.format(first + n) in names
        ], planned.settings.num_drafts

    assert loaded(folder) == ([0, 1, 2], 4)
    assert loaded(folder, num_speculative_tokens=1) == ([0], 1)
    assert loaded(folder, num_speculative_tokens=2) == ([0, 1], 2)
    tensors = load_file(folder / "head.safetensors")
    kept = {n: t for n, t in tensors.items() if not n.startswith(layers.format(first + 2))}
    save_file(kept, tmp_path / "nextn.safetensors")
    assert loaded(folder, model=tmp_path, num_speculative_tokens=5) == ([0, 1], 5)


@pytest.mark.parametrize(("modules", "drafts"), [(1, 4), (5, 5)])
def test_python_and_the_command_line_make_as_many_drafts(with_head, modules, drafts):
    folder = with_head("glm4_moe", modules)
    for drafter in {"spec_method": "mtp"}, {"spec_model": folder}, {"spec_model": "auto"}:
        for keywords in (given := {"model": folder, **drafter}), engine_keywords(given):
            assert make_plan(EngineConfig.from_keywords(keywords)).settings.num_drafts == drafts


def test_a_quantised_head_alone_needs_its_config(with_head, checkpoint, tmp_path):
    source = tiny.copy(with_head("deepseek_v3"), tmp_path / "source")
    for name in ("body.safetensors", "model.safetensors.index.json"):
        (source / name).unlink()
    (source / "head.safetensors").rename(source / "model.safetensors")
    quantize_checkpoint(source, tmp_path / "fp8", "fp8-block")
    assert "fp8, blocks" in tiny.described(plan(checkpoint("deepseek_v3"), model=tmp_path / "fp8"))
    (tmp_path / "fp8" / "config.json").unlink()
    with pytest.raises(SetupError, match=r"no quantization_config for it.*with the config\.json"):
        plan(checkpoint("deepseek_v3"), model=tmp_path / "fp8")


def test_the_target_needs_none_of_its_heads_files(with_head, tmp_path):
    (tiny.copy(with_head("deepseek_v3"), tmp_path) / "head.safetensors").unlink()
    assert plan(tmp_path, method="ngram").weights.checkpoint.files == ("body.safetensors",)


def test_the_head_has_no_embedding_of_its_own(with_head):
    folder = with_head("deepseek_v3")
    leaves = jax.tree.leaves(plan(folder, model=folder).drafting.drafter)
    assert leaves and not any(tiny.VOCAB in leaf.shape for leaf in leaves)


def test_a_renamed_head_tensor_is_refused_by_name(with_head, tmp_path):
    folder = tiny.copy(with_head("qwen3_next"), tmp_path)
    tensors = load_file(folder / "head.safetensors")
    tensors["mtp.final_norm.weight"] = tensors.pop("mtp.norm.weight")
    save_file(tensors, folder / "head.safetensors")
    with pytest.raises(SetupError, match=r"lacks tensors: mtp\.norm\.weight"):
        plan(folder, method="mtp")


def test_a_model_of_another_size_is_a_draft_model_even_with_a_head(with_head):
    small, large = with_head("qwen3_next", hidden_size=16), with_head("qwen3_next")
    assert isinstance(plan(large, model=small).drafting.drafter, DraftModel)
    with pytest.raises(SetupError, match=r"do not fit its config: mtp\."):
        plan(large, model=small, method="mtp")


def test_a_target_of_a_kind_that_has_no_head(target):
    with pytest.raises(SetupError, match=r"'llama' have no MTP head\. Use a draft model"):
        plan(target, method="mtp")


def test_a_guessed_name_is_told_the_argument_to_use(with_head, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: 1 / 0)
    with pytest.raises(SetupError, match=r'part of its target.*{"method": "mtp"'):
        plan(with_head("deepseek_v3"), model="DeepSeekV3MTP")
