"""Scores given texts as the continuations of a prompt: one sequence each, which is only prefilled.

They share the prompt's pages through the prefix cache, and only their own tokens are scored.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jspec.api.outputs import ChoiceOutput
from jspec.api.sampling_params import MAX_SAMPLES, SamplingParams
from jspec.engine.request import make_sequences
from jspec.plan import Plan
from jspec.scheduler.sequence import Sequence
from jspec.text.prompts import Prompt, PromptReader
from jspec.text.reasoning import SORTERS
from jspec.utils.errors import RequestError

SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0, temperature=0, detokenize=False)


def check_choices(choices: Any) -> list[str]:
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str)
    listed = list(choices) if is_list else []
    if not (listed and all(isinstance(choice, str) and choice for choice in listed)):
        raise RequestError(f"choices is {choices!r:.80}, but must be a list of non-empty strings.")
    if len(listed) > MAX_SAMPLES:
        raise RequestError(f"There are {len(listed):,} choices. Give at most {MAX_SAMPLES:,}.")
    if len(set(listed)) < len(listed):
        raise RequestError(f"choices is {listed!r:.80}, which has one twice. Give each once.")
    return listed


def choice_sequences(
    prompt: Prompt, choices: list[str], plan: Plan, entropy: np.random.Generator
) -> list[Sequence]:
    """Like `make_sequences`, with one for each choice."""
    if not prompt.tokens:
        raise RequestError("The prompt is empty. Give at least one token.")
    texts, shared = _tokenise(prompt, check_choices(choices), PromptReader.of(plan))
    prompts = (prompt._replace(tokens=tokens, scored_from=shared) for tokens in texts)
    return [make_sequences(each, SCORING, plan, entropy)[0] for each in prompts]


def choice_output(sequences: list[Sequence], choices: list[str]) -> ChoiceOutput:
    """Once they have finished."""
    for sequence in sequences:
        if sequence.finish_reason != "length":
            return ChoiceOutput({}, sequence.error or "The request was cancelled.")
    totals = [
        math.fsum(
            step[t].logprob
            for t, step in zip(s.tokens, s.prompt_logprobs or (), strict=True)
            if step
        )
        for s in sequences
    ]
    return ChoiceOutput(dict(zip(choices, totals, strict=True)))


def _tokenise(
    prompt: Prompt, choices: list[str], reader: PromptReader
) -> tuple[list[list[int]], int]:
    """The prompt with each choice, and how many tokens they all have in common with the prompt.

    A choice can merge with the prompt's end, as "yes" does with the space of "Answer: ". So the
    two are tokenised as one text, the way in which the model has always seen them.
    """

    def encode(text: str, *, opens: bool) -> list[int]:
        return reader.completion(text, add_special_tokens=opens and not prompt.is_chat).tokens

    if sorter := SORTERS.get(prompt.thinking):  # No answer can come before its header.
        header = sorter.answer_header
        tokens = prompt.tokens + encode(header, opens=False)
        prompt = prompt._replace(text=f"{prompt.text}{header}", tokens=tokens)
    for opens in True, False:  # As the prompt was.
        if prompt.text is not None and encode(prompt.text, opens=opens) == prompt.tokens:
            texts = [encode(prompt.text + choice, opens=opens) for choice in choices]
            columns = zip(prompt.tokens, *(text[:-1] for text in texts), strict=False)
            if shared := sum(1 for _ in itertools.takewhile(lambda c: len(set(c)) == 1, columns)):
                return texts, shared
    return [prompt.tokens + encode(choice, opens=False) for choice in choices], len(prompt.tokens)
