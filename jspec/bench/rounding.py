"""What quantising while loading saves and costs: `python -m jspec.bench.rounding [MODEL]`.

Perplexity is over three passages of Python's reference manual, which every installation has.
"""

import math
import sys
import time
from pydoc_data.topics import topics

from jspec import LLM, SamplingParams
from jspec.cli.flags import DEFAULT_TARGET
from jspec.utils.console import format_bytes

_PASSAGES = ("execmodel", "objects", "exceptions")
_LENGTH = 512


def _perplexity(llm: LLM) -> float:
    prompts = [llm.get_tokenizer().encode(topics[name])[:_LENGTH] for name in _PASSAGES]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        step[token].logprob
        for result in results
        for token, step in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        if step is not None
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def _tokens_per_second(llm: LLM) -> float:
    began = time.perf_counter()
    llm.generate(
        [[1]], SamplingParams(temperature=0, max_tokens=32, ignore_eos=True), use_tqdm=False
    )
    return 32 / (time.perf_counter() - began)


def main(model: str = DEFAULT_TARGET) -> None:
    options = {"max_model_len": 2 * _LENGTH, "max_num_seqs": 1}
    engines = {kind: LLM(model, quantization=kind, **options) for kind in (None, "int8", "fp8")}
    turns = [{kind: _tokens_per_second(llm) for kind, llm in engines.items()} for _ in range(4)]
    for kind, llm in engines.items():
        size, speed = llm.plan.memory["target weights"], max(turn[kind] for turn in turns)
        print(
            f"{kind or 'unquantised'}: {format_bytes(size)}, {speed:.1f} tokens/s, "
            f"perplexity {_perplexity(llm):.3f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
