"""Has the target answer the prompts: a drafter must learn its words, not the data set's."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jspec.api.sampling_params import SamplingParams
from jspec.learning.rows import Turn
from jspec.llm import LLM
from jspec.plan import Plan
from jspec.text.prompts import PromptReader
from jspec.training.conversations import Entry
from jspec.training.options import TrainConfig
from jspec.utils.console import logger, notice, progress
from jspec.utils.errors import RequestError, SetupError

_BATCHES_PER_SAVE = 8
_CHECKED = 1000


def check_prompts(plan: Plan, entries: list[Entry]) -> None:
    """Refuse data of which nothing can be used, before the target is loaded."""
    if not any(
        talk.prompt or talk.turns for talk in itertools.islice(_talks(plan, entries), _CHECKED)
    ):
        problem = next(_talks(plan, entries)).problem or "They are too long, or for another model."
        raise SetupError(f"None of the first prompts can be used. {problem}")


def regenerate(
    llm: LLM, plan: Plan, entries: list[Entry], config: TrainConfig, path: Path
) -> list[list[Turn]]:
    """Each entry's turns. They are appended to `path`, an entry a line, and not made twice."""
    size = _BATCHES_PER_SAVE * plan.memory.layout.num_slots * plan.config.data_parallel_size
    answered = _read_back(path)
    with (
        path.open("a") as file,
        progress("Answering", total=len(entries), initial=len(answered)) as bar,
    ):
        waiting = _talks(plan, entries, len(answered))
        while talks := list(itertools.islice(waiting, size)):
            while asking := [talk for talk in talks if talk.prompt]:
                _answer(llm, asking, config)
            file.writelines(json.dumps({"turns": talk.turns}) + "\n" for talk in talks)
            file.flush()
            answered += [_arrays(talk.turns) for talk in talks]
            bar.update(len(talks))
    if unused := [number for number, turns in enumerate(answered, 1) if not turns]:
        logger.warning(
            f"{len(unused):,} of the prompts are left out, the first being number {unused[0]}: "
            "they are too long for max_model_len, ask nothing, or the model cannot answer them."
        )
    if len(answered) - len(unused) < 2:
        path.unlink()  # So that it does not bind the next attempt to these settings.
        raise SetupError(
            "Fewer than two prompts could be used. Correct them, or raise max_model_len."
        )
    return answered


class Talk:
    """A conversation in which the target gives every reply itself. It ends when it is too long."""

    def __init__(self, plan: Plan, reader: PromptReader, number: int, entry: Entry) -> None:
        self._plan, self.seed = plan, hash((plan.config.seed or 0, number)) % 2**63
        self._reader = reader
        self.turns = [turn for turn in entry.get("turns", ()) if self._fits([*turn[0], *turn[1]])]
        self._said: list[dict[str, Any]] = []
        self._unsaid: list[dict[str, Any]] = list(entry.get("messages", ()))
        self._tools = entry.get("tools")
        self.prompt: list[int] = []
        self.problem: str | None = None
        if "prompt" in entry and getattr(plan.text.tokenizer, "chat_template", None):
            self._unsaid = [{"role": "user", "content": entry["prompt"]}]
        self._ask(entry)

    def reply(self, tokens: list[int], text: str) -> None:
        self.turns.append([self.prompt, tokens])
        self._said.append({"role": "assistant", "content": text})
        self._ask({})

    def _ask(self, entry: Entry) -> None:
        self.prompt = []
        try:
            if self._unsaid:
                end = [message["role"] for message in self._unsaid].index("user") + 1
                self._said, self._unsaid = self._said + self._unsaid[:end], self._unsaid[end:]
                chat = self._reader.chat(self._said, add_generation_prompt=True, tools=self._tools)
                tokens = chat.tokens
            elif "prompt" in entry or "prompt_token_ids" in entry:
                tokens = self._reader.completion(entry).tokens
            else:
                return
        except RequestError as error:
            self.problem = str(error)
            return
        if self._fits([*tokens, 0]):
            self.prompt = tokens
        else:
            self.problem = "It is too long for max_model_len, or has ids that the model lacks."

    def _fits(self, tokens: list[int]) -> bool:
        known = 0 <= min(tokens) <= max(tokens) < self._plan.target.vocab_size
        return known and len(tokens) <= self._plan.memory.max_model_len


def _talks(plan: Plan, entries: list[Entry], first: int = 0) -> Iterator[Talk]:
    reader = PromptReader.of(plan)
    return (Talk(plan, reader, number, entries[number]) for number in range(first, len(entries)))


def _answer(llm: LLM, talks: list[Talk], config: TrainConfig) -> None:
    options = {"temperature": config.temperature, "max_tokens": config.max_tokens}
    results = llm.generate(
        [{"prompt_token_ids": talk.prompt} for talk in talks],
        [SamplingParams(seed=talk.seed, **options) for talk in talks],
    )
    for talk, result in zip(talks, results, strict=True):
        if result.error:
            notice(f"Some prompts cannot be answered. {result.error}")
            talk.prompt = []
        else:
            talk.reply(result.outputs[0].token_ids, result.outputs[0].text)


def _read_back(path: Path) -> list[list[Turn]]:
    """A last line that a kill cut short is dropped."""
    answered, size = [], 0
    path.touch()
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                answered.append(_arrays(json.loads(line)["turns"]))
                size += len(line)
    os.truncate(path, size)
    return answered


def _arrays(turns: Iterable[list[list[int]]]) -> list[Turn]:
    return [(np.array(prompt, np.int32), np.array(reply, np.int32)) for prompt, reply in turns]
