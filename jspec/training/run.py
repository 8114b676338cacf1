"""`jspec.train`: from prompts to a drafter's folder."""

import dataclasses
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jspec.api.config import EngineConfig
from jspec.api.config.options import check_fields, field_names
from jspec.convert.peft import MERGE
from jspec.data.source import InputOptions
from jspec.llm import LLM, engine_of
from jspec.plan import Plan, make_plan
from jspec.plan.identity import identify
from jspec.training.conversations import Entry, read_entries
from jspec.training.folder import Folder, RunRecord
from jspec.training.options import TrainConfig
from jspec.training.responses import check_prompts, regenerate
from jspec.training.student import Student
from jspec.training.trainer import MAX_ANCHORS, Trainer
from jspec.utils.console import format_bytes
from jspec.utils.errors import SetupError, in_keywords

_TO_FIT = "Use more devices, a quantised target, fewer --layers or a smaller --draft-vocab-size."
_ROW_LENGTH = 2048


def train(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    **options: Any,
) -> Path:
    """Train a drafter for `model`, and return its folder. Calling it again resumes.

    `data` names a file, or is a data frame or a list of prompts, conversations or rows. The
    keywords are the flags of `jspec train`, and those of `LLM`.

        llm = LLM(train("HuggingFaceTB/SmolLM2-135M-Instruct", "prompts.txt", "my-drafter"))
    """
    own = field_names(TrainConfig) | field_names(InputOptions)
    keywords = {name: value for name, value in options.items() if name not in own}
    with in_keywords():
        return run_training(data, output, options, {"model": model, **keywords})


def run_training(
    data: Any, folder_name: str | os.PathLike[str], given: dict[str, Any], keywords: dict[str, Any]
) -> Path:
    """`given` has the options of training and of its data, and `keywords` are the engine's."""
    options = TrainConfig(**{name: given[name] for name in field_names(TrainConfig) & given.keys()})
    if problems := list(check_fields(options)):
        raise SetupError(*problems)
    entries = read_entries(data, InputOptions.among(given))
    output = Path(folder_name).expanduser().resolve()
    keywords, plan = _plan_target(keywords)
    student = Student.design(plan, options)
    _check_size(plan, student, options)
    check_prompts(plan, entries)

    with (
        Folder.claim(output, _settings(plan, student, options, entries)) as folder,
        LLM(**keywords) as llm,
    ):
        plan = engine_of(llm).plan
        talks = regenerate(llm, plan, entries, options, folder.responses)
        engine_of(llm).forget()  # The cache makes way for training.
        try:
            trainer = Trainer(
                plan, engine_of(llm).runner.weights.modules.target, student, talks, options
            )
            count = sum(map(math.prod, student.shapes.values()))
            print(f"Training {count:,} parameters on {trainer.tokens:,} tokens", file=sys.stderr)
            trainer.run(folder)
            trainer.judge_data()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise SetupError(
                f"Training ran out of memory. The answers are kept. {_TO_FIT}"
            ) from error
    return output


def _plan_target(keywords: dict[str, Any]) -> tuple[dict[str, Any], Plan]:
    config = EngineConfig.from_keywords({"max_model_len": "auto", **keywords})
    if config.asks_for_hosts:
        raise SetupError("Training uses the devices of one host. Leave out the flags for several.")
    plan = make_plan(config)
    if plan.default_adapter is not None:
        raise SetupError(f"A drafter cannot be trained on an adapter's states. {MERGE}")
    if not isinstance(config.max_model_len, int):
        keywords["max_model_len"] = min(plan.memory.max_model_len, _ROW_LENGTH)
        plan = make_plan(EngineConfig.from_keywords(keywords))
    return keywords, plan


def _check_size(plan: Plan, student: Student, options: TrainConfig) -> None:
    devices, drafter = plan.config.num_devices, student.drafter
    if (options.batch_size or devices) % devices:
        raise SetupError(
            f"{devices} devices cannot share --batch-size. Use a multiple of {devices}."
        )
    count, itemsize = sum(map(math.prod, student.shapes.values())), student.dtype.itemsize
    # Values and two moments are divided. Gradients, their sum and a copy of the values are not.
    needed = count * (12 // devices + 4 + 2 * itemsize)
    needed += (drafter.vocab_size + drafter.draft_vocab_size) * drafter.hidden_size * itemsize
    slots = min(MAX_ANCHORS, plan.memory.max_model_len) * student.drafts
    layers = student.config["transformer_layer_config"]
    scores = layers["num_hidden_layers"] * layers["num_attention_heads"] * plan.memory.max_model_len
    needed += 4 * slots * (4 * drafter.draft_vocab_size + 2 * scores)  # With their working copies.
    free = plan.memory.budget - plan.memory.loaded
    if needed > free:
        raise SetupError(
            f"Training needs at least {format_bytes(needed)} on each device, and the target leaves "
            f"{format_bytes(free)}. {_TO_FIT}"
        )


def _settings(
    plan: Plan, student: Student, options: TrainConfig, entries: list[Entry]
) -> RunRecord:
    digest, config, checkpoint = hashlib.sha256(), plan.config, plan.weights.checkpoint
    for entry in entries:
        digest.update(json.dumps(entry).encode())
    training = dataclasses.asdict(options) | {
        "batch_size": options.batch_size or config.num_devices
    }
    del training["save_seconds"]
    answers = {
        "model": student.config["speculators_config"]["verifier"]["name_or_path"],
        "revision": checkpoint.repository.commit if checkpoint else "of dummy weights",
        **identify(config),
        "dtype": plan.place.dtype.name,
        "max_model_len": plan.memory.max_model_len,
        "data": digest.hexdigest()[:16],
        **{
            key: getattr(config, key)
            for key in ("tokenizer", "quantization", "kv_cache_dtype", "seed")
        },
        **{key: training.pop(key) for key in ("max_tokens", "temperature")},
    }
    return RunRecord(answers, training)
