"""jspec and transformers, driven as their users drive them. Each lives in a process of its own."""

import abc
import time
from pathlib import Path
from typing import Any

import numpy as np

from jspec import LLM, SamplingParams
from jspec.bench.gpu.cases import TOP_K, TOP_P, Case, Setup
from jspec.bench.trace import idle_share, kernel_times, mark_decoding, tracing
from jspec.loader.hf import keep_torch_out
from jspec.utils.errors import JspecError

_REPEATS = 2
_TRACED_TOKENS = 64  # Of each request. A round is hundreds of events.
_VOCABULARY = 256  # Prompts are drawn from the first tokens, which every model has.


class Timed(abc.ABC):
    def __init__(self, setup: Setup) -> None:
        self._cases, self._random = setup.cases, np.random.default_rng(0)

    @abc.abstractmethod
    def warm_up(self) -> None: ...

    @abc.abstractmethod
    def generate(self, case: Case, prompts: list[list[int]]) -> dict[str, Any]:
        """Returns what there is to record beside the time."""

    def measure(self, case: Case, traces: Path) -> dict[str, Any]:
        """The fastest of a few whole calls. Decoding's prompts are cached, and prefill's new."""
        prompts, runs = self._prompts(case), []
        self.generate(case._replace(output=1), prompts)
        for _ in range(_REPEATS):
            prompts = self._prompts(case) if case.is_prefill else prompts
            began = time.perf_counter()
            details = self.generate(case, prompts)
            runs.append(time.perf_counter() - began)
        details |= self.profile(case, self._prompts(case) if case.is_prefill else prompts, traces)
        return {**case._asdict(), "tokens_per_second": case.tokens / min(runs), **details}

    def profile(self, case: Case, prompts: list[list[int]], traces: Path) -> dict[str, Any]:
        return {}

    def _prompts(self, case: Case) -> list[list[int]]:
        return self._random.integers(_VOCABULARY, size=(case.requests, case.prompt)).tolist()


class Jspec(Timed):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        keep_torch_out()
        self._llm = LLM(**setup.keywords)
        print(self._llm.plan, flush=True)

    def warm_up(self) -> None:
        self._llm.warm_up([self._params(case) for case in self._cases], use_tqdm=False)

    def generate(self, case: Case, prompts: list[list[int]]) -> dict[str, Any]:
        inputs: list[Any] = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(inputs, self._params(case), use_tqdm=False)
        for result in results:
            if len(result.outputs[0].token_ids) != case.output:
                raise JspecError(f"A request ended early: {result.error}")
        return {
            "tokens_per_round": results.speculation.tokens_per_round,
            "cached_prompt_tokens": sum(result.num_cached_tokens for result in results),
        }

    def profile(self, case: Case, prompts: list[list[int]], traces: Path) -> dict[str, Any]:
        brief = case._replace(output=min(case.output, _TRACED_TOKENS))
        folder = traces / case.name.replace(",", "").replace(" ", "-")
        with tracing(folder):
            mark_decoding()
            self.generate(brief, prompts)
        return {
            "traced_tokens": brief.tokens,
            "idle_share": idle_share(folder),
            "kernels": kernel_times(folder),
        }

    def _params(self, case: Case) -> SamplingParams:
        if not case.sampled:
            return SamplingParams(temperature=0, max_tokens=case.output, ignore_eos=True)
        return SamplingParams(top_k=TOP_K, top_p=TOP_P, max_tokens=case.output, ignore_eos=True)


class Transformers(Timed):
    """With a static cache, `generate` compiles its decoding step on a GPU, into CUDA graphs."""

    def __init__(self, setup: Setup, on_gpu: bool) -> None:
        import torch
        import transformers

        super().__init__(setup)
        if on_gpu and not torch.cuda.is_available():
            raise JspecError("torch sees no GPU. Install a build of it with CUDA.")
        config = transformers.AutoConfig.from_pretrained(
            setup.keywords["model"], trust_remote_code=False
        )
        with torch.device("cuda" if on_gpu else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=config.dtype, trust_remote_code=False
            )
        model.generation_config = transformers.GenerationConfig()  # With no end token.
        self._torch, self._model = torch, model.eval()

    def warm_up(self) -> None:
        for case in self._cases:
            self.generate(case, self._prompts(case))

    def generate(self, case: Case, prompts: list[list[int]]) -> dict[str, Any]:
        inputs = self._torch.tensor(prompts, device=self._model.device)
        outputs = self._model.generate(
            inputs,
            attention_mask=self._torch.ones_like(inputs),
            max_new_tokens=case.output,
            do_sample=False,
            # A cache of another length would have the step compiled again.
            cache_implementation=None if case.is_prefill else "static",
        )
        if len(outputs.tolist()[0]) != case.prompt + case.output:
            raise JspecError("A request ended early.")
        return {}
