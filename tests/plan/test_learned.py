"""What is inferred from a learned drafter's checkpoint, and what is refused before loading."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.cli.flags import engine_keywords
from jspec.convert import open_repository, read_drafter
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from tests import learned, tiny

_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(autouse=True)
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr("jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight."))


@pytest.fixture
def deep(checkpoint):
    return checkpoint(num_hidden_layers=7)


def plan(model, /, **keys):
    return make_plan(EngineConfig.from_keywords({"model": model, "speculative_config": keys}))


@pytest.mark.parametrize("name", learned.LAYOUTS)
def test_method_taps_and_drafts_are_inferred(deep, tmp_path, name):
    layout = learned.describe(learned.save(tmp_path, name, deep))
    for planned in plan(deep, model=tmp_path), plan(deep, model=tmp_path, method=layout.method):
        assert type(planned.drafting.drafter).__name__.lower().startswith(layout.method)
        assert planned.drafting.drafter.taps == layout.taps(7)
        assert planned.settings.num_drafts == (layout.num_drafts or 3)


@pytest.mark.parametrize(
    ("drafter", "target", "kind", "taps", "drafts"),
    [
        (
            "SafeAILab--EAGLE3-llama3.1-8b-train",
            "meta-llama--Meta-Llama-3.1-8B",
            "Eagle3",
            (2, 16, 29),
            3,
        ),
        ("SpecForge--qwen3-8b-eagle3", "Qwen--Qwen3-8B", "Eagle3", (2, 18, 33), 3),
        (
            "SpecForge--qwen3-next-80b-a3b-eagle3",
            "Qwen--Qwen3-Next-80B-A3B-Instruct",
            "Eagle3",
            (2, 24, 45),
            3,
        ),
        ("SpecForge--qwen3-8b-dflash", "Qwen--Qwen3-8B", "DFlash", (2, 10, 18, 26, 34), 15),
        ("SpecForge--qwen3-8b-dspark", "Qwen--Qwen3-8B", "DSpark", (2, 10, 18, 26, 34), 7),
        ("SpecForge--glm-5.2-dspark", "nvidia--GLM-5.2-NVFP4", "DSpark", (2, 20, 39, 58, 77), 7),
    ],
)
def test_real_configs(drafter, target, kind, taps, drafts):
    keywords = {"model": tiny.CONFIGS / target, "spec_model": tiny.CONFIGS / drafter}
    config = EngineConfig.from_keywords(
        keywords | {"load_format": "dummy", "tensor_parallel_size": 8}
    )
    planned = make_plan(config, Hardware.named("8xB200", 0.9))
    built = planned.drafting.drafter
    assert (type(built).__name__, built.taps, planned.settings.num_drafts) == (kind, taps, drafts)


def test_a_drafter_named_as_the_model_brings_its_target(deep, tmp_path):
    folder = learned.save(tmp_path, "dspark-glm", deep)
    assert (
        tiny.described(plan(folder)).split("memory")[0]
        == tiny.described(plan(deep, model=folder)).split("memory")[0]
    )
    assert plan(folder, num_speculative_tokens=2).settings.num_drafts == 2
    with pytest.raises(SetupError, match="method 'suffix' uses none"):
        plan(folder, method="suffix")
    with pytest.raises(SetupError, match="--no-speculation contradicts --model"):
        engine_keywords({"model": str(folder), "no_speculation": True})
    # The command line's default number of drafts gives way to the checkpoint's.
    keywords = engine_keywords({"model": deep, "spec_model": folder})
    assert make_plan(EngineConfig.from_keywords(keywords)).settings.num_drafts == 5

    config = json.loads((folder / "config.json").read_text())
    config["speculators_config"]["verifier"]["name_or_path"] = "/no/such/folder"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"its target cannot be opened.*/no/such/folder"):
        plan(folder)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("eagle", {"hidden_size": 16}, "hidden size of 32, not the target's 16"),
        ("medusa", {"hidden_size": 16}, "hidden size of 32, not the target's 16"),
        (
            "eagle3-speculators",
            {"vocab_size": 320},
            "vocabulary of 300 tokens, and the target has 320",
        ),
        ("dflash", {"num_hidden_layers": 8}, "target of 7 layers, and this one has 8"),
        ("dspark-glm", {}, r"taps layers \[1, 2, 3, 4, 5\], and the target has 2"),
    ],
)
def test_a_drafter_for_another_target(checkpoint, deep, tmp_path, name, sizes, message):
    with pytest.raises(SetupError, match=f"{message}. Use a drafter that was trained for this"):
        plan(checkpoint(**sizes), model=learned.save(tmp_path, name, deep))


@pytest.mark.parametrize(
    ("name", "config", "keys", "message"),
    [
        ("dflash", {}, {"method": "eagle3"}, "for method 'dflash', not 'eagle3'"),
        ("dflash", {}, {"method": "draft_model", "num_speculative_tokens": 2}, "not 'draft_model'"),
        ("dflash", {}, {"num_speculative_tokens": 4}, "more than the 3 drafts"),
        ("dflash", {}, {"confidence_threshold": 0.5}, "only to method 'dspark'"),
        ("dspark-rank0", {}, {"enable_adaptive_verification": True}, "needs a confidence head"),
        ("dflash", {"use_swa": True}, {}, "sets use_swa=True, which is not supported"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, {}, "projector_type='domino'"),
        ("dflash", {"rope_is_neox_style": False}, {}, "sets rope_is_neox_style=False"),
        ("dflash", {"norm_output": True}, {}, "sets norm_output=True"),
        ("eagle3", {"logit_scale": 2}, {}, "sets logit_scale=2"),
        ("eagle3-speculators", {"output_multiplier": 2}, {}, "sets output_multiplier=2"),
        ("dspark-glm", {"dspark_bonus_anchor": True}, {}, "which contradict each other"),
        ("dflash", {"block_size": "4"}, {}, "block_size='4', which is no valid int"),
        ("dflash", {"mask_token_id": None}, {}, "has no mask_token_id"),
        ("dflash", {"mask_token_id": 300}, {}, "masks with token 300, past the last, 299"),
        ("dspark-glm", {"speculators_model_type": "peagle"}, {}, "type 'peagle', which is not"),
        ("dspark-glm", {"jspec_format_version": 2}, {}, "from a later jspec"),
        ("dspark-glm", {"aux_hidden_state_layer_ids": [1, 2, 3]}, {}, r"fc.weight is \[32, 160\]"),
        ("eagle3-speculators", {"norm_before_fc": False}, {}, "no place for: input_norm.weight"),
    ],
)
def test_refusals(deep, tmp_path, name, config, keys, message):
    folder = tiny.copy(learned.save(tmp_path / "a", name, deep), tmp_path / "b", **config)
    with pytest.raises(SetupError, match=message):
        plan(deep, model=folder, **keys)


def described(folder):
    """All that the drafter's arithmetic is built from."""
    read = read_drafter(open_repository(str(folder), None, None), "auto", 7)
    return replace(read, layout="", renamed={})


