"""LoRA adapters. PEFT writes them, and is their oracle."""

import json
import shutil

import numpy as np
import peft
import pytest
import scipy.special
import torch

from jspec import LLM, LoRARequest, RequestError, SetupError, generate_table
from jspec.api.config import EngineConfig
from jspec.plan.identity import identify
from tests import tiny
from tests.server.conftest import serve  # noqa: F401
from tests.server.test_control import call

PROMPT = tiny.prompt(37)
PARAMS = tiny.params(8, logprobs=0)
KINDS = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "some": {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "patterns": {
        "r": 2,
        "target_modules": r".*\.1\..*(k|o|down)_proj",
        "rank_pattern": {"down_proj": 6},
        "alpha_pattern": {"self_attn.o_proj": 3},
    },
}


def adapt(base, folder, **config):
    """Saves a random adapter, and returns the oracle that has it."""
    oracle = tiny.Oracle(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"init_lora_weights": False, **config})
    oracle.model = peft.get_peft_model(oracle.model, config).eval()
    oracle.model.save_pretrained(folder)
    return oracle


def assert_follows(output, oracle):
    tokens = output.token_ids
    expected = scipy.special.log_softmax(oracle.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1], -1)
    assert tokens == expected.argmax(-1).tolist() != []
    found = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
    np.testing.assert_allclose(found, expected.max(-1), atol=1e-4)


def run(llm, requests):
    results = llm.generate([PROMPT] * len(requests), PARAMS, lora_request=requests, use_tqdm=False)
    return [result.outputs[0] for result in results]


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    """Each one's request and oracle."""
    folders = {name: tmp_path_factory.mktemp(name) for name in KINDS}
    return {
        name: (LoRARequest(name, number, folders[name]), adapt(target, folders[name], **config))
        for number, (name, config) in enumerate(KINDS.items(), 1)
    }


@pytest.fixture(scope="module")
def llm(make_llm, sibling, adapters):
    named = f"some={adapters['some'][0].lora_path}"
    with make_llm(
        sibling, enable_lora=True, max_loras=3, max_lora_rank=8, lora_modules=named
    ) as llm:
        yield llm


def test_a_batch_mixes_three_adapters_and_the_base_with_a_drafter(llm, adapters, oracle):
    assert_follows(run(llm, [None])[0], oracle)
    programs = dict(tiny.engine(llm).runner.ready)
    requests, oracles = zip(*adapters.values(), (None, oracle), strict=True)
    for cached in [0, 0, 0, 32], [32] * 4:
        results = llm.generate([PROMPT] * 4, PARAMS, lora_request=requests, use_tqdm=False)
        assert [result.num_cached_tokens for result in results] == cached
        for result, own in zip(results, oracles, strict=True):
            assert_follows(result.outputs[0], own)
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 4
    assert max(r.metrics.scheduled_ts for r in results) < min(
        r.metrics.last_token_ts for r in results
    )
    assert 0 < results.speculation.accepted < results.speculation.drafted
    assert tiny.engine(llm).runner.ready == programs


def test_more_adapters_than_places_take_turns_and_outlast_sleep(llm, adapters, target, tmp_path):
    fourth = LoRARequest("fourth", 4, tmp_path), adapt(target, tmp_path, r=3)
    requests, oracles = zip(*[fourth, *adapters.values()] * 2, strict=True)
    for output, own in zip(run(llm, requests), oracles, strict=True):
        assert_follows(output, own)
    llm.sleep(2)
    llm.wake_up()
    assert_follows(run(llm, requests[-1:])[0], oracles[-1])
    tiny.assert_idle(llm)


def test_an_adapter_is_read_again_only_when_asked(llm, target, tmp_path):
    old = adapt(target, tmp_path, r=3)
    run(llm, [request := LoRARequest("policy", 9, tmp_path)])
    new = adapt(target, tmp_path, r=5)
    assert_follows(run(llm, [request])[0], old)
    assert_follows(run(llm, [LoRARequest("policy", 9, tmp_path, load_inplace=True)])[0], new)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 9}, "max_lora_rank=9"),
        ({"lora_alpha": float("nan")}, "not finite"),
    ],
)
def test_what_cannot_be_honoured_fails_alone(llm, target, tmp_path, config, message):
    adapt(target, tmp_path, **config)
    requests = [LoRARequest("bad", 7, tmp_path), None]
    bad, good = llm.generate([PROMPT] * 2, PARAMS, lora_request=requests, use_tqdm=False)
    assert message in bad.error
    assert good.outputs[0].finish_reason == "length"


