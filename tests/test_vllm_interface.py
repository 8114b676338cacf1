"""What scripts written for vLLM use, beyond generating."""

import dataclasses
import importlib
import json
import re
from pathlib import Path

import pytest
import torch

import jspec
from jspec import (
    LLM,
    BeamSearchParams,
    EngineArgs,
    FlexibleArgumentParser,
    JspecError,
    LLMEngine,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    SetupError,
    TokensPrompt,
)
from jspec.api import absent
from jspec.api.config import EngineConfig
from jspec.compat.modules import MODULES
from jspec.loader.hf import parse_config
from jspec.loader.overrides import with_overrides
from jspec.plan import make_plan
from jspec.plan.identity import identify
from tests import tiny

PROMPT = tiny.prompt(20)
PARTS = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)


def config_of(model, **options):
    return EngineConfig.from_keywords({"model": model, **options})


def test_beams_are_those_of_transformers(speculative, oracle):
    prompts, params = [PROMPT, [300], tiny.prompt(5)], BeamSearchParams(3, 7, ignore_eos=True)
    first, failed, last = speculative.beam_search(prompts, params)
    assert (failed.sequences, "0 to 299" in failed.error) == ([], True)
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 7, "eos_token_id": None}
    for prompt, output in (prompts[0], first), (prompts[2], last):
        expected = oracle.model.generate(
            torch.tensor([prompt]), **search, output_scores=True, return_dict_in_generate=True
        )
        assert [beam.tokens for beam in output.sequences] == expected.sequences.tolist()
        scores = [beam.cum_logprob / 7 for beam in output.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)
    assert first.sequences[0].text == tiny.tokenizer().decode(first.sequences[0].tokens, True)
    tiny.assert_idle(speculative)


def test_a_beam_that_ends_is_ranked_by_the_length_penalty(make_llm, oracle):
    [end] = oracle.greedy(PROMPT, 1)
    llm = make_llm(override_generation_config={"eos_token_id": end}, logprobs_mode="raw_logits")
    short, long = (
        llm.beam_search(PROMPT, BeamSearchParams(2, 5, length_penalty=penalty))[0].sequences[0]
        for penalty in (0, 4)
    )
    assert (short.tokens, short.finish_reason) == ([*PROMPT, end], "stop")
    expected = torch.tensor(oracle.logits(PROMPT)[-1]).log_softmax(0)[end].item()
    assert short.cum_logprob == pytest.approx(expected, abs=1e-4)
    assert len(long.tokens) == len(PROMPT) + 5


@pytest.mark.parametrize(
    ("options", "call", "kept"),
    [
        ({"truncate_prompt_tokens": 7}, {}, slice(-7, None)),
        ({"truncate_prompt_tokens": -1}, {}, slice(3 - tiny.CONTEXT, None)),
        ({}, {"truncation": True, "max_length": 9}, slice(-9, None)),
        ({}, {"truncate_prompt_tokens": 9, "truncation_side": "right"}, slice(9)),
    ],
)
def test_a_prompt_of_any_length_can_be_truncated(plain, oracle, options, call, kept):
    text = " ".join(map(str, range(2000)))
    tokens, params = tiny.tokenizer().encode(text), tiny.params(3, **options)
    prompts = [text, TokensPrompt(prompt_token_ids=tokens)]
    for result in plain.generate(prompts, params, tokenization_kwargs=call, lora_request=None):
        assert result.prompt_token_ids == tokens[kept]
        assert result.outputs[0].token_ids == oracle.greedy(tokens[kept], 3)


def test_a_clone_is_its_own_and_can_do_without_text(plain):
    params = tiny.params(4, logprobs=0, stop_token_ids=[1])
    clone = params.clone()
    clone.stop_token_ids.append(0)
    clone.detokenize = False
    usual, bare = tiny.run(plain, [PROMPT] * 2, [params, clone])
    assert (params.stop_token_ids, bare.token_ids, bare.text) == ([1], usual.token_ids, "")
    assert usual.text and bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_each_output_kind_from_a_stream_and_from_steps(speculative):
    def stepped(params):
        engine = LLMEngine(speculative)
        for name in "kept", "dropped":
            engine.add_request(name, PROMPT, params)
        with pytest.raises(RequestError, match="still open"):
            engine.add_request("kept", PROMPT, params)
        engine.abort_request(["dropped"])
        while engine.has_unfinished_requests():
            yield from engine.step()

    whole = tiny.run_one(speculative, PROMPT, tiny.params(30))
    streams = {
        kind: [
            [result.outputs[0] for result in results]
            for params in [tiny.params(30, output_kind=kind)]
            for results in (speculative.stream(PROMPT, params), stepped(params))
        ]
        for kind in (None, *RequestOutputKind)
    }
    assert streams[RequestOutputKind.FINAL_ONLY] == [[whole], [whole]]
    for outputs in streams[None][0], *streams[RequestOutputKind.DELTA]:
        assert len(outputs) > 1 and "".join(output.text for output in outputs) == whole.text
    for outputs in streams[None][1], *streams[RequestOutputKind.CUMULATIVE]:
        assert len(outputs) > 1 and outputs[-1] == whole and not outputs[0].finished()
        assert all(whole.text.startswith(output.text) for output in outputs)
    tiny.assert_idle(speculative)


