"""DeepSeek-V4 against transformers, and its drafters against our restatement of vLLM's."""

import functools
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from tests import deepseek_v4, tiny
from tests.drafters import spy
from tests.drafters.test_every_target import OPTIONS, PROMPTS, expected
from tests.drafters.test_trees import MESH, TREE, node_logits, texts_of, total
from tests.models.paged import TOKENS, packed_logits, paged_logits
from tests.scripted import Constant
from tests.trees import Forked

ORACLES = {"dspark": deepseek_v4.RestatedDSpark, "mtp": deepseek_v4.RestatedHead}


def extended(test):
    return pytest.mark.slow(pytest.mark.extended(test))


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("deepseek_v4")


@pytest.fixture(scope="module")
def holding(source, tmp_path_factory):
    """`holding(method)` is the model under its published names, with that drafter."""
    return functools.cache(
        lambda method: deepseek_v4.with_drafter(source, tmp_path_factory.mktemp(method), method)
    )


def planned(folder, hardware=None, **keywords):
    return make_plan(EngineConfig.from_keywords({"model": folder, **keywords}), hardware)


def test_logits_match_transformers(source):
    np.testing.assert_allclose(paged_logits(source), tiny.Oracle(source).logits(TOKENS), atol=1e-4)


@extended
def test_the_indexer_leaves_entries_out(source, checkpoint):
    """So the comparisons do test it."""
    dense = checkpoint("deepseek_v4", index_topk=99)
    change = np.abs(tiny.Oracle(source).logits(TOKENS) - tiny.Oracle(dense).logits(TOKENS))
    assert change[:11].max() < 1e-4 < 0.1 < change[11:].max()


@extended
def test_the_kernels_give_the_same_logits_in_a_shared_pass(source):
    exact = tiny.Oracle(source).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(source, kernels="interpret"), exact, atol=1e-4)


@extended
def test_an_fp8_cache_is_as_one_that_transformers_rounds(source):
    exact = tiny.Oracle(source, fp8_cache=True).logits(TOKENS)
    assert np.abs(exact - tiny.Oracle(source).logits(TOKENS)).max() > 0.01
    np.testing.assert_allclose(paged_logits(source, kv_cache_dtype="fp8"), exact, atol=1e-4)


@extended
def test_the_error_in_bfloat16_is_within_twice_that_of_transformers(tmp_path):
    """On average, since rounding can change which entries and experts a token takes."""
    tiny.build("deepseek_v4").to(torch.bfloat16).save_pretrained(tmp_path)
    exact = tiny.Oracle(tmp_path).logits(TOKENS)
    theirs = tiny.Oracle(tmp_path, torch.bfloat16).logits(TOKENS) - exact
    ours = paged_logits(tmp_path, skip_tokenizer_init=True) - exact
    assert 1e-4 < np.abs(ours).mean() <= 2 * np.abs(theirs).mean()


def _quantised(name, weight, random):
    """Random codes and scales, in the form in which DeepSeek stores this tensor."""
    outputs, inputs = weight.shape
    if ".experts." in name:
        codes = torch.randint(-128, 128, (outputs, inputs // 2), generator=random).to(torch.int8)
        grid = outputs, inputs // 32
    else:
        codes, grid = (8 * weight).to(torch.float8_e4m3fn), (outputs // 8, inputs // 8)
    scales = 2.0 ** torch.randint(-4, -2, grid, generator=random)
    return {name: codes, name.replace(".weight", ".scale"): scales.to(torch.float8_e8m0fnu)}


@extended
def test_the_published_format_gives_the_logits_that_transformers_gets_from_it(source, tmp_path):
    tensors, random = deepseek_v4.published(source), torch.Generator().manual_seed(0)
    for name in list(tensors):
        if name.split(".")[-2:][0].startswith(("wq", "wkv", "wo", "w1", "w2", "w3")):
            tensors |= {} if "compressor" in name else _quantised(name, tensors[name], random)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    folder = tiny.copy(source, tmp_path, quantization_config=settings, expert_dtype="fp4")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert "blocks of 8x8 and mxfp4" in planned(folder).weights.quantization
    np.testing.assert_allclose(paged_logits(folder), tiny.Oracle(folder).logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize("method", [tiny.slow("dspark"), tiny.extended("mtp")])
def test_draft_logits_match_a_fresh_run_on_the_same_prefix(
    make_llm, source, holding, monkeypatch, method
):
    """After chunked prefill, any number of accepted drafts, preemption and a slot's reuse."""
    keys = {"method": method, "num_speculative_tokens": 3}
    keys |= {"enable_adaptive_verification": False} if method == "dspark" else {}
    make = functools.partial(make_llm, model=holding(method), speculative_config=keys)
    records, _ = spy.draft_logits(make, monkeypatch, texts_of(source))
    oracle = ORACLES[method](source)
    for text, drafts, logits in records[::2]:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)


@extended
@pytest.mark.parametrize(("method", "axis"), [("dspark", "tensor"), ("mtp", "pipeline")])
def test_so_do_those_of_a_trees_nodes(make_llm, source, holding, monkeypatch, method, axis):
    folder, oracle = holding(method), ORACLES[method](source)
    options = {"model": folder, "speculative": TREE, f"{axis}_parallel_size": 2}
    make = functools.partial(make_llm, folder, 3, **options)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(source)):
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=2e-4)


@extended
def test_dspark_cuts_its_drafts_where_its_confidence_falls(make_llm, source, holding, monkeypatch):
    """Its block is longer here than the one that it was trained with."""
    keys = {"method": "dspark", "num_speculative_tokens": 4, "confidence_threshold": 0.2}
    make = functools.partial(make_llm, model=holding("dspark"), speculative_config=keys)
    records, outputs = spy.draft_logits(make, monkeypatch, texts_of(source))
    oracle, chances = deepseek_v4.RestatedDSpark(source, block_size=4), {}
    for text, drafts, logits in records:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)
        chances.setdefault(tuple(text), np.zeros(4))[len(drafts)] = oracle.confidence.item()
    kept = sum((each.cumprod() >= 0.2).sum() for each in chances.values())
    assert total(outputs, "drafted") == kept < len(records)


