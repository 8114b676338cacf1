"""How a round's time grows with the experts present: `python -m jspec.bench.experts`.

The weights are random, and the routers are biased so that only the first eight are ever chosen.
"""

import json
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp

from jspec import LLM, SamplingParams
from jspec.llm import engine_of

_IN_USE = 8
_CONFIG = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
}


def _engine(experts: int) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        config = json.dumps(_CONFIG | {"num_local_experts": experts})
        Path(folder, "config.json").write_text(config)
        lookup = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 1}
        lookup["adaptive"] = False
        llm = LLM(folder, load_format="dummy", max_model_len=256, speculative_config=lookup)
    weights = engine_of(llm).runner.weights
    for layer in (modules := weights.modules).target.layers:
        bias = layer.mlp.gate.bias
        bias.set_value(jnp.where(jnp.arange(experts) < _IN_USE, bias.get_value(), -1e4))
    weights.hold(modules)
    return llm


def _round_seconds(llm: LLM) -> float:
    params = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)
    began = time.perf_counter()
    [result] = llm.generate({"prompt_token_ids": [1]}, params, use_tqdm=False)
    return (time.perf_counter() - began) / result.outputs[0].speculation.rounds


def main() -> None:
    engines = [_engine(_IN_USE), _engine(8 * _IN_USE)]
    few, many = map(
        min, zip(*([_round_seconds(e) for e in engines] for _ in range(4)), strict=True)
    )
    print(
        f"8 experts: {few * 1e3:.1f} ms a round. 64: {many * 1e3:.1f} ms, {many / few:.2f} times."
    )


if __name__ == "__main__":
    main()
