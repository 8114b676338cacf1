"""Train a drafter for a model, on its own answers to your prompts. Run it again to resume."""

import contextlib
import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from jspec.config import EngineConfig
from jspec.config.options import check_fields, field_names
from jspec.console import format_bytes
from jspec.errors import SetupError
from jspec.flags import Parser, engine_keywords, run_command
from jspec.llm import LLM
from jspec.plan import Plan, make_plan
from jspec.train.conversations import Entry, read_entries
from jspec.train.course import MAX_ANCHORS, Course
from jspec.train.options import TrainConfig
from jspec.train.responses import check_prompts, regenerate
from jspec.train.student import Student

FORMAT_VERSION = 1  # Of the folder `training`.
_ROW_LENGTH = 2048


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _train(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec train", __doc__)
    parser.add_argument(
        "--data", type=Path, required=True, metavar="FILE", help="prompts: .jsonl, .json or .txt"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="a new one")
    parser.add_fields("training", TrainConfig)
    parser.add_engine_flags()
    return parser


def _train(flags: dict[str, Any]) -> int:
    options = TrainConfig(**{name: flags[name] for name in field_names(TrainConfig) & flags.keys()})
    if problems := list(check_fields(options)):
        raise SetupError(*problems)
    entries, output = (
        read_entries(flags["data"].expanduser()),
        flags["output"].expanduser().resolve(),
    )
    keywords, plan = _plan_target(flags)
    student = Student.design(plan, options)
    _check_size(plan, student, options)
    check_prompts(plan, entries)

    with (
        _claim(output, _identity(plan, student, options, entries)) as scratch,
        LLM(**keywords) as llm,
    ):
        plan = llm._plan
        talks = regenerate(llm, plan, entries, options, scratch / "responses.jsonl")
        llm._engine.runner.free()  # The cache makes way for training.
        course = Course(plan, student, talks, options)
        count = sum(map(math.prod, student.shapes.values()))
        print(f"Training {count:,} parameters on {course.tokens:,} tokens", file=sys.stderr)
        course.run(output, scratch)
    print(f"Wrote the drafter to {output}. Name it as the model, to use it.", file=sys.stderr)
    return 0


def _plan_target(flags: dict[str, Any]) -> tuple[dict[str, Any], Plan]:
    if "model" not in flags:
        raise SetupError("Name the model to draft for, with --model.")
    keywords = engine_keywords(flags)
    config = EngineConfig.from_keywords({"max_model_len": "auto", **keywords})
    if config.nnodes > 1 or config.distributed_executor_backend in ("ray", "external_launcher"):
        raise SetupError("Training uses the devices of one host. Leave out the flags for several.")
    plan = make_plan(config)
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
    needed += 4 * 4 * slots * drafter.draft_vocab_size
    free = plan.memory.budget - plan.memory.parts["target weights"]
    if needed > free:
        raise SetupError(
            f"Training needs at least {format_bytes(needed)} on each device, and the target leaves "
            f"{format_bytes(free)}. Use more devices, a quantised target, fewer --layers or a "
            "smaller --draft-vocab-size."
        )


def _identity(
    plan: Plan, student: Student, options: TrainConfig, entries: list[Entry]
) -> dict[str, Any]:
    """What must not change when a run is resumed."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(json.dumps(entry).encode())
    settings = dataclasses.asdict(options)
    del settings["save_seconds"]
    return settings | {
        "format_version": FORMAT_VERSION,
        "model": student.config["speculators_config"]["verifier"]["name_or_path"],
        "revision": plan.config.revision,
        "data": digest.hexdigest()[:16],
        "seed": plan.config.seed,
        "max_model_len": plan.memory.max_model_len,
        "batch_size": options.batch_size or plan.config.num_devices,
    }


@contextlib.contextmanager
def _claim(output: Path, identity: dict[str, Any]) -> Iterator[Path]:
    """The folder for a run's own files, if `output` is new or holds this same run."""
    scratch = output / "training"
    record = scratch / "run.json"
    try:
        if output.exists() and not record.exists() and {*output.iterdir()} - {scratch}:
            raise SetupError(f"{output} has other files in it. Name a new or empty folder.")
        scratch.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(scratch / "lock", timeout=0):
            if not record.exists():
                (draft := scratch / "run.tmp").write_text(json.dumps(identity, indent=2) + "\n")
                draft.replace(record)
            before = json.loads(record.read_bytes())
            if changed := [
                f"{k} {before.get(k)}" for k, v in identity.items() if before.get(k) != v
            ]:
                raise SetupError(
                    f"{output} holds a run with other settings: {', '.join(changed)}. Give the "
                    "same ones to resume it, or name another folder."
                )
            yield scratch
    except filelock.Timeout:
        raise SetupError(f"Another `jspec train` is writing {output}. Wait for it.") from None
    except OSError as error:
        raise SetupError(
            f"Cannot write in {output} ({error}). Make room and run this again, or name another."
        ) from error