@extended
@pytest.mark.parametrize(
    "options",
    [MESH | {"enable_expert_parallel": True}, {"kernels": "interpret"}],
    ids=["mesh", "kernels"],
)
def test_trees_and_cached_prefixes_leave_the_output_as_it_was(make_llm, source, options):
    texts, logprobs = expected(source)
    sizes = OPTIONS | {"num_gpu_blocks_override": 60}
    llm = make_llm(Forked(texts), model=source, speculative=TREE, **sizes, **options)
    for _ in range(2):
        request = {"prompt_token_ids": PROMPTS[0]}
        [result] = llm.generate(request, tiny.params(24, logprobs=0), use_tqdm=False)
        assert result.outputs[0].token_ids == texts[0][-24:]
        assert result.outputs[0].cumulative_logprob == pytest.approx(logprobs[0].sum(), abs=1e-3)
    assert result.num_cached_tokens > 60 and total(result.outputs, "branched") > 0


@extended
@pytest.mark.parametrize("keys", [{}, TREE], ids=["chain", "tree"])
def test_nan_at_a_rejected_position_reaches_no_other(make_llm, source, tmp_path, keys):
    texts, _ = expected(source)
    poisoned = min(set(range(tiny.VOCAB)).difference(*texts))
    tensors = deepseek_v4.published(source)
    tensors["embed.weight"][poisoned] = np.nan
    save_file(tensors, tiny.copy(source, tmp_path) / "model.safetensors")
    drafter = Constant(poisoned)
    drafter.branches = True
    llm = make_llm(drafter, model=tmp_path, speculative=keys)
    outputs = tiny.run(llm, PROMPTS, tiny.params(24))
    assert [output.token_ids for output in outputs] == [text[-24:] for text in texts]
    assert total(outputs, "drafted") > 0


def test_auto_finds_whichever_drafter_is_there(source, holding, tmp_path):
    dropped = tiny.copy(source, tmp_path, **deepseek_v4.DSPARK)
    for folder, name in (holding("dspark"), "DSpark"), (holding("mtp"), "MTP"), (dropped, "gram"):
        assert name in planned(folder, speculative_config="auto").drafting.description
    with pytest.raises(SetupError, match=r"holds a DSpark drafter.*Use method 'dspark'"):
        planned(holding("dspark"), spec_method="mtp")
    with pytest.raises(SetupError, match="no drafter for method 'dspark'"):
        planned(holding("mtp"), spec_method="dspark")


@pytest.mark.parametrize(("held", "wanted"), [("mtp", "dspark"), ("dspark", "mtp")])
def test_the_other_drafter_can_come_from_another_checkpoint(holding, held, wanted):
    plan = planned(holding(held), spec_model=holding(wanted), spec_tokens=2)
    assert wanted in type(plan.drafting.drafter).__name__.lower()
    assert all(name.startswith("mtp.") for name in plan.drafting.weights.checkpoint.tensors)


def test_version_4_1_is_refused_by_name(tmp_path):
    config = {"model_type": "deepseek_v41", "text_config": {"model_type": "deepseek_v41_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"DeepSeek-V4\.1 .* not supported.*Use DeepSeek-V4,"):
        planned(tmp_path)


@extended
@pytest.mark.parametrize(
    ("size", "billions", "drafter", "keys"),
    [
        ("Flash", 284, "MTP", {}),
        ("Pro", 1573, "MTP", {}),
        ("Flash", 284, "DSpark", deepseek_v4.PUBLISHED_DSPARK),
    ],
)
def test_a_published_config_is_planned_at_full_size(tmp_path, size, billions, drafter, keys):
    folder = tiny.copy(tiny.CONFIGS / f"deepseek-ai--DeepSeek-V4-{size}", tmp_path, **keys)
    options = {"load_format": "dummy", "tensor_parallel_size": 8, "speculative_config": "auto"}
    plan = planned(folder, Hardware.named("8xH200", 0.9), tokenizer_mode="deepseek_v4", **options)
    assert math.isclose(plan.weights.count, billions * 1e9, rel_tol=0.01)
    assert drafter in plan.drafting.description and "mxfp4" in plan.weights.quantization
