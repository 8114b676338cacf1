"""A prompt with its options: checked on the way in, and reported on the way out."""

import dataclasses
import hashlib
import time
from array import array
from collections.abc import Iterator

import numpy as np

from jspec.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, joined
from jspec.api.sampling_params import DefaultLimit, RequestOutputKind, SamplingParams
from jspec.api.structured import StructuredOutputsParams
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.plan.processors import arguments_for
from jspec.sampling.state import MAX_STOP_TOKENS
from jspec.scheduler.sequence import Sequence
from jspec.text.detokenizer import Detokenizer
from jspec.text.grammar import Grammar
from jspec.text.prompts import Prompt, kept_tokens, read_prediction
from jspec.text.reasoning import SORTERS
from jspec.text.restrictions import restrictions_of
from jspec.utils.console import notice
from jspec.utils.errors import RequestError


class Request:
    def __init__(self, request_id: str, prompt: Prompt, sequences: list[Sequence]) -> None:
        if sequences[0].params.truncate_prompt_tokens:
            prompt = prompt._replace(tokens=sequences[0].tokens[: sequences[0].prompt_length])
        self.request_id, self.prompt, self.sequences = request_id, prompt, sequences
        self.arrived_at, self._arrival_time = time.monotonic(), time.time()
        self._index = {sequence: index for index, sequence in enumerate(sequences)}
        self._reported = dict.fromkeys(sequences, (0, 0, 0))  # Text, reasoning and tokens.
        self._unreported = set(sequences)  # Those whose end has not been reported.
        self._so_far: RequestOutput | None = None

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in reversed(self.sequences))

    def report(self, sequences: list[Sequence]) -> RequestOutput | None:
        """What is new in `sequences` since they were last reported, if anything is."""
        outputs = [self._report(s) for s in sequences if s in self._unreported]
        if not (outputs := [o for o in outputs if o.token_ids or o.finish_reason]):
            return None
        finished = not self._unreported
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.tokens,
            prompt_logprobs=self.sequences[0].prompt_logprobs if finished else None,
            outputs=outputs,
            finished=finished,
            error=next((s.error for s in sequences if s.error), None),
            num_cached_tokens=self.sequences[0].reused,
            metrics=self._metrics(),
            weight_version=max(self.sequences, key=lambda s: s.last_token_at).weight_version,
        )

    def report_as(
        self, sequences: list[Sequence], usual: RequestOutputKind
    ) -> RequestOutput | None:
        """`report`, in the form that `output_kind` asks for, or else in the `usual` one."""
        kind = self.sequences[0].params.output_kind or usual
        if kind is RequestOutputKind.FINAL_ONLY:
            return self.report(self.sequences) if self.finished else None
        if (new := self.report(sequences)) is None or kind is RequestOutputKind.DELTA:
            return new
        self._so_far = joined(self._so_far, new) if self._so_far else new
        return dataclasses.replace(self._so_far, _is_cumulative=True)

    def _metrics(self) -> RequestMetrics:
        first = self.sequences[0]
        return RequestMetrics(
            arrival_time=self._arrival_time,
            queued_ts=self.arrived_at,
            scheduled_ts=first.admitted_at,
            first_token_ts=first.first_token_at,
            last_token_ts=first.last_token_at,
            num_generation_tokens=first.generated,
            num_preemptions=first.preemptions,
        )

    def _report(self, sequence: Sequence) -> CompletionOutput:
        characters, thought, tokens = self._reported[sequence]
        text, reasoning, wanted = "", "", sequence.params.logprobs is not None
        if (detokenizer := sequence.detokenizer) is not None:
            text = detokenizer.text[characters : None if sequence.finished else detokenizer.settled]
            reasoning = detokenizer.reasoning[thought:]
        counts = characters + len(text), thought + len(reasoning), sequence.generated
        self._reported[sequence] = counts
        if sequence.finished:
            self._unreported.remove(sequence)
        return CompletionOutput(
            index=self._index[sequence],
            text=text,
            reasoning=reasoning,
            token_ids=sequence.tokens[sequence.prompt_length + tokens :],
            logprobs=sequence.logprobs[tokens:] if wanted else None,
            cumulative_logprob=sequence.cumulative_logprob if wanted else None,
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
            speculation=sequence.speculation,
            tree=sequence.tree,
            weight_versions=dict(sequence.weight_versions),
            from_drafter=sequence.from_drafter[tokens:],
            _text_ends=[end - characters for end in sequence.text_ends[tokens:]],
        )


def make_requests(
    prompts: list[Prompt], params: SamplingParams, plan: Plan, entropy: np.random.Generator
) -> list[Request]:
    """Numbered from 0. Raises `RequestError` unless all of them can run."""
    return [
        Request(str(index), prompt, make_sequences(prompt, params, plan, entropy))
        for index, prompt in enumerate(prompts)
    ]


