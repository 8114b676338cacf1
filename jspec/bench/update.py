"""What replacing weights costs, beside copying them: `python -m jspec.bench.update [MODEL]`."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jspec import LLM
from jspec.bench.settling import await_compiler
from jspec.convert import Tensor
from jspec.llm import engine_of
from jspec.utils.console import format_bytes

_TURNS = 5


def _seconds(work: Callable[[Any], Any], arrays: Any) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work(arrays))
    return time.perf_counter() - began


def _copy(arrays: dict[str, Any]) -> list[Any]:
    return [array.copy() for array in arrays.values()]


def _device_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    llm = LLM(model, max_model_len=1024, max_num_seqs=8)
    llm.generate([[1]], use_tqdm=False)
    await_compiler(llm)
    awake = _device_bytes()
    llm.sleep(level=2)
    print(f"Asleep at level 2: {format_bytes(_device_bytes())} of {format_bytes(awake)}")
    llm.wake_up()

    checkpoint = engine_of(llm).plan.weights.checkpoint
    assert checkpoint is not None
    stored = {name: t for name, t in checkpoint.tensors.items() if isinstance(t, Tensor)}
    for library, convert in ("NumPy", np.asarray), ("JAX", jax.device_put):
        arrays = {name: convert(np.array(tensor.view())) for name, tensor in stored.items()}
        turns = [
            (_seconds(llm.update_weights, arrays), _seconds(_copy, arrays)) for _ in range(_TURNS)
        ]
        update, copy = np.min(turns, 0)
        print(f"From {library}: update {update:.3f} s, copy {copy:.3f} s, {update / copy:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
