"""`jspec generate --input`: the flags, the checks before loading, and the exit status."""

import contextlib
import functools
import os
import re
import sys
import time
from dataclasses import asdict
from typing import Any

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SAMPLING_KEYS
from jspec.batch.job import BatchJob, Ledger
from jspec.batch.layouts import OpenAI, Plain
from jspec.batch.output import open_output
from jspec.batch.record import NAMES, Record, carry_on, new_record, with_context
from jspec.batch.survey import survey
from jspec.cli.dialect import add_dialect_flags
from jspec.cli.flags import Parser, fresh_seed
from jspec.convert.store import store_errors
from jspec.data.formats import READERS
from jspec.data.source import STREAM, Source, locate, open_source
from jspec.executor.cluster import may_span_hosts
from jspec.llm import LLM, engine_of
from jspec.plan.identity import identify
from jspec.protocol.dialect import Dialect
from jspec.utils.errors import JspecError, SetupError

WITH_ERRORS = 3
BATCH_FLAGS = {"output", "input_format", "shard", "overwrite", *Dialect.__dataclass_fields__}
_PARSER_FLAGS = "reasoning_parser", "tool_call_parser"
# What can change a row's text. The drafter and the mesh cannot, so another machine can resume.
_DECISIVE = *NAMES, "skip_tokenizer_init", "dtype", "quantization", "kv_cache_dtype"


def add_batch_flags(parser: Parser) -> None:
    add = parser.add_argument_group("batch jobs").add_argument
    add("--input", metavar="FILE", help="a file of prompts, its URL, or - for stdin")
    add("--output", metavar="FILE", help="JSON Lines; the same command resumes (default: stdout)")
    add("--input-format", choices=READERS, help="default: by the file's name, or jsonl for stdin")
    add("--shard", metavar="I/N", help="do every Nth row, where I counts from 0")
    add("--overwrite", action="store_true", help="discard what --output holds")
    add_dialect_flags(parser)


def run_batch(flags: dict[str, Any], keywords: dict[str, Any]) -> int:
    config, dialect = EngineConfig.from_keywords(keywords), Dialect.from_flags(flags)
    shard, target = _read_shard(flags.get("shard", "0/1")), flags.get("output", STREAM)
    _check_distinct(flags["input"], target)

    with contextlib.ExitStack() as stack:
        start = functools.cache(lambda: stack.enter_context(LLM(**keywords)))
        if may_span_hosts(config):
            start()  # Only the first host comes back, so only that one touches the files.
        source = stack.enter_context(open_source(flags["input"], flags.get("input_format")))
        found = survey(source)
        _check_flags(flags, is_openai=found.is_openai)
        job = _describe(source, shard, flags, config, dialect)
        ledger, output = Ledger(found.rows, *shard), open_output(target)
        stack.callback(output.close)
        if (before := output.open(overwrite="overwrite" in flags)) is not None:
            job = carry_on(target, before, job)
            for outcome in output.outcomes():
                ledger.enter(*outcome)
        elif found.misplaced:
            raise SetupError(
                f"{source.name} has {', '.join(sorted(found.misplaced))}, which only the body of a "
                "row in OpenAI's batch format can have. Use that format, or remove the field."
            )
        job.setdefault("seed", fresh_seed())

        stopped, speed = None, ""
        if ledger.left:
            engine = engine_of(start())
            job = with_context(target, job, engine.plan.memory.max_model_len)
            layout = (OpenAI if found.is_openai else Plain)(
                engine.plan, flags | {"seed": job["seed"]}, dialect, found.has_ids
            )
            batch = BatchJob(engine, layout, ledger, output, found.repeats)
            if "overwrite" in flags:
                with contextlib.closing(source.rows()) as rows:
                    batch.rehearse(rows)
            output.begin(job)
            began = time.monotonic()
            stopped = batch.run(stack.enter_context(contextlib.closing(source.rows())))
            speed = f" {batch.generated:,} tokens in {time.monotonic() - began:.1f} s."
        elif before is None:
            output.begin(job)
        output.save(complete=not ledger.left)

    done = f"{ledger.total - ledger.left:,} of {ledger.total:,} rows are done"
    advice = " Run the same command to go on." * bool(ledger.left)
    print(f"jspec: {done}, {ledger.failed:,} with an error.{speed}{advice}", file=sys.stderr)
    return 128 + stopped if stopped else WITH_ERRORS * bool(ledger.failed)


def _check_distinct(source: str, target: str) -> None:
    with store_errors(f"Cannot use {source} and {target}", "Check their names.", JspecError):
        (system, path), (other_system, other) = locate(source), locate(target)
    on_disk = os.path.isfile(path) and os.path.isfile(other) and os.path.samefile(path, other)
    if source != STREAM and system.protocol == other_system.protocol and (path == other or on_disk):
        raise SetupError("--output is the input. Name another file.")


def _read_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise SetupError(f"--shard is {text}. Write it like 0/8, counting from 0.")
    return int(match[1]), int(match[2])


def _check_flags(flags: dict[str, Any], *, is_openai: bool) -> None:
    for name in ("raw", "system") if is_openai else _PARSER_FLAGS:
        if name in flags:
            only = "does not apply" if is_openai else "applies only"
            raise SetupError(f"--{name.replace('_', '-')} {only} to OpenAI batch files. Drop it.")


def _describe(
    source: Source,
    shard: tuple[int, int],
    flags: dict[str, Any],
    config: EngineConfig,
    dialect: Dialect,
) -> Record:
    """Settings left at their defaults are not recorded, so a later release can add options."""
    usual, names = EngineConfig(), (SAMPLING_KEYS | {"raw", "system"}) - {"prediction", "speculate"}
    settings = {key: flags[key] for key in names & flags.keys()}
    settings |= {k: v for k in _DECISIVE if (v := getattr(config, k)) != getattr(usual, k)}
    settings |= {key: value for key, value in asdict(dialect).items() if value}
    settings |= {"load_format": "dummy"} if config.load_format == "dummy" else {}
    given = {"input_sha256": source.digest(), "input_format": source.format, "shard": shard}
    return new_record(**given, **identify(config), **settings)
