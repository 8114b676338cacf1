"""Tokens per round of a chain and of a tree: `python -m jspec.bench.trees --help`.

These are counts, so they hold on any device. The first token, which prefill gives, is left out.
A chain's samples are verified as a block, which accepts most.
"""

import argparse

from jspec import LLM, SamplingParams
from jspec.api.outputs import Speculation
from jspec.bench.prompts import PROMPTS
from jspec.cli.flags import DEFAULT_DRAFTER, DEFAULT_TARGET

_WAVE = 4


def tokens_per_round(llm: LLM, prompts: int, params: SamplingParams) -> float:
    """In waves, since a round that shares its pass with prefill has a chain."""
    chats, total = [[{"role": "user", "content": text}] for _, text in PROMPTS], Speculation()
    for first in range(0, prompts, _WAVE):
        wave = chats[:prompts][first : first + _WAVE]
        total += llm.chat(wave, params, use_tqdm=False).speculation
    return 1 + total.accepted / (total.rounds - prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--spec-model", default=DEFAULT_DRAFTER)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--spec-tokens", type=int, default=8, help="depth (default: 8)")
    parser.add_argument("--nodes", type=int, nargs="+", default=[32, 0], help="0 is the chain")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--draft-sample-method", help="greedy leaves the noise out of trees")
    parser.add_argument("--num-prompts", type=int, choices=range(1, len(PROMPTS) + 1), default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    given = parser.parse_args()
    keys = {
        "model": given.spec_model,
        "num_speculative_tokens": given.spec_tokens,
        "draft_sample_method": given.draft_sample_method,
        "adaptive": False,
    }
    options = {"dtype": given.dtype, "max_num_seqs": _WAVE, "max_model_len": 256 + given.max_tokens}
    for nodes in given.nodes:
        with LLM(
            given.model, speculative_config=keys | {"num_tree_nodes": nodes}, **options
        ) as llm:
            for temperature in given.temperatures:
                params = SamplingParams(temperature=temperature, max_tokens=given.max_tokens)
                found = tokens_per_round(llm, given.num_prompts, params)
                name = f"tree of {nodes}" if nodes else "chain"
                print(f"{name}, temperature {temperature}: {found:.2f}", flush=True)


if __name__ == "__main__":
    main()
