"""Qwen4 against transformers: its streams, its sparse attention, its n-grams and its MTP head."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.convert import named_tensors
from jspec.layers.ngram_embedding import hash_ngrams
from jspec.loader.update import plan_update
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.plan.load import read_weight
from tests import tiny
from tests.drafters.spy import draft_logits
from tests.drafters.test_trees import MESH, TREE, node_logits, texts_of
from tests.models.paged import TOKENS, packed_logits, paged_logits
from tests.quantizers import NVFP4, compress, quantize_checkpoint
from tests.qwen4 import HeadOracle
from tests.trees import Forked

MOE, DENSE, EXP = tiny.QWEN4
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding."
ON_HOST, ON_DISK = ({"engram_config": {key: True}} for key in ("cpu_offload", "disk_offload"))
extended = lambda test: pytest.mark.slow(pytest.mark.extended(test))  # noqa: E731


@pytest.mark.parametrize("model_type", [MOE, tiny.extended(DENSE), tiny.extended(EXP)])
def test_logits_match_transformers(model_type, checkpoint):
    """A block ends with the token that n-grams do not reach across, and attention is sparse."""
    oracle = tiny.Oracle(folder := checkpoint(model_type, eos_token_id=(TOKENS[35], 1)))
    expected = oracle.logits(TOKENS)
    np.testing.assert_allclose(paged_logits(folder), expected, atol=1e-4)
    oracle.model.model.layers[1].self_attn.indexer.token_budget = 96
    assert np.abs(oracle.logits(TOKENS) - expected).max() > 0.1


def test_the_hash_is_that_of_whole_integers():
    rng, vocab = np.random.default_rng(0), 248320
    tokens = np.vstack([rng.integers(vocab, size=(200, 3)), [vocab - 1] * 3])
    multipliers = np.array([2**63 // vocab, 2**32 - 1, rng.integers(2**63 // vocab)])
    primes = np.array([[20000003, 2], [20000171, 134217757]])
    expected = np.bitwise_xor.accumulate(tokens * multipliers, 1)[:, 1:, None] % primes
    halves = multipliers[:, None].view(np.int32)
    np.testing.assert_array_equal(hash_ngrams(tokens.astype(np.int32), halves, primes), expected)


@extended
def test_the_kernels_give_the_same_logits_in_a_shared_pass(checkpoint):
    expected = tiny.Oracle(folder := checkpoint(MOE)).logits(TOKENS)[:38]
    np.testing.assert_allclose(packed_logits(folder, kernels="interpret"), expected, atol=1e-4)


@extended
def test_a_multimodal_checkpoint_with_multipliers_of_its_own(tmp_path):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    text = tiny.build(MOE).config.to_dict()
    config = transformers.Qwen4MoeConfig(text_config=text, vision_config=tower)
    model = tiny.randomise(transformers.Qwen4MoeForConditionalGeneration(config).eval())
    model.model.language_model.layers[0].ple.ple_embedding.layer_multipliers -= 2**40
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    actual = paged_logits(tmp_path, skip_tokenizer_init=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@extended
def test_bfloat16_error_is_within_twice_that_of_transformers(tmp_path):
    """Attention is dense here, since rounding would change what either selects."""
    tiny.build(MOE, indexer_budget=64).to(torch.bfloat16).save_pretrained(tmp_path)
    exact = tiny.Oracle(tmp_path, torch.float64).logits(TOKENS)
    theirs = tiny.Oracle(tmp_path, torch.bfloat16).logits(TOKENS) - exact
    ours = paged_logits(tmp_path, quick=False, skip_tokenizer_init=True) - exact
    assert 1e-4 < np.abs(ours).max() <= 2 * np.abs(theirs).max()


@pytest.fixture(scope="module")
def headed(checkpoint, tmp_path_factory):
    folder = tiny.copy(checkpoint(MOE), tmp_path_factory.mktemp("headed"))
    return HeadOracle(folder).add_to(folder)


@pytest.mark.parametrize("shares", [tiny.slow(False), tiny.extended(True)])
def test_the_heads_drafts_match_our_oracle(make_llm, headed, monkeypatch, shares):
    """After chunked prefill, any number of accepted drafts, preemption and a slot's reuse."""
    keys = {"index_share_for_mtp_iteration": True} if shares else {}
    make = functools.partial(make_llm, "auto", 3, model=headed, speculative=keys)
    records, _ = draft_logits(make, monkeypatch, texts_of(headed))
    oracle = HeadOracle(headed, shares)
    for text, drafts, logits in records[::4]:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=1e-4)