def test_refusals_before_anything_runs(plain, adapters, checkpoint):
    request = adapters["all"][0]
    with pytest.raises(RequestError, match="enable_lora"):
        plain.generate("a", lora_request=request)
    with pytest.raises(RequestError, match="lora_int_id is 0"):
        LoRARequest("a", 0, "folder")
    with pytest.raises(SetupError, match="NAME=FOLDER"):
        LLM("m", enable_lora=True, lora_modules=["folder"])
    with pytest.raises(SetupError, match="the model that it was trained on"):
        LLM(checkpoint(hidden_size=16), enable_lora=True, default_lora=request.lora_path)


def test_a_job_knows_its_adapter_by_its_values(adapters, tmp_path):
    folder = shutil.copytree(adapters["all"][0].lora_path, tmp_path / "copy")
    before = identify(EngineConfig(model=str(folder)))
    assert before == identify(EngineConfig(model=str(adapters["all"][0].lora_path)))
    config = json.loads((file := folder / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"lora_alpha": 1}))
    assert before != identify(EngineConfig(model=str(folder)))


def test_the_server_takes_an_adapter_for_a_model(serve, llm, adapters):  # noqa: F811
    def tokens(model):
        extra = {"return_token_ids": True, "ignore_eos": True}
        answer = client.completions.create(
            model=model, prompt=PROMPT, temperature=0, max_tokens=8, extra_body=extra
        )
        assert answer.model == model
        return answer.choices[0].token_ids

    body = {"lora_name": "all", "lora_path": str(adapters["all"][0].lora_path)}
    with serve(llm, controlled=True) as client:
        assert call(client, "/v1/load_lora_adapter", body) == {"status": "loaded"}
        assert call(client, "/v1/load_lora_adapter", body) == 400
        assert [model.id for model in client.models.list()] == ["tiny", "alias", "some", "all"]
        for name in "some", "all":
            assert tokens(name) == adapters[name][1].greedy(PROMPT, 8)
        assert call(client, "/v1/unload_lora_adapter", body) == {"status": "unloaded"}
        assert call(client, "/v1/completions", {"model": "all", "prompt": "a"}) == 404


def test_a_row_names_its_adapter(llm, adapters, oracle):
    rows = {"prompt_token_ids": [PROMPT] * 3, "lora": ["some", None, "other"]}
    table = generate_table(llm, rows, tiny.params(8, detokenize=False))
    expected = [own.greedy(PROMPT, 8) for own in (adapters["some"][1], oracle)]
    assert table["token_ids"] == [*expected, None]
    assert "no adapter 'other'" in table["error"][2]


@pytest.mark.slow
@pytest.mark.extended
def test_with_trees_and_a_head_whose_target_is_then_replaced(make_llm, with_head, tmp_path):
    base, new = with_head("deepseek_v3"), with_head("deepseek_v3", noise=0.15)
    config = {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "num_tree_nodes": 4}
    with make_llm(model=base, speculative_config=drafts, enable_lora=True) as llm:
        for number, folder in enumerate([base, new], 1):
            llm.update_weights(folder)
            oracle = adapt(folder, tmp_path, **config)
            [output] = run(llm, [LoRARequest("a", number, tmp_path)])
            assert_follows(output, oracle)
            assert output.speculation.trees


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "modules", "options"),
    [
        tiny.slow("llama", "all-linear", {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}),
        tiny.extended("gpt2", "all-linear", {"data_parallel_size": 2}),
        tiny.extended("phi3", "all-linear", {}),
        tiny.extended("gemma4_text", r".*layers.*(_proj|_gate|_projection)", {}),
        tiny.extended("qwen3_5_text", "all-linear", {"tensor_parallel_size": 2}),
    ],
)
def test_an_adapters_folder_is_a_model(make_llm, checkpoint, tmp_path, kind, modules, options):
    oracle = adapt(checkpoint(kind), tmp_path, r=20, lora_alpha=20, target_modules=modules)
    with make_llm(model=tmp_path, **options) as llm:
        assert_follows(run(llm, [None])[0], oracle)


@pytest.mark.slow
def test_over_a_quantised_base(make_llm, target, tmp_path):
    oracle = adapt(target, tmp_path, **KINDS["all"])
    for name, weight in oracle.model.named_parameters():
        if name.endswith("base_layer.weight"):
            scales = weight.data.abs().amax(1, keepdim=True) / 127
            weight.data = (weight.data / scales).round() * scales
    with make_llm(model=tmp_path, quantization="int8") as llm:
        assert_follows(run(llm, [None])[0], oracle)
