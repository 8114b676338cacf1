"""transformers as a contender."""

import time
from typing import Any

from jspec.bench.backend import Contender, Job, Mark, Run, peak_resident


class Transformers(Contender):
    """`generate` on one padded batch, assisted by a draft model or prompt lookup if given one."""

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
        self._torch, self._device, self._end_tokens = torch, device, end_tokens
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

    def run(self, job: Job) -> Run:
        self._limits = [request.max_tokens for request in job.requests]
        self._outputs: list[list[int]] = [[] for _ in job.requests]
        self._marks: list[Mark] = []
        self._bytes, self._request_rounds, self._began = 0, 0, time.perf_counter()
        width = max(len(request.prompt) for request in job.requests)
        padded = [[-1] * (width - len(request.prompt)) + request.prompt for request in job.requests]
        inputs = self._torch.tensor(padded, device=self._device)
        self._models[0].generate(
            inputs.clamp(min=0),
            attention_mask=(inputs >= 0).long(),
            max_new_tokens=max(self._limits),
            do_sample=False,
            streamer=self,
            **self._options,
        )
        return Run(self._outputs, self._marks[0], self._marks[-1], self._request_rounds)

    def memory(self) -> dict[str, int]:
        on_gpu = self._device == "cuda"
        peak = self._torch.cuda.max_memory_allocated() if on_gpu else peak_resident()
        return {"weights": sum(self._sizes.values()), "cache": 0, "peak": peak}

    def put(self, tokens: Any) -> None:
        """transformers' streamer interface. Rows that have ended stay in its batch, uncounted."""
        if not self._bytes:  # The prompt comes first, before any pass.
            return
        rows, before = tokens.reshape(len(self._outputs), -1).tolist(), self._request_rounds
        for output, limit, new in zip(self._outputs, self._limits, rows, strict=True):
            if len(output) < limit and not (output and output[-1] in self._end_tokens):
                output += new
                self._request_rounds += 1
        if self._request_rounds > before:
            seconds, count = time.perf_counter() - self._began, sum(map(len, self._outputs))
            self._marks.append(Mark(seconds, count, len(self._marks) + 1, self._bytes))

    def end(self) -> None:
        """The streamer interface's other half."""

    def _count_pass(self, model: Any, *_: Any) -> None:
        self._bytes += self._sizes[id(model)]
