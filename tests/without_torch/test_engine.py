"""The engine's core against a Llama in NumPy. `.ci/newest` runs it with the newest jax."""

import functools
import json
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import expit, log_softmax, softmax

from jspec import LLM, SamplingParams
from jspec.executor.piecewise import Piecewise
from jspec.llm import engine_of
from tests import quick

# With the usual jax, other tests cover all this. Each test here chooses its own shortcuts.
pytestmark = [
    getattr(pytest.mark, name) for name in "slow extended as_shipped adaptive background".split()
]

VOCAB, HIDDEN, HEADS, COUNT = 64, 32, 2, 16
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
}
LAYER = "model.layers.0."
SHAPES = {
    **dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCAB, HIDDEN)),
    **{f"{LAYER}self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"},
    **{f"{LAYER}mlp.{part}_proj": (HIDDEN, HIDDEN) for part in ("gate", "up", "down")},
    **{f"{LAYER}{part}_layernorm": (HIDDEN,) for part in ("input", "post_attention")},
    "model.norm": (HIDDEN,),
}
PROMPTS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (40, 1, 17, 9, 30)]
GREEDY = SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A target, and a drafter that is the target with noise added."""

    def save(noise):
        folder, (values, jitter) = (
            tmp_path_factory.mktemp("llama"),
            np.random.default_rng(0).spawn(2),
        )
        tensors = {
            f"{name}.weight": np.float32(
                (values.normal(size=shape) + noise * jitter.normal(size=shape)) / 4
                + (len(shape) == 1)
            )
            for name, shape in SHAPES.items()
        }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIG))
        return folder

    return save(0), save(0.15)


def logprobs(weights, tokens):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{LAYER}{name}_proj.weight"].T

    def rotated(x):
        half = x.shape[-1] // 2
        angles = np.arange(len(x))[:, None, None] * 100.0 ** -(np.arange(half) / half)
        return (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    h = norm(x, f"{LAYER}input_layernorm")
    q, k, v = (linear(h, f"self_attn.{part}").reshape(len(x), HEADS, -1) for part in "qkv")
    scores = np.einsum("qhd,khd->hqk", rotated(q), rotated(k).conj()).real / q.shape[-1] ** 0.5
    shares = softmax(np.where(np.tri(len(x)), scores, -np.inf), -1)
    x = x + linear(np.einsum("hqk,khd->qhd", shares, v).reshape(x.shape), "self_attn.o")
    h = norm(x, f"{LAYER}post_attention_layernorm")
    gate = linear(h, "mlp.gate")
    x = x + linear(gate * expit(gate) * linear(h, "mlp.up"), "mlp.down")
    return log_softmax(norm(x, "model.norm") @ weights["lm_head.weight"].T, -1)


@pytest.fixture
def make(folders, monkeypatch):
    def make(keep=("options",), drafts=3, **options):
        monkeypatch.undo()
        quick.simplify(keep, monkeypatch.setattr)
        drafter = {"spec_model": folders[1], "spec_tokens": drafts} if drafts else {}
        return LLM(folders[0], skip_tokenizer_init=True, max_num_seqs=4, **drafter, **options)

    return make


def generate(llm, params):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def assert_greedy(folder, outputs):
    exact = functools.partial(logprobs, load_file(folder / "model.safetensors"))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = exact(prompt + output.token_ids[:-1])[-COUNT:]
        assert output.token_ids == expected.argmax(-1).tolist()
        assert output.cumulative_logprob == pytest.approx(expected.max(-1).sum(), abs=1e-3)


def assert_drafted(outputs):
    accepted, drafted = np.sum(
        [(o.speculation.accepted, o.speculation.drafted) for o in outputs], 0
    )
    assert 0 < accepted < drafted


def test_as_shipped(make, folders):
    with make(keep=("adaptive", "background", *quick.COMPILING), drafts=0) as llm:
        assert_greedy(folders[0], generate(llm, GREEDY))


def test_greedy_and_seeded_requests_through_preemption(make, folders):
    llm = make(block_size=4, num_gpu_blocks_override=17, max_num_batched_tokens=32)
    assert_greedy(folders[0], outputs := generate(llm, GREEDY))
    assert_drafted(outputs)
    assert engine_of(llm).schedulers[0].preemptions > 0

    seeded = SamplingParams(seed=3, top_k=9, top_p=0.9, presence_penalty=1, ignore_eos=True)
    sampled, plain = generate(llm, seeded), generate(make(drafts=0), seeded)
    assert [o.token_ids for o in sampled] == [o.token_ids for o in plain]
    assert [o.token_ids for o in sampled] != [o.token_ids for o in outputs]
    assert_drafted(sampled)


@pytest.mark.parametrize("options", [{"kernels": "interpret"}, {"tensor_parallel_size": 2}])
def test_with_kernels_and_on_a_mesh(make, folders, options):
    assert jax.device_count() > 1
    assert_greedy(folders[0], outputs := generate(make(keep=(), **options), GREEDY))
    assert_drafted(outputs)


def test_in_pieces(make, folders):
    """Cutting reads jaxprs, which change between versions."""
    with mock.patch("jspec.plan.forms._MOST_SHALLOW", 0):
        llm = make(keep=(), tensor_parallel_size=2)
    assert_greedy(folders[0], outputs := generate(llm, GREEDY))
    assert_drafted(outputs)
    assert any(isinstance(each, Piecewise) for each in engine_of(llm).runner.ready.values())
