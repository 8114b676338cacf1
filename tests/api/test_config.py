import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jspec import LLM, SetupError
from jspec.api.config import EngineConfig


def config(**keywords):
    return EngineConfig.from_keywords({"model": "m", **keywords})


def drafter(**keys):
    return {"speculative_config": {"model": "d", "num_speculative_tokens": 3, **keys}}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_modle_len": 5}, "no option 'max_modle_len'. Did you mean 'max_model_len'"),
        (
            {"speculative_config": {"model": "d", "num_speculative_tokeens": 1}},
            "^speculative_config has no .* Did you mean 'num_speculative_tokens'",
        ),
        ({"speculative_config": {"method": "ngram"}}, "needs num_speculative_tokens"),
        ({"speculative_config": "{'model': 1}"}, "not valid JSON"),
        ({"speculative_config": ["d"]}, "must be a dict"),
        ({"speculative_model": "other", **drafter()}, "contradicts"),
        (drafter(num_speculative_tokens=0), "must be from 1 to 32"),
        (drafter(method="peagle"), "method is 'peagle', but must be 'draft_model' or 'ngram'"),
        (drafter(method="ngram"), "uses no model"),
        (drafter(method="suffix"), "To use both, give suffix_decoding_max_tree_depth"),
        (drafter(model="suffix", prompt_lookup_max=3), "prompt_lookup_max is for n-gram lookup"),
        (drafter(model="suffix", prompt_lookup_min=25), "above suffix_decoding_max_tree_depth"),
        (drafter(model="ngram", suffix_decoding_corpus_tokens=9), "Use method 'suffix'"),
        (drafter(suffix_decoding_max_cached_requests=-1), "at least 0"),
        (drafter(model="ngram", prompt_lookup_min=4, prompt_lookup_max=2), "is above"),
        (drafter(rejection_sample_method="synthetic"), "'block' or 'standard'"),
        (drafter(synthetic_acceptance_length=2), 'load_format="dummy"'),
        (drafter(num_speculative_tokens_per_batch_size=[[4, 1, 2]]), "smallest, largest, drafts"),
        (drafter(model="ngram", quantization="fp8"), "applies only to method 'draft_model' or"),
        (drafter(subfolder="x"), "subfolder='x' is not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "must be 'auto' or 'fp8' or 'fp8_e4m3'"),
        ({"cpu_offload_gb": 2}, "cpu_offload_gb=2 is not supported.*set it to 0"),
        ({"nnodes": 2, "node_rank": 2}, "must be below nnodes"),
        ({"nnodes": 2, "tensor_parallel_size": 3}, "2 hosts cannot share a mesh of 3"),
        (
            {"tensor_parallel_size": 6, **drafter(draft_tensor_parallel_size=4)},
            "one of: 1, 2, 3, 6",
        ),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"max_num_seqs": True}, "must be int"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "at most 1"),
        ({"block_size": 0, "sed": 1, **drafter(modle="x")}, "^3 problems"),
    ],
)
def test_refusals_name_the_cause_and_the_remedy(keywords, message):
    with pytest.raises(SetupError, match=message):
        LLM("never/opened", **keywords)


def test_every_spelling_of_a_drafter_is_the_same():
    expected = config(**drafter())
    assert config(speculative_config='{"model": "d", "num_speculative_tokens": 3}') == expected
    assert config(spec_model="d", spec_tokens=3) == expected
    older = {"speculative_model": "d", "speculative_draft_tensor_parallel_size": None}
    assert config(**older, num_speculative_tokens=np.int64(3)) == expected
    assert config(**drafter(adaptive=None, quantization=None), tensor_parallel_size=1) == expected


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp", "qwen3_next_mtp", "glm4_moe_mtp"])
def test_mtp_needs_no_model_and_defaults_to_four_drafts(method):
    speculative = config(spec_method=method).speculative_config
    assert (speculative.method, speculative.num_speculative_tokens) == ("mtp", 4)


def test_ngram_bounds_default_as_in_vllm():
    def bounds(**keywords):
        return config(num_speculative_tokens=2, **keywords).speculative_config.ngram_range

    assert bounds(speculative_config={"method": "ngram"}) == (5, 5)
    assert bounds(speculative_config={"method": "ngram", "prompt_lookup_max": 3}) == (3, 3)
    assert bounds(speculative_model="[ngram]", ngram_prompt_lookup_max=3) == (1, 3)


@pytest.mark.parametrize("dtype", ["half", jnp.float16, np.dtype("float16"), torch.float16])
def test_dtypes_by_name_or_object(dtype):
    assert config(dtype=dtype).dtype == "float16"


def test_an_option_with_no_meaning_says_so_once(caplog):
    assert config(enforce_eager=True) == config(enforce_eager=True) == config()
    assert caplog.text.count("enforce_eager has no meaning") == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere.Echo", "No module named 'nowhere'"),
        ("json.JSONDecoder", "no subclass of jspec.Drafter"),
        ("tests.scripted.Constant", "missing 1 required"),
        ("owner/name", "invalid format"),
        (None, "module.Class"),
    ],
)
def test_a_custom_class_that_cannot_be_made(name, cause):
    keywords = {"spec_method": "custom_class", "spec_model": name, "spec_tokens": 2}
    with pytest.raises(SetupError, match=cause):
        EngineConfig.from_keywords({"model": "m", **keywords})