@extended
@pytest.mark.parametrize("options", [{}, MESH | {"data_parallel_size": 1}], ids=str)
def test_so_do_its_trees(make_llm, headed, monkeypatch, options):
    make = functools.partial(make_llm, headed, 3, model=headed, speculative=TREE, **options)
    oracle = HeadOracle(headed)
    for text, path, logits in node_logits(make, monkeypatch, texts_of(headed)):
        np.testing.assert_allclose(logits, oracle.logits(text, path), atol=1e-4)


@extended
@pytest.mark.parametrize("options", [{}, ON_HOST | MESH], ids=str)
def test_a_cached_prefix_brings_its_ngrams(make_llm, checkpoint, options):
    """It ends within one of the indexer's groups."""
    oracle, start = tiny.Oracle(folder := checkpoint(MOE)), tiny.prompt(31)
    prompts = [[*start, 5], [*start, 6, 7]]
    texts = [prompt + oracle.greedy(prompt, 16) for prompt in prompts]
    llm = make_llm(Forked(texts), model=folder, speculative=TREE, block_size=5, **options)
    for prompt, text in zip(prompts, texts, strict=True):
        asked = {"prompt_token_ids": prompt}
        [result] = llm.generate(asked, tiny.params(16, logprobs=0), use_tqdm=False)
        [output], exact = result.outputs, torch.tensor(oracle.logits(text[:-1])[-16:])
        assert output.token_ids == text[-16:]
        expected = exact.log_softmax(-1).amax(-1).sum().item()
        assert output.cumulative_logprob == pytest.approx(expected, abs=1e-3)
    assert result.num_cached_tokens == 30


def quantised_table(source, folder, kind):
    """A copy of a checkpoint with its table as it is published, and one with the same values."""
    tensors = load_file(source / "model.safetensors")
    names = [f"{TABLE}shard_{number}.weight" for number in range(3)]
    sizes, table = [len(tensors[n]) for n in names], torch.cat([tensors[n] for n in names])
    if kind == "fp8":
        by_row = {"": (table * 256).to(torch.float8_e4m3fn)}
        shared, values = (
            {"weight_scale": torch.tensor([1 / 256]).bfloat16()},
            by_row[""].float() / 256,
        )
    else:
        parts, values = compress(table, "nvfp4-pack-quantized", NVFP4)
        by_row = {"": parts["weight_packed"], "_scale": parts["weight_scale"]}
        shared = {"weight_scale_2": 1 / parts["weight_global_scale"]}
    for name, parts, own in ("stored", by_row, shared), ("values", {"": values}, {}):
        new = {TABLE + leaf: tensor for leaf, tensor in own.items()}
        for suffix, part in parts.items():
            new |= {n + suffix: s.clone() for n, s in zip(names, part.split(sizes), strict=True)}
        save_file(tensors | new, tiny.copy(source, folder / name) / "model.safetensors")
    return folder / "stored", folder / "values"


@extended
@pytest.mark.parametrize(("kind", "options"), [("fp8", {}), ("nvfp4", ON_DISK)], ids=str)
def test_a_quantised_table(checkpoint, tmp_path, kind, options):
    stored, values = quantised_table(checkpoint(MOE), tmp_path, kind)
    expected = tiny.Oracle(values).logits(TOKENS)
    assert np.abs(expected - tiny.Oracle(checkpoint(MOE)).logits(TOKENS)).max() > 0.01
    np.testing.assert_allclose(paged_logits(stored, **options), expected, atol=1e-4)


@extended
def test_a_table_that_is_quantised_while_loading_is_the_same_in_either_place(checkpoint):
    folder = checkpoint(MOE)
    here, there = (paged_logits(folder, quantization="int8", **where) for where in ({}, ON_HOST))
    np.testing.assert_allclose(here, there, atol=1e-5)
    assert 1e-3 < np.median(np.abs(here - tiny.Oracle(folder).logits(TOKENS))) < 0.1


@extended
def test_the_published_fp8_format_also_after_converting(checkpoint, tmp_path):
    """Its layers have scales by block, and its table has one scale."""
    stored, values = quantised_table(checkpoint(MOE), tmp_path, "fp8")
    rounded = quantize_checkpoint(values, tmp_path / "fp8", "fp8-block")
    tensors = load_file(tmp_path / "fp8" / "model.safetensors")
    tensors |= {n: t for n, t in load_file(stored / "model.safetensors").items() if TABLE in n}
    save_file({n: t.clone() for n, t in tensors.items()}, tmp_path / "fp8" / "model.safetensors")
    main(["convert", str(tmp_path / "fp8"), str(tmp_path / "converted")])
    expected = tiny.Oracle(rounded).logits(TOKENS)
    for name in "fp8", "converted":
        np.testing.assert_allclose(paged_logits(tmp_path / name), expected, atol=1e-4)