def make_sequences(
    prompt: Prompt, params: SamplingParams, plan: Plan, entropy: np.random.Generator
) -> list[Sequence]:
    """The `n` samples of a request. Raises `RequestError` if it cannot run."""
    params = dataclasses.replace(params)  # Checked again, and safe from the caller's later edits.
    if kept := kept_tokens(params.truncate_prompt_tokens, params, plan.memory.max_model_len):
        prompt = prompt._replace(tokens=prompt.tokens[-kept:])
    tokenizer, length, vocab = plan.text.tokenizer, len(prompt.tokens), plan.target.vocab_size
    params.logprobs = vocab if params.logprobs == -1 else params.logprobs
    params.prompt_logprobs = vocab if params.prompt_logprobs == -1 else params.prompt_logprobs
    stop_tokens = frozenset(params.stop_token_ids or ())
    if not params.ignore_eos:
        stop_tokens |= plan.text.end_tokens
    most = plan.memory.max_predicted_tokens
    predicted, is_cut = read_prediction(params.prediction, tokenizer, most)
    if problem := next(_problems(prompt, params, stop_tokens, predicted, plan), None):
        raise RequestError(problem)
    if is_cut:
        notice(f"A prediction is too long, and is cut to at most {most:,} tokens.")
    prediction = array("i", predicted)
    restrictions = restrictions_of(params, tokenizer, vocab)
    arguments = arguments_for(plan.settings.sampling.functions, params.extra_args or {})
    has_text = tokenizer is not None and params.detokenize
    reports_logits = plan.config.logprobs_mode.endswith("logits") and prompt.scored_from is None
    unscored: list[dict[int, Logprob] | None] = [None] * (prompt.scored_from or 1)
    form = params.structured_outputs
    grammar = Grammar(form, plan, prompt) if isinstance(form, StructuredOutputsParams) else None

    # A request that only scores its prompt runs for one token, which it does not take.
    limit = plan.memory.max_model_len if params.max_tokens is None else params.max_tokens or 1
    if isinstance(limit, DefaultLimit):
        limit = plan.memory.max_model_len if prompt.is_chat else max(limit, params.min_tokens)
    seed = int(entropy.integers(2**63)) if params.seed is None else int(params.seed) % 2**64
    salt = prompt.cache_salt.encode(errors="surrogatepass")
    salt = salt and hashlib.sha256(b"salt" + salt).digest()
    return [
        Sequence(
            tokens=list(prompt.tokens),
            prompt_length=length,
            max_length=min(length + limit, plan.memory.max_model_len),
            params=params,
            stop_tokens=stop_tokens,
            prediction=prediction,
            grammar=grammar and grammar.fork(),
            restrictions=restrictions,
            arguments=arguments,
            reports_logits=reports_logits,
            scoring_temperature=(prompt.scored_from and params.temperature) or 1.0,
            key=tuple(np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(2).tolist()),
            coupled=params.seed is not None
            or plan.config.couples_samples
            or params.structured_outputs is not None,
            cache_salt=salt,
            adapter=prompt.adapter or plan.default_adapter,
            detokenizer=_detokenizer(tokenizer, prompt, params) if has_text else None,
            prompt_logprobs=None if index or params.prompt_logprobs is None else unscored,
        )
        for index in range(params.n)
    ]


def _detokenizer(tokenizer: Tokenizer, prompt: Prompt, params: SamplingParams) -> Detokenizer:
    """Whoever asks for special tokens gets channels as the model wrote them."""
    if (sorter := SORTERS.get(prompt.thinking)) is None or not params.skip_special_tokens:
        return Detokenizer(tokenizer, prompt.tokens, params)
    is_shaped = params.structured_outputs is not None and not prompt.call_tag
    return Detokenizer(tokenizer, prompt.tokens, params, sorter(is_shaped=is_shaped))


def _problems(
    prompt: Prompt,
    params: SamplingParams,
    stop_tokens: frozenset[int],
    prediction: list[int],
    plan: Plan,
) -> Iterator[str]:
    vocab, limit = plan.target.vocab_size, plan.memory.max_model_len
    if not prompt.tokens:
        yield "The prompt is empty. Give at least one token."
    if len(prompt.tokens) >= limit:
        yield (
            f"The prompt has {len(prompt.tokens):,} tokens, which leaves no room for output within "
            f"max_model_len={limit}. Shorten it, or raise max_model_len."
        )
    for name, tokens in (
        ("The prompt", prompt.tokens),
        ("stop_token_ids", params.stop_token_ids),
        ("logit_bias", params.logit_bias),
        ("allowed_token_ids", params.allowed_token_ids),
        ("prediction", prediction),
    ):
        for token in tokens or ():
            if not 0 <= token < vocab:
                yield f"{name} has token id {token}. Use this model's ids, 0 to {vocab - 1}."
    most = plan.settings.sampling.max_logprobs
    if min(asked := max(params.logprobs or 0, params.prompt_logprobs or 0), vocab) > most:
        yield f"{asked:,} logprobs are more than max_logprobs={most}. Ask for fewer, or raise that."
    if len(stop_tokens) > MAX_STOP_TOKENS:
        yield f"There are {len(stop_tokens)} stop tokens. Give at most {MAX_STOP_TOKENS}."
    if params.stop and plan.text.tokenizer is None:
        yield "Stop strings need a tokenizer. Load one, or use stop_token_ids."
    if prediction and not params.speculate:
        yield "prediction contradicts speculate=False. Drop one."
    if prediction and not plan.memory.predicted_drafts:
        yield (
            "prediction needs speculation on this model: its recurrent layers can take back drafts "
            "only if every request pays for that. Create the LLM with "
            'speculative_config={"method": "suffix"} or any other drafter.'
        )