def test_metrics_count_what_ran_and_the_prefix_cache_can_be_reset(make_llm, sibling):
    llm, prompt = make_llm(sibling), tiny.prompt(40)
    results = llm.generate([prompt] * 2, tiny.params(30))
    metrics, drafts = (
        {m.name.removeprefix("vllm:"): m for m in llm.get_metrics()},
        results.speculation,
    )
    assert (metrics["prompt_tokens"].value, metrics["generation_tokens"].value) == (80, 60)
    assert metrics["prefix_cache_hits"].value == results[1].num_cached_tokens == 32
    assert metrics["spec_decode_num_draft_tokens"].value == drafts.drafted
    by_position = metrics["spec_decode_num_accepted_tokens_per_pos"].values
    assert (len(by_position), sum(by_position)) == (4, drafts.accepted) and drafts.accepted
    lengths = metrics["request_generation_tokens"]
    assert (lengths.count, lengths.sum, lengths.buckets["20.0"], lengths.buckets["50.0"]) == (
        2,
        60,
        0,
        2,
    )
    assert metrics["num_requests_running"] == jspec.Gauge(
        "vllm:num_requests_running", lengths.labels, 0
    )
    own = results[0].metrics
    assert own.queued_ts < own.scheduled_ts < own.first_token_ts < own.last_token_ts
    assert own.num_generation_tokens == 30
    assert llm.reset_prefix_cache()
    assert llm.generate(prompt, tiny.params(1))[0].num_cached_tokens == 0


@pytest.mark.parametrize(
    ("template", "content_format", "expected"),
    [
        (PARTS, None, "[a][b]"),
        (PARTS, "openai", "[a][b]"),
        (tiny.TEMPLATE, "string", "user:a\nb;bot:"),
    ],
    ids=["found", "openai", "string"],
)
def test_a_template_gets_content_in_its_format(plain, template, content_format, expected):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    options = {"chat_template": template, "chat_template_content_format": content_format}
    assert plain.chat(messages, tiny.params(1), False, **options)[0].prompt == expected


def test_the_template_and_the_generation_config_can_be_replaced(target, tmp_path):
    model = tiny.copy(target, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 7, "top_k": 3}')
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    (tmp_path / "own.jinja").write_text(PARTS, "utf-8-sig")
    for options, expected in [
        ({}, {"top_k": 3}),
        ({"generation_config": "vllm"}, {}),
        ({"generation_config": tmp_path}, {"top_p": 0.5}),
        ({"override_generation_config": {"min_p": 0.1}}, {"top_k": 3, "min_p": 0.1}),
    ]:
        config = config_of(model, chat_template=tmp_path / "own.jinja", **options)
        text = make_plan(config).text
        assert (text.sampling_defaults, text.end_tokens) == (expected, {tiny.EOS, 7})
        assert text.tokenizer.chat_template == PARTS
        assert identify(config).keys() - identify(config_of(model)).keys() == {
            "chat_template",
            *options,
            *["generation_config.json"] * (tmp_path in options.values()),
        }


ROPE = {"rope_type": "linear", "factor": 2.0}


def stretch(config):
    config.rope_parameters |= ROPE
    return config


