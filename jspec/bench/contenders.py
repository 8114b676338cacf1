"""The engines under test. Each decodes one prompt at a time, greedily."""

import abc
import resource
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from flax import nnx

from jspec.drafters.dflash import DFlash
from jspec.drafters.medusa import Medusa
from jspec.errors import JspecError
from jspec.layers import MoE
from jspec.llm import LLM
from jspec.models import Model
from jspec.plan.hf import keep_torch_out
from jspec.plan.memory import size_of
from jspec.sampling_params import SamplingParams


@dataclass
class Run:
    """One prompt's output. Decoding is everything after the first tokens arrive."""

    prompt_length: int
    tokens: list[int] = field(default_factory=list)
    rounds: int = 0
    first_token_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    decode_bytes: int = 0
    """Of weights: each model's size, times its passes."""

    def record(self, seconds: float, tokens: list[int], rounds: int, bytes_read: int) -> None:
        """Note tokens that arrived `seconds` after the start, and what it took to make them."""
        if self.tokens:
            self.decode_tokens += len(tokens)
            self.decode_seconds = seconds - self.first_token_seconds
            self.decode_bytes += bytes_read
        else:
            self.first_token_seconds = seconds
        self.tokens += tokens
        self.rounds += rounds


class Contender(abc.ABC):
    @abc.abstractmethod
    def warm_up(self, prompts: list[list[int]]) -> None: ...

    @abc.abstractmethod
    def run(self, prompt: list[int], max_tokens: int) -> Run: ...

    @abc.abstractmethod
    def memory(self) -> dict[str, int]:
        """Bytes of `weights`, of preallocated `cache`, and in use at the `peak`."""


def _bytes_per_pass(module: nnx.Module) -> int:
    """One token reads a few rows of an untied embedding, and only the experts that it chooses."""
    total = size_of(module)
    for _, part in nnx.iter_modules(module):
        if isinstance(part, Model) and part.lm_head is not None:
            total -= size_of(part.embed_tokens)
        elif isinstance(part, MoE):
            count = part.experts.count
            total -= size_of(part.experts) * (count - part.gate.choices) // count
    return total


class Jspec(Contender):
    """`predictions` are by prompt."""

    def __init__(
        self, keywords: dict[str, Any], predictions: dict[tuple[int, ...], list[int]] | None = None
    ) -> None:
        keep_torch_out()
        self._predictions = predictions or {}
        self._llm = LLM(**keywords)
        plan = self._plan = self._llm._plan
        passes = (
            1 if isinstance(plan.drafting.module, DFlash | Medusa) else plan.settings.num_drafts
        )
        drafting = passes * _bytes_per_pass(plan.drafting.drafter)
        self._round_bytes = _bytes_per_pass(plan.target) + drafting

    def warm_up(self, prompts: list[list[int]]) -> None:
        for prompt in prompts:  # Prompts of other lengths may use other programs.
            self.run(prompt, 2)

    def run(self, prompt: list[int], max_tokens: int) -> Run:
        prediction = self._predictions.get(tuple(prompt))
        params = SamplingParams(temperature=0, max_tokens=max_tokens, prediction=prediction)
        run, began = Run(len(prompt)), time.perf_counter()
        for result in self._llm.stream({"prompt_token_ids": prompt}, params):
            if result.error:
                raise JspecError(result.error)
            [output] = result.outputs
            rounds = output.speculation.rounds - run.rounds
            seconds = time.perf_counter() - began
            run.record(seconds, output.token_ids, rounds, rounds * self._round_bytes)
        return run

    def memory(self) -> dict[str, int]:
        parts, stats = self._plan.memory.parts, self._plan.hardware.device.memory_stats()
        return {
            "weights": parts["target weights"] + parts["drafter weights"],
            "cache": parts["target cache"] + parts.get("target state", 0) + parts["drafter cache"],
            "peak": stats["peak_bytes_in_use"] if stats else _peak_resident(),
        }

    def next_logprobs(self, tokens: list[int]) -> dict[int, float]:
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
        [result] = self._llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        [entries] = result.outputs[0].logprobs or [{}]
        return {token: entry.logprob for token, entry in entries.items()}


class Transformers(Contender):
    """`generate`, assisted by a draft model or by prompt lookup if one is given."""

    def __init__(
        self,
        folder: str,
        dtype: str,
        device: str,
        end_tokens: list[int],
        assistant: str | None = None,
        lookup_tokens: int | None = None,
    ) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._torch, self._device = torch, device
        self._models = [
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
            for name in filter(None, (folder, assistant))
        ]
        for model in self._models:
            model.generation_config = transformers.GenerationConfig(eos_token_id=end_tokens or None)
            model.register_forward_hook(self._count_pass)
        self._options: dict[str, Any] = {"prompt_lookup_num_tokens": lookup_tokens}
        if assistant:
            self._options = {"assistant_model": self._models[1]}
        self._sizes = {id(model): model.get_memory_footprint() for model in self._models}

    def warm_up(self, prompts: list[list[int]]) -> None:
        self.run(prompts[0][:4], 4)

    def run(self, prompt: list[int], max_tokens: int) -> Run:
        inputs = self._torch.tensor([prompt], device=self._device)
        self._run, self._bytes, self._began = Run(len(prompt)), 0, time.perf_counter()
        self._models[0].generate(
            inputs,
            attention_mask=self._torch.ones_like(inputs),
            max_new_tokens=max_tokens,
            do_sample=False,
            streamer=self,
            **self._options,
        )
        return self._run

    def memory(self) -> dict[str, int]:
        on_gpu = self._device == "cuda"
        peak = self._torch.cuda.max_memory_allocated() if on_gpu else _peak_resident()
        return {"weights": sum(self._sizes.values()), "cache": 0, "peak": peak}

    def put(self, tokens: Any) -> None:
        """transformers' streamer interface. The prompt comes first, before any pass."""
        if self._bytes:
            seconds = time.perf_counter() - self._began
            self._run.record(seconds, tokens.flatten().tolist(), 1, self._bytes)
            self._bytes = 0

    def end(self) -> None:
        """The streamer interface's other half."""

    def _count_pass(self, model: Any, *_: Any) -> None:
        self._bytes += self._sizes[id(model)]


def _peak_resident() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
