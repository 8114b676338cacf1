"""What a batch of several adapters costs, beside the base model: `python -m jspec.bench.lora`.

The adapters are synthetic: random, on every projection, and too small to change the text much.
Each has a prompt, and one more prompt has none. The base is an engine with no room for adapters.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jspec import LLM, LoRARequest, SamplingParams
from jspec.bench.prompts import PROMPTS
from jspec.bench.settling import await_compiler
from jspec.cli.flags import Parser, engine_keywords, run_command
from jspec.convert.peft import CONFIG
from jspec.llm import engine_of
from jspec.plan import Plan


def save_adapter(folder: Path, plan: Plan, seed: int) -> None:
    rng, rank, factors = np.random.default_rng(seed), plan.config.max_lora_rank, {}
    for projection in plan.weights.adapted:
        (outputs, inputs), *_, (source, *_) = plan.weights.declared[f"{projection}.weight"]
        for letter, shape in ("A", (rank, inputs)), ("B", (source.total or outputs, rank)):
            name = source.name.replace(".weight", f".lora_{letter}.weight")
            factors[name] = 1e-3 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / CONFIG).write_text(f'{{"lora_alpha": {rank}}}')


def _measure(llm: LLM, requests: list[LoRARequest | None], tokens: int) -> tuple[float, float]:
    """Tokens per second, prefill included, and tokens per round."""
    chats = [
        [{"role": "user", "content": PROMPTS[i % len(PROMPTS)][1]}] for i in range(len(requests))
    ]
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = llm.chat(chats, params, lora_request=requests, use_tqdm=False)
    speed = len(chats) * tokens / (time.perf_counter() - began)
    await_compiler(llm)
    return speed, results.speculation.tokens_per_round


def _run(argv: Sequence[str] | None) -> int:
    parser = Parser("python -m jspec.bench.lora", __doc__)
    parser.add_argument("--max-tokens", type=int, default=48, help="for each prompt (default: 48)")
    parser.add_argument("--turns", type=int, default=4, help="the best counts (default: 4)")
    parser.add_engine_flags()
    flags = parser.read(argv)
    count, tokens = flags.get("max_loras", 3), flags["max_tokens"]
    options = {"max_num_seqs": count + 1, "max_model_len": 256 + tokens} | engine_keywords(flags)
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(**options | {"enable_lora": False}) as base,
        LLM(**options | {"enable_lora": True, "max_loras": count}) as adapted,
    ):
        requests: list[LoRARequest | None] = [None]
        for number in range(1, count + 1):
            save_adapter(path := Path(folder, str(number)), engine_of(adapted).plan, number)
            requests.append(LoRARequest(str(number), number, path))
        turns = []
        for _ in range(flags["turns"]):
            plain = _measure(base, [None] * len(requests), tokens)
            turns.append((plain, mixed := _measure(adapted, requests, tokens)))
            print(f"{plain[0]:.1f} and {mixed[0]:.1f} tokens/s", file=sys.stderr)
    plain, mixed = map(max, zip(*turns, strict=True))
    for name, (speed, per_round) in ("The base", plain), (f"With {count} adapters", mixed):
        print(f"{name}: {speed:.1f} tokens/s, {per_round:.2f} tokens per round")
    print(f"{mixed[0] / plain[0]:.2f}x the base's speed")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