@pytest.mark.parametrize(
    ("name", "changes", "dropped", "added"),
    [
        ("dflash", {}, "", {"partial_rotary_factor": 0.25}),
        ("dspark-deepspec", {}, "", {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}}),
        ("dflash", {"is_causal": True}, "is_causal", {"dflash_config": {"causal_head": True}}),
        ("dflash", {"is_causal": True}, "is_causal", {"dflash_query_causal": True}),
        ("dspark-gated", {}, "", {"dspark_bonus_anchor": True}),
        (
            "dspark-rank0",
            {},
            "target_layer_ids",
            {"dspark_target_layer_ids": [1, 3]},
        ),
        ("eagle3", {}, "", {"num_hidden_layers": 40}),
        ("eagle3-specforge", {"taps": (4, 5, 7)}, "", {"eagle_config": {_IDS: [4, 5, 7]}}),
        ("eagle3-specforge", {"taps": (2, 3, 4)}, "", {"eagle_config": {_IDS: [2, 3, 4]}}),
    ],
)
def test_other_ways_to_say_the_same(deep, tmp_path, name, changes, dropped, added):
    """As a layout whose draft logits are tested."""
    usual = learned.save(tmp_path / "a", name, deep, **changes)
    folder = tiny.copy(usual, tmp_path / "b", **dict.fromkeys(dropped.split()), **added)
    ours, expected = described(folder), described(usual)
    assert replace(ours, layers={}) == replace(expected, layers={})
    built, expected = (plan(deep, model=f).drafting.drafter for f in (folder, usual))
    ropes = [[layer.self_attn.rope for layer in each.layers] for each in (built, expected)]
    assert ropes[0] == ropes[1]


def test_a_bonus_anchor_takes_a_slot_of_the_block(deep, tmp_path):
    usual = learned.save(tmp_path / "a", "dspark-deepspec", deep)
    folder = tiny.copy(usual, tmp_path / "b", dspark_bonus_anchor=True)
    assert [plan(deep, model=f).drafting.drafter.most_drafts for f in (usual, folder)] == [4, 3]


def test_eagle3_keeps_its_partial_rotation(deep, tmp_path):
    usual = learned.save(tmp_path / "a", "eagle3-specforge", deep)
    folder = tiny.copy(usual, tmp_path / "b", partial_rotary_factor=0.25)
    attention = plan(deep, model=folder).drafting.drafter.layers[0].self_attn
    assert 2 * len(attention.rope.frequencies) == attention.head_dim // 4 == 4


def test_the_causes_of_poor_drafts_are_those_that_can_be_true(deep, tmp_path):
    def suspects(target, **config):
        return plan(target, model=tiny.copy(made, tmp_path / "b", **config)).drafting.suspects

    made = learned.save(tmp_path / "a", "dspark-glm", deep)
    own = suspects(f"{deep}/", jspec_trained_tokens=900)
    assert own.startswith("it was trained on too little data, 900") and "other weights" not in own
    assert "may have other weights" in suspects(tiny.copy(deep, tmp_path / "tuned"))
    assert "does not know: new_trick;" in suspects(deep, dflash_config={"new_trick": 1})


def test_heads_need_not_divide_the_hidden_size(deep, tmp_path):
    learned.save(tmp_path, "eagle3-specforge", deep, heads=6, head_dim=8)
    assert plan(deep, model=tmp_path).drafting.drafter.layers[0].self_attn.head_dim == 8


def test_a_mask_embedding_is_not_ignored(deep, tmp_path):
    (learned.save(tmp_path, "dflash", deep) / "mask_embedding.pt").touch()
    with pytest.raises(SetupError, match=r"has a mask_embedding\.pt"):
        plan(deep, model=tmp_path)


def test_a_reduced_vocabulary_needs_its_map(deep, tmp_path):
    path = learned.save(tmp_path, "dspark-rnn", deep) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "d2t"}, path)
    with pytest.raises(SetupError, match="lacks tensors: d2t"):
        plan(deep, model=tmp_path)


def test_an_ordinary_model_is_no_learned_drafter(target, sibling):
    with pytest.raises(SetupError, match="no drafter for method 'eagle'"):
        plan(target, model=sibling, method="eagle")
