"""Starts an engine, and prints a line at its first token. `startup.py` runs this file by its path.

It imports nothing at the top but the standard library, so neither engine pays for the other.
"""

import json
import pickle
import sys
from typing import Any


def _jspec(prompt: list[int], keywords: dict[str, Any]) -> None:
    from jspec import LLM, SamplingParams
    from jspec.llm import engine_of
    from jspec.loader.hf import keep_torch_out

    keep_torch_out()
    llm = LLM(**keywords)
    for _ in llm.stream({"prompt_token_ids": prompt}, SamplingParams(temperature=0)):
        _announce(engine_of(llm).compile_seconds)
        break


def _transformers(prompt: list[int], folder: str, dtype: str, device: str, text: bool) -> None:
    import torch
    import transformers

    if text:
        transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    inputs = torch.tensor([prompt], device=device)
    mask = torch.ones_like(inputs)
    model.generate(inputs, attention_mask=mask, max_new_tokens=1, do_sample=False).tolist()
    _announce(None)


def _announce(compile_seconds: float | None) -> None:
    print(json.dumps({"compile_seconds": compile_seconds}), flush=True)


if __name__ == "__main__":
    engines: dict[str, Any] = {"jspec": _jspec, "transformers": _transformers}
    engines[sys.argv[1]](*pickle.load(sys.stdin.buffer))
