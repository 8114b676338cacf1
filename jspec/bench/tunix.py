"""A step's rollouts from jspec and from Tunix's own sampler: `python -m jspec.bench.tunix`.

Each takes the trainer's weights, and samples a group of answers to each prompt, with logprobs.
The model has to be a Llama. They take turns, once both have finished compiling.
"""

import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.bench.prompts import PROMPTS
from jspec.bench.settling import await_compiler
from jspec.cli.flags import DEFAULT_DRAFTER, Parser, engine_keywords, run_command
from jspec.convert import open_checkpoint, open_repository
from jspec.loader.hf import parse_config, read_tokenizer
from jspec.utils.problems import as_setup_error

_MOST_WARM_UPS = 8


def _load(name: str, dtype: str) -> tuple[Any, Any]:
    """As a model of Tunix's, and its tokenizer."""
    from tunix import TokenizerAdapter
    from tunix.models.llama3 import model, params

    with as_setup_error():
        open_checkpoint(repository := open_repository(name, None, None)).fetch()
    own = parse_config(stored := repository.read_json("config.json") or {})
    config = model.ModelConfig(
        num_layers=own.num_hidden_layers,
        vocab_size=own.vocab_size,
        embed_dim=own.hidden_size,
        hidden_dim=own.intermediate_size,
        num_heads=own.num_attention_heads,
        head_dim=own.head_dim,
        num_kv_heads=own.num_key_value_heads,
        rope_theta=own.rope_parameters["rope_theta"],
        norm_eps=own.rms_norm_eps,
        weight_tying=own.tie_word_embeddings,
    )
    model.apply_rope = functools.partial(model.apply_rope, rope_theta=config.rope_theta)
    actor = params.create_model_from_safe_tensors(
        str(repository.folder), config, dtype=jnp.dtype(dtype)
    )
    tokenizer = read_tokenizer(repository.folder, stored, False)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(
        len(tokenizer) - 1
    )  # Not one of a chat's.
    return actor, TokenizerAdapter(tokenizer)


def _measure(rollout: Any, actor: Any, prompts: list[str], config: Any) -> tuple[int, float]:
    """Tokens, less those that end an answer, and seconds."""
    began = time.perf_counter()
    rollout.update_params(nnx.state(actor))
    output = rollout.generate(prompts, config)
    return int(
        (np.concatenate(output.tokens) != rollout.eos_id()).sum()
    ), time.perf_counter() - began


def _run(argv: Sequence[str] | None) -> int:
    parser = Parser("python -m jspec.bench.tunix", __doc__)
    parser.add_argument("--num-prompts", type=int, default=2, help="(default: 2)")
    parser.add_argument("--group", type=int, default=4, help="answers to each (default: 4)")
    parser.add_argument("--max-tokens", type=int, default=64, help="(default: 64)")
    parser.add_argument("--turns", type=int, default=3, help="(default: 3)")
    parser.add_engine_flags()
    flags: dict[str, Any] = {"model": DEFAULT_DRAFTER, "dtype": "float32"} | parser.read(argv)

    from jspec.tunix import Rollout  # isort: skip  # It says how to install Tunix.
    from tunix.rl.rollout import base_rollout, vanilla_rollout

    options = engine_keywords(flags)
    actor, tokenizer = _load(options.pop("model"), flags["dtype"])
    chats = ([{"role": "user", "content": text}] for _, text in PROMPTS[: flags["num_prompts"]])
    prompts = [tokenizer.apply_chat_template(chat) for chat in chats] * flags["group"]
    longest = 1 + max(len(tokenizer.encode(prompt)) for prompt in prompts)
    config = base_rollout.RolloutConfig(
        max_tokens_to_generate=flags["max_tokens"],
        max_prompt_length=longest,
        kv_cache_size=longest + flags["max_tokens"],
        return_logprobs=True,
    )
    sizes = actor.config.num_layers, actor.config.num_kv_heads, actor.config.head_dim
    cache = base_rollout.CacheConfig(config.kv_cache_size, *sizes)
    theirs = vanilla_rollout.VanillaRollout(actor, tokenizer, cache)
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("tp",))
    options = {"max_num_seqs": len(prompts)} | options
    ours = Rollout(
        rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=config, **options
    )
    _measure(theirs, actor, prompts, config)
    for _ in range(_MOST_WARM_UPS):  # A program is compiled whole only once it has run for a while.
        _measure(ours, actor, prompts, config)
        if not await_compiler(ours.llm):
            break
    turns = []
    for config.seed in range(1, 1 + flags["turns"]):
        turns.append([_measure(rollout, actor, prompts, config) for rollout in (theirs, ours)])
        print(*(f"{n} tokens in {s:.2f} s" for n, s in turns[-1]), sep=" and ", file=sys.stderr)
        await_compiler(ours.llm)
    totals = np.sum(turns, 0)
    speeds = totals[:, 0] / totals[:, 1]
    for name, (tokens, seconds), speed in zip(("Tunix", "jspec"), totals, speeds, strict=True):
        print(f"{name}: {tokens:.0f} tokens in {seconds:.1f} s, {speed:.1f} tokens/s")
    print(f"{speeds[1] / speeds[0]:.2f}x Tunix's own sampler")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