@pytest.mark.parametrize("overrides", [{"rope_scaling": ROPE}, {"rope_parameters": ROPE}, stretch])
@pytest.mark.parametrize(
    "stored",
    [
        {
            "model_type": "llama",
            "rope_theta": 50.0,
            "rope_scaling": {"type": "linear", "factor": 8.0},
        },
        {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    ],
)
def test_overrides_of_rope_hold_under_either_name_and_keep_its_base(tmp_path, stored, overrides):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = config_of(tmp_path, hf_overrides=overrides)
    changed = with_overrides(config.open(config.model), config).read_json("config.json")
    assert parse_config(changed).rope_parameters.items() >= (ROPE | {"rope_theta": 50.0}).items()


def test_overrides_reach_the_model_and_a_multimodal_ones_text_part(target):
    assert (
        make_plan(config_of(target, hf_overrides={"rope_scaling": ROPE})).memory.max_model_len
        == 256
    )
    folder = tiny.CONFIGS / "Qwen--Qwen3.5-27B"
    for overrides in {"rms_norm_eps": 0.5}, {"text_config": {"rms_norm_eps": 0.5}}:
        config = config_of(folder, hf_overrides=overrides)
        text = with_overrides(config.open(config.model), config).read_json("config.json")[
            "text_config"
        ]
        assert (text["rms_norm_eps"], text["num_hidden_layers"]) == (0.5, 64)


def test_the_token_goes_to_the_hub_and_is_never_shown(target, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **k: calls.append(k) or target
    )
    config = config_of("our/model", hf_token="hf_secret", tokenizer_revision="v2")
    repository = make_plan(dataclasses.replace(config, load_format="dummy")) and config.open("a/b")
    repository.fetch(["absent.safetensors"])
    assert [call["token"] for call in calls] == ["hf_secret"] * 4
    assert [call["revision"] for call in calls[:2]] == [None, "v2"]
    assert "hf_secret" not in repr((config, repository))


def test_a_scripts_own_parser_takes_the_engines_flags():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    args = parser.parse_args(
        "--max_model_len=2k -tp 2 --enforce-eager --spec-method suffix".split()
    )
    expected = config_of("m", max_model_len=2000, tensor_parallel_size=2, spec_method="suffix")
    for keywords in vars(args), dataclasses.asdict(EngineArgs.from_cli_args(args)):
        assert EngineConfig.from_keywords(keywords) == expected
    with pytest.raises(SetupError, match="reads only text"):
        EngineArgs("m", enable_prompt_embeds=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(["a"]), "LLM.embed is not supported.*LLM.choose"),
        (lambda llm: llm.collective_rpc("f"), "LLM.update_weights"),
        (lambda llm: llm.generate("a", lora_request=object()), "must be a LoRARequest"),
        (lambda llm: llm.generate("a", use_tdqm=False), "no option 'use_tdqm'"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "only text"),
        (lambda llm: llm.generate({"prompt_embeds": torch.ones(2, 2)}), "prompt_embeds is not"),
        (lambda llm: llm.generate("xyz", tokenization_kwargs={"max_length": 2}), "truncation=True"),
        (
            lambda llm: llm.generate("a", tokenization_kwargs={"padding": True}),
            "padding=True is not",
        ),
        (lambda llm: llm.chat([{"role": "user"}], chat_template_content_format="x"), "or openai"),
        (lambda llm: llm.beam_search("a", SamplingParams()), "takes BeamSearchParams"),
        (lambda llm: llm.beam_search("a", BeamSearchParams(11, 1)), "max_logprobs=22"),
        (lambda llm: BeamSearchParams(0, 1), "beam_width is 0"),
        (lambda llm: LLM("m", runner="pooling"), "runner='pooling'.*only generates text"),
        (lambda llm: LLM("m", tokenizer_mode="mistral"), "Hugging Face's files"),
        (
            lambda llm: importlib.import_module("jspec.config").VllmConfig,
            "LLM.plan describes",
        ),
    ],
)
def test_what_is_left_out_is_refused_by_name(plain, call, message):
    with pytest.raises(JspecError, match=message):
        call(plain)


def test_refusals_are_still_pythons_own_errors(plain):
    assert not hasattr(plain, "apply_model")
    with pytest.raises(ImportError, match="AsyncLLMEngine is not supported"):
        from jspec import AsyncLLMEngine  # noqa: F401


def test_the_manual_lists_every_method_and_import():
    page = (Path(__file__).parents[1] / "docs" / "vllm.md").read_text()
    methods = [name for name in vars(LLM) if not name.startswith("_")]
    assert {*methods, *absent.METHODS, *absent.IMPORTS} <= set(re.findall(r"`(\w+)`", page))
    assert not [name for name in absent.METHODS if hasattr(LLM, name)]
    assert not {*absent.IMPORTS} & {*jspec.__all__}
    package = Path(jspec.__file__).parent
    assert not [m for m in MODULES if any(package.glob(m.replace(".", "/") + ".py"))]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import jspec.envs as envs", "jspec.envs.*jspec serve"),
        ("from jspec.assets.image import ImageAsset", "jspec.assets.*only text"),
        ("from jspec.utils.network_utils import get_ip", "jspec.utils.network_utils.*docs/vllm"),
        ("from jspec import nothing", "cannot import name 'nothing'"),
    ],
)
def test_an_internal_module_is_refused_by_name(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement, {})
