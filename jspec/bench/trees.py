"""Tokens per round of a chain and of a tree: `python -m jspec.bench.trees --help`.

These are counts, so they hold on any device. The first token, which prefill gives, is left out.
"""

import argparse
from contextlib import closing
from typing import Any

from jspec import LLM, SamplingParams
from jspec.bench.prompts import PROMPTS
from jspec.cli.flags import DEFAULT_DRAFTER, DEFAULT_TARGET


def tokens_per_round(model: str, keys: dict[str, Any], max_tokens: int) -> list[float]:
    """Greedy, and at temperature 1. A chain's samples are verified as a block, which suits it."""
    chats, found = [[{"role": "user", "content": text}] for _, text in PROMPTS], []
    sizes: dict[str, Any] = {"max_num_seqs": 4, "max_model_len": 256 + max_tokens}
    with closing(LLM(model, speculative_config=keys | {"adaptive": False}, **sizes)) as llm:
        for temperature in 0, 1:
            params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
            waves = (llm.chat(chats[at : at + 4], params, use_tqdm=False) for at in (0, 4))
            first, second = (wave.speculation for wave in waves)
            total = first + second
            found.append(1 + total.accepted / (total.rounds - len(chats)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--spec-model", default=DEFAULT_DRAFTER)
    parser.add_argument("--spec-tokens", type=int, default=12, help="depth (default: 12)")
    parser.add_argument("--nodes", type=int, nargs="+", default=[0, 32], help="0 is the chain")
    parser.add_argument("--max-tokens", type=int, default=96)
    given = parser.parse_args()
    keys = {"model": given.spec_model, "num_speculative_tokens": given.spec_tokens}
    for nodes in given.nodes:
        found = tokens_per_round(given.model, keys | {"num_tree_nodes": nodes}, given.max_tokens)
        name = f"tree of {nodes}" if nodes else "chain"
        print(f"{name}: {found[0]:.2f} greedy, {found[1]:.2f} at temperature 1", flush=True)


if __name__ == "__main__":
    main()
