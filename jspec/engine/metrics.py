"""Figures about requests, under vLLM's names: for Prometheus, and for `LLM.get_metrics`."""

import time
import weakref
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus

from jspec.api.metrics import Counter, Gauge, Histogram, Metric, Vector
from jspec.engine.engine import Engine
from jspec.engine.request import Request

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos"
_LEARNING = {
    "learning_steps": "Steps after which the drafter's weights were replaced.",
    "learning_skipped_steps": "Steps that were not finite.",
    "learning_tokens": "Tokens that the drafter has learnt from.",
    "learning_loss": "The mean of recent steps.",
    "learning_time_share": "Of the time spent in bursts and in learning.",
}
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._registry = engine, prometheus.CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self._begun, self._ended = weakref.WeakSet[Request](), weakref.WeakSet[Request]()
        self._counted: dict[str, int] = {}
        self._metrics: dict[str, Any] = {}
        for name, text in {
            "num_requests_running": "Sequences in a slot.",
            "num_requests_waiting": "Sequences in the queue.",
            "kv_cache_usage_perc": "The share of pages in use.",
        }.items():
            self._define(prometheus.Gauge, name, text)
        for name, text in {
            "prompt_tokens": "Of requests that have had a first token.",
            "generation_tokens": "Tokens generated.",
            "num_preemptions": "Sequences sent back to the queue.",
            "prefix_cache_queries": "Prompt tokens looked for in the prefix cache.",
            "prefix_cache_hits": "Prompt tokens found there.",
            "spec_decode_num_drafts": "Rounds with drafts, of ended requests.",
            "spec_decode_num_draft_tokens": "Their drafts.",
            "spec_decode_num_accepted_tokens": "Their accepted drafts.",
        }.items():
            self._define(prometheus.Counter, name, text)
        self._define(prometheus.Counter, "request_success", "Ended sequences.", "finished_reason")
        self._define(prometheus.Counter, _BY_POSITION, "Accepted drafts.", "position")
        for name, text in {
            "time_to_first_token_seconds": "From arrival.",
            "e2e_request_latency_seconds": "From arrival to the last token.",
            "request_time_per_output_token_seconds": "The mean, after the first.",
            "request_prompt_tokens": "Prompts' lengths.",
            "request_generation_tokens": "Outputs' lengths.",
        }.items():
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            self._define(prometheus.Histogram, name, text, buckets=buckets)
        for name, text in _LEARNING.items() if engine.learner else ():
            kind = prometheus.Gauge if name.endswith(("loss", "share")) else prometheus.Counter
            self._define(kind, name, text, prefix="jspec")

    def render(self) -> tuple[bytes, str]:
        """The page, and its content type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST

    def snapshot(self) -> list[Metric]:
        self.refresh()
        return [metric for family in self._registry.collect() for metric in self._read(family)]

    def count_tokens(self, count: int) -> None:
        self._get("generation_tokens").inc(count)

    def progress(self, request: Request) -> None:
        first, began = request.sequences[0], request.arrived_at
        if first.generated and request not in self._begun:
            self._begun.add(request)
            self._get("time_to_first_token_seconds").observe(first.first_token_at - began)
            self._get("prompt_tokens").inc(first.prompt_length)
            self._get("prefix_cache_queries").inc(
                first.prompt_length * bool(self._engine.plan.reuse)
            )
            self._get("prefix_cache_hits").inc(first.reused)
        if not request.finished or request in self._ended:
            return
        self._ended.add(request)
        self._get("e2e_request_latency_seconds").observe(time.monotonic() - began)
        self._get("request_prompt_tokens").observe(first.prompt_length)
        if first.generated > 1:
            mean = (first.last_token_at - first.first_token_at) / (first.generated - 1)
            self._get("request_time_per_output_token_seconds").observe(mean)
        for sequence in request.sequences:
            drafts = sequence.speculation
            self._get("request_success", finished_reason=sequence.finish_reason).inc()
            self._get("request_generation_tokens").observe(sequence.generated)
            self._get("spec_decode_num_drafts").inc(sum(drafts.drafted_by_position[:1]))
            self._get("spec_decode_num_draft_tokens").inc(drafts.drafted)
            self._get("spec_decode_num_accepted_tokens").inc(drafts.accepted)
            for position, count in enumerate(drafts.accepted_by_position):
                self._get(_BY_POSITION, position=position).inc(count)

    def refresh(self) -> None:
        """Read the schedulers, and the learner."""
        schedulers = self._engine.schedulers
        self._get("num_requests_running").set(sum(len(s.running) for s in schedulers))
        self._get("num_requests_waiting").set(
            sum(not q.finished for s in schedulers for q in s.waiting.copy())
        )
        free = sum(len(s.pool.free) / s.pool.num_pages for s in schedulers) / len(schedulers)
        self._get("kv_cache_usage_perc").set(1 - free)
        self._count_up_to("num_preemptions", sum(s.preemptions for s in schedulers))
        if learner := self._engine.learner:
            for name in "steps", "skipped_steps", "tokens":
                self._count_up_to(f"learning_{name}", getattr(learner.tally, name))
            self._get("learning_loss").set(learner.tally.loss)
            self._get("learning_time_share").set(learner.time.taken)

    def _count_up_to(self, name: str, total: int) -> None:
        before, self._counted[name] = self._counted.get(name, 0), total
        self._get(name).inc(total - before)

    def _read(self, family: prometheus.Metric) -> Iterator[Metric]:
        def samples(suffix: str) -> list[Any]:
            return [sample for sample in family.samples if sample.name == family.name + suffix]

        named = family.name, dict(self._labels)
        if family.name.endswith(_BY_POSITION):
            counts = [int(sample.value) for sample in samples("_total")]
            yield Vector(
                *named, counts + [0] * (self._engine.plan.settings.num_drafts - len(counts))
            )
        elif family.type == "histogram":
            buckets = {sample.labels["le"]: int(sample.value) for sample in samples("_bucket")}
            yield Histogram(*named, buckets["+Inf"], samples("_sum")[0].value, buckets)
        else:
            yield from (Gauge(*named, sample.value) for sample in samples(""))
            yield from (Counter(family.name, s.labels, int(s.value)) for s in samples("_total"))

    def _define(
        self, kind: Any, name: str, text: str, *labels: str, prefix: str = "vllm", **options: Any
    ) -> None:
        names = [*self._labels, *labels]
        self._metrics[name] = kind(
            f"{prefix}:{name}", text, names, registry=self._registry, **options
        )
        if not labels:
            self._get(name)  # It shows as zero from the start.

    def _get(self, name: str, **labels: Any) -> Any:
        return self._metrics[name].labels(**self._labels, **labels)