def planned(folder, hardware=None, **options):
    if hardware:
        options |= {"load_format": "dummy", "speculative_config": "auto", "max_model_len": 4096}
    config = EngineConfig.from_keywords({"model": folder, **options})
    return make_plan(config, hardware and Hardware.named(hardware, 0.9))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"shard_1.weight": None}, {}, r"lacks \S+shard_1\.weight"),
        ({"shard_2.weight": None}, {}, r"do not fit its config: \S+ngram_embedding"),
        ({"shard_1.weight": torch.ones(3, 5)}, {}, "not alike"),
        ({"weight_scale": torch.ones(1)}, {}, "is float32, yet has weight_scale"),
        ({"shard_0.weight": torch.ones(3, 16).to(torch.float8_e4m3fn)}, {}, "lacks .*weight_scale"),
        ({}, {"quantization": "fp8", **ON_DISK}, "Use cpu_offload"),
        ({}, {"engram_config": {"cpu_ofload": True}}, "Did you mean 'cpu_offload'"),
        ({}, {"engram_config": {"cpu_offload": "no"}}, "must be bool"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(checkpoint, tmp_path, change, options, message):
    tensors = load_file(checkpoint(MOE) / "model.safetensors")
    tensors |= {TABLE + name: tensor for name, tensor in change.items()}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, tiny.copy(checkpoint(MOE), tmp_path) / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        planned(tmp_path, **options)


@extended
def test_a_card_too_small_for_the_table_gets_a_remedy_that_works(tmp_path):
    folder, remedy = tiny.CONFIGS / "Qwen--Qwen4-35B-A3B", '={"cpu_offload": True};'
    with pytest.raises(SetupError, match=rf"(?s)n-gram table +19\.07 GiB.*{remedy}"):
        planned(folder, "2xL40S", tensor_parallel_size=2)
    plan = planned(folder, "2xL40S", tensor_parallel_size=2, **ON_HOST)
    assert "38.15 GiB in the host's memory" in tiny.described(plan)

    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    plan = planned(tiny.copy(folder, tmp_path, quantization_config=fp8), "H100")
    assert "n-grams  on the devices" in tiny.described(plan)
    assert math.isclose(plan.memory.parts["n-gram table"], 20.5e9, rel_tol=0.07)


@extended
@pytest.mark.parametrize(
    ("name", "billions", "ways", "stages"),
    [  # The sizes that their makers give, with the n-grams and without what is not for text.
        ("Qwen--Qwen4-35B-A3B", 35 + 20.5, 1, 1),
        ("Qwen--Qwen3.8-Flash-Next", 125 + 51, 8, 1),
        ("Qwen--Qwen3.8-27B", 27, 1, 1),
        ("Qwen--Qwen3.8-2.4T-A95B-FP8", 2400, 16, 2),
    ],
)
def test_a_published_config_is_planned_at_full_size(name, billions, ways, stages):
    sizes = {"tensor_parallel_size": ways, "pipeline_parallel_size": stages}
    plan = planned(tiny.CONFIGS / name, f"{ways * stages}xH200", **sizes)
    assert math.isclose(plan.weights.count, billions * 1e9, rel_tol=0.02)
    assert "MTP head" in plan.drafting.description


@extended
@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe"])
def test_so_is_the_default_config_of_transformers(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = tiny.class_of(config.text_config)(config.text_config).num_parameters()
    assert planned(tmp_path, "2xH200", tensor_parallel_size=2).weights.count == expected


@extended
def test_new_weights_may_hold_a_table_in_shards_unless_it_is_on_the_host(checkpoint):
    tensors = load_file(checkpoint(MOE, noise=0.5) / "model.safetensors")
    shards = {name: tensor for name, tensor in tensors.items() if ".shard_" in name}

    def update(plan):
        return plan_update(plan.target, plan.weights, named_tensors(shards), "cpu", complete=False)

    [(weight, members)] = update(planned(checkpoint(MOE)))
    expected = torch.cat([shards[name] for name in sorted(shards)])
    np.testing.assert_array_equal(read_weight(members, weight), expected)
    with pytest.raises(SetupError, match="on the host cannot be changed"):
        update(planned(checkpoint(MOE), **ON_HOST))
