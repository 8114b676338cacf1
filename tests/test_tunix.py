"""Tunix's own models and GRPO learner, with jspec as the rollout. The trainer is the oracle.

docs/rollouts.md says how to install Tunix.
"""

import dataclasses
import functools
import importlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jspec import JspecError, SetupError
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.usefixtures("broadcasting")]

PAD, TEMPERATURE = 1, 0.8
PROMPTS = ["abc", "the quick brown fox", "abc", "abc"]
SIZES = {"num_layers": 2, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4, "head_dim": 16}
LLAMA = {"vocab_size": tiny.VOCAB, "rope_theta": 100, "norm_eps": 1e-5, "num_kv_heads": 2}
GEMMA = {"num_embed": tiny.VOCAB, "num_kv_heads": 2, "sliding_window_size": 7}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = "llama3 qwen2 qwen3 qwen3_moe qwen3p5 gemma gemma3 gemma4 gemma4_moe".split()
FLOAT = {"dtype": np.float32, "param_dtype": np.float32}
LORA = r".*(_proj\w*|_einsum|per_layer_input_gate)"


@pytest.fixture(scope="module")
def tunix():
    return pytest.importorskip("tunix")


@pytest.fixture
def broadcasting():
    """Tunix relies on it, in threads of its own too."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


def architecture(family):
    """Its class and its config."""
    module = pytest.importorskip(f"tunix.models.{family.removesuffix('_moe')}.model")
    if family.startswith("gemma"):
        kinds = module.AttentionType.LOCAL_SLIDING, module.AttentionType.GLOBAL
    match family:
        case "llama3":
            name, own = "Llama3", LLAMA
        case "qwen2":
            name, own = "Qwen2", LLAMA | {"use_tied_embedding": True, "head_dim": 8}
        case "qwen3":
            name, own = "Qwen3", LLAMA
        case "qwen3_moe":
            name, own = "Qwen3", LLAMA | EXPERTS
        case "qwen3p5":
            linear = {k: v for k, v in tiny.DEFAULTS["qwen3_5_text"].items() if "linear_" in k}
            name, own = "Qwen3p5", LLAMA | FLOAT | linear | {"full_attention_interval": 2}
        case "gemma":
            norms = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
            caps = {"final_logit_softcap": 3.0, "attn_logits_soft_cap": 1.5}
            caps["sliding_window_size"] = 32  # Tunix misplaces it after padding, if it is narrower.
            name, own = (
                "Gemma",
                GEMMA | norms | caps | {"attention_types": kinds, "num_kv_heads": 4},
            )
        case "gemma3":
            ropes = {"local_base_frequency": 100, "global_scale_factor": 8.0}
            name, own = "Gemma3", GEMMA | ropes | {"num_layers": 6, "param_dtype": np.float32}
        case "gemma4" | "gemma4_moe":
            name = "Gemma4"
            own = GEMMA | {
                **{"num_layers": 4, "attention_pattern": kinds, "frac_shared_layers": 0.5},
                **{"override_kv_shared_ffw_hidden": 96, "per_layer_input_dim": 8},
                **{"global_key_size": 32, "num_global_kv_heads": 1, "k_eq_v_global": True},
            }
            if family.endswith("moe"):
                own |= {"enable_moe": True, "expert_dim": 16} | EXPERTS
    return getattr(module, name), module.ModelConfig(**SIZES | own)


def randomise(model, seed, which=nnx.Param):
    rng = np.random.default_rng(seed)

    def draw(old):
        return jax.numpy.asarray(0.25 * rng.normal(size=old.shape) + (old.ndim == 1) / 2, "float32")

    nnx.update(model, jax.tree.map(draw, nnx.state(model, which)))
    return model


def make_actor(family, *, lora=None):
    kind, config = architecture(family)
    model = randomise(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))), 0)
    if lora is None:
        return model
    qwix = importlib.import_module("qwix")
    provider = qwix.LoraProvider(module_path=lora, rank=4, alpha=6)
    return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(0))


def mesh_of(*ids, shape=(1, 1)):
    return jax.sharding.Mesh(np.array(jax.devices())[list(ids)].reshape(shape), ("fsdp", "tp"))


def make_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<sep>"
    return tokenizer


def make_config(tunix, **changes):
    sizes = {"max_tokens_to_generate": 8, "max_prompt_length": 24, "kv_cache_size": 32}
    return tunix.RolloutConfig(
        **sizes | {"temperature": TEMPERATURE, "return_logprobs": True} | changes
    )


def make_rollout(tunix, actor, config=None, mesh=None, **options):
    from jspec.tunix import Rollout

    return Rollout(
        rollout_actor=actor,
        tokenizer=tunix.TokenizerAdapter(make_tokenizer()),
        mesh=mesh or mesh_of(0),
        rollout_config=config or make_config(tunix),
        **{"max_num_seqs": 4, **options},
    )


def padded(output, width=8):
    return np.array([np.pad(t, (0, width - len(t)), constant_values=PAD) for t in output.tokens])


def trainers_logprobs(actor, output, width=8):
    from tunix.rl.common import compute_per_token_logps

    tokens = output.left_padded_prompt_tokens, padded(output, width)
    ids = {"pad_id": PAD, "eos_id": tiny.EOS}
    return np.asarray(
        compute_per_token_logps(*nnx.split(actor), *tokens, **ids, temperature=TEMPERATURE)
    )


def assert_follows(output, expected):
    """Up to any padding token that was sampled, which the trainer hides from what follows."""
    for tokens, found, wanted in zip(output.tokens, output.logprobs, expected, strict=True):
        count = [*tokens, PAD].index(PAD)
        np.testing.assert_allclose(found[:count], wanted[:count], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((f, None) for f in FAMILIES),
        ("gemma", LORA),
        ("qwen3p5", LORA),
    ],
)
def test_each_family_follows_its_trainer_through_an_update(tunix, family, lora):
    actor, config = make_actor(family, lora=lora), make_config(tunix)
    if family == "gemma4_moe" and not hasattr(tunix.RolloutConfig, "beam_size"):  # 0.1.7
        with pytest.raises(SetupError, match="router"):
            make_rollout(tunix, actor)
        return
    rollout, which = make_rollout(tunix, actor, lora_alpha=6), nnx.LoRAParam if lora else nnx.Param
    randomise(
        actor, 1, which
    )  # As when a checkpoint is restored, of which the rollout is not told.
    first = rollout.generate(PROMPTS, config)
    assert_follows(first, before := trainers_logprobs(actor, first))
    rollout.update_params(nnx.state(randomise(actor, 2, which), which), (which,))
    second = rollout.generate(PROMPTS, config)
    assert_follows(second, trainers_logprobs(actor, second))

    found = rollout.get_per_token_logps(first.left_padded_prompt_tokens, padded(first))
    after, real = trainers_logprobs(actor, first), padded(first) != PAD
    np.testing.assert_allclose(found[real], after[real], atol=1e-3)
    assert abs(after - before).max() > 0.1
    rollout.close()


@pytest.fixture(scope="module")
def actor(tunix):
    return make_actor("qwen2")


@pytest.fixture(scope="module")
def rollout(tunix, actor):
    return make_rollout(tunix, actor)


def test_greedy_output_is_that_of_tunixs_own_sampler(tunix, actor, rollout):
    from tunix.rl.rollout import base_rollout, vanilla_rollout

    cache = base_rollout.CacheConfig(64, 2, 2, 8)
    theirs = vanilla_rollout.VanillaRollout(actor, make_tokenizer(), cache)
    config = make_config(tunix, top_p=None, max_prompt_length=8, return_logprobs=False)
    end = int(rollout.generate(PROMPTS, config).tokens[0][3])
    config = dataclasses.replace(config, eos_tokens=[end])
    found, expected = rollout.generate(PROMPTS, config), theirs.generate(PROMPTS, config)
    assert found.text == expected.text and found.logprobs is None
    assert found.tokens[0].tolist() == [*expected.tokens[0], end]
    np.testing.assert_array_equal(
        found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens
    )
    rows = [
        row[-n:]
        for row, n in zip(found.left_padded_prompt_tokens, found.prompt_lengths, strict=True)
    ]
    assert rollout.generate(None, config, prompt_token_ids=rows).text == expected.text


def test_a_seed_repeats_a_run_and_no_row_or_call(tunix, actor, rollout):
    def texts(rollout, seed):
        config = make_config(tunix, seed=seed)
        return [text for _ in range(2) for text in rollout.generate(PROMPTS, config).text]

    first = texts(rollout, jax.random.key(5))
    assert len({*first, *texts(rollout, 6)}) == 16
    assert texts(make_rollout(tunix, actor), jax.random.PRNGKey(5)) == first


@pytest.mark.parametrize("free_weights", [False, True])
def test_it_gives_its_memory_back_for_training(tunix, actor, rollout, free_weights):
    rollout.generate(PROMPTS, config := make_config(tunix))
    runner = tiny.engine(rollout.llm).runner
    cache, weights = jax.tree.leaves(runner._state), list(runner.weights.arrays)
    rollout.release_for_training(free_weights)
    assert all(array.is_deleted() for array in cache)
    assert {array.is_deleted() for array in weights} == {free_weights}
    if free_weights:
        rollout.update_params(nnx.state(actor))
    rollout.restore_after_training()
    output = rollout.generate(PROMPTS, config)
    assert_follows(output, trainers_logprobs(actor, output))


def test_refusals(tunix, actor, rollout):
    with pytest.raises(SetupError, match="lora_alpha=16"):
        make_rollout(tunix, make_actor("qwen2", lora=".*q_proj"))
    with pytest.raises(SetupError, match=r"cannot adapt lm_head\.w"):
        make_rollout(tunix, make_actor("llama3", lora="lm_head"), lora_alpha=6)
    with pytest.raises(SetupError, match="does not know the model Linear"):
        make_rollout(tunix, nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(SetupError, match=r"does not know the parameter value\.w"):
        rollout.update_params(nnx.State({"value": {"w": nnx.Param(np.ones(2))}}))
    with pytest.raises(JspecError, match="max_model_len"):
        rollout.generate(["a", "x" * 40], config := make_config(tunix))
    config.beam_size = 2
    with pytest.raises(SetupError, match="beam_size=2"):
        rollout.generate(PROMPTS, config)


@pytest.mark.parametrize("case", ["whole", "lora", "apart", "offloaded"])
def test_grpo_raises_the_reward_and_logprobs_are_the_trainers(tunix, case, monkeypatch):
    from jspec.tunix import Rollout

    actor, rewards = make_actor("qwen3", lora=LORA if case == "lora" else None), []
    generate, steps = Rollout.generate, {"whole": 20, "lora": 50}.get(case, 3)

    def checked(rollout, *arguments, **options):
        output = generate(rollout, *arguments, **options)
        policy = nnx.clone(cluster.actor_trainer.model)
        nnx.update(policy, jax.tree.map(np.asarray, nnx.state(policy)))
        assert_follows(output, trainers_logprobs(policy, output, 4))
        rewards.append([np.mean(tokens < tiny.VOCAB / 2) for tokens in output.tokens])
        return output

    monkeypatch.setattr(Rollout, "generate", checked)
    meshes = dict.fromkeys(tunix.Role, mesh_of(0))
    if case == "apart":
        meshes = dict.fromkeys(tunix.Role, mesh_of(0, 1, shape=(2, 1)))
        meshes[tunix.Role.ROLLOUT] = mesh_of(2, 3, 4, 5, shape=(2, 2))
    passes = 1 + (case == "lora")  # A second one needs the rollout's own scores.
    drafts = {"method": "suffix", "num_speculative_tokens": 2} if case == "whole" else None
    cluster = tunix.RLCluster(
        actor=actor,
        tokenizer=make_tokenizer(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh=meshes,
            rollout_engine=functools.partial(
                Rollout, lora_alpha=6, max_num_seqs=16, speculative_config=drafts
            ),
            rollout_config=make_config(tunix, max_tokens_to_generate=4),
            offload_to_cpu=case == "offloaded",
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(0.02), eval_every_n_steps=100, max_steps=steps * passes
            ),
        ),
    )
    algorithm = tunix.GRPOConfig(num_generations=16, beta=0, num_iterations=passes)
    learner = tunix.GRPOLearner(cluster, algorithm, lambda prompts, completions, **_: rewards[-1])
    learner.train([{"prompts": np.array(["abc"])}] * steps)
    if steps > 3:
        assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15
    else:
        assert len(rewards) == steps
    mesh = tiny.engine(cluster.rollout.llm).plan.place.split.mesh
    assert set(mesh.devices.flat) == set(meshes[tunix.Role.ROLLOUT].devices.flat)
