"""`jspec generate --input`: the flags, the checks before loading, and the exit status."""

import contextlib
import functools
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from jspec.api.config import EngineConfig
from jspec.api.config.options import field_names
from jspec.api.sampling_params import SAMPLING_KEYS
from jspec.batch.book import Book
from jspec.batch.job import BatchJob
from jspec.batch.layouts import Choices, OpenAI, Plain
from jspec.batch.output import open_output
from jspec.batch.record import (
    IGNORED,
    NAMES,
    Record,
    carry_on,
    check_input,
    has_keys,
    new_record,
    with_context,
)
from jspec.batch.survey import refuse_misplaced, survey
from jspec.cli.dialect import add_dialect_flags
from jspec.cli.flags import Parser, fresh_seed
from jspec.convert.store import store_errors
from jspec.data.columns import Columns
from jspec.data.files import STREAM, holds
from jspec.data.rows import Row
from jspec.data.source import InputOptions, open_source
from jspec.executor.cluster import may_span_hosts
from jspec.llm import LLM, engine_of
from jspec.plan.identity import identify
from jspec.protocol.dialect import Dialect
from jspec.utils.console import progress
from jspec.utils.errors import JspecError, SetupError

WITH_ERRORS = 3
BATCH_FLAGS = {
    *"output shard overwrite retry_errors redo_changed json_columns column_prefix".split(),
    *("logprobs", "prompt_logprobs"),
    *field_names(InputOptions),
    *field_names(Dialect) - {"chat_template"},
}
_PARSER_FLAGS = "reasoning_parser", "tool_call_parser"
# What can change a row's text. The drafter and the mesh cannot, so another machine can resume.
_DECISIVE = *NAMES, "skip_tokenizer_init", "dtype", "quantization", "kv_cache_dtype"


def add_batch_flags(parser: Parser) -> None:
    add = parser.add_argument_group("batch jobs").add_argument
    help = "a file, folder, pattern or URL; hf://datasets/OWNER/NAME; or - for stdin"
    add("--input", metavar="FILE", help=help)
    help = ".jsonl, .csv or .parquet; the same command resumes (default: stdout)"
    add("--output", metavar="FILE", help=help)
    add("--shard", metavar="I/N", help="do every Nth row, where I counts from 0")
    add("--retry-errors", action="store_true", help="run the rows that have an error again")
    help = "discard the answers of rows that are changed or gone, and answer the changed ones"
    add("--redo-changed", action="store_true", help=help)
    add_output_flags(add)
    parser.add_fields("the input of a batch job", InputOptions)
    add_dialect_flags(parser)


def add_output_flags(add: Any) -> None:
    add("--overwrite", action="store_true", help="discard what --output holds")
    help = "in a table, make a column of each property of the answers' JSON schema"
    add("--json-columns", action="store_true", help=help)
    add("--column-prefix", metavar="TEXT", help="in a table, begin each added column's name so")


def run_batch(flags: dict[str, Any], keywords: dict[str, Any]) -> int:
    config, dialect = EngineConfig.from_keywords(keywords), Dialect.from_flags(flags)
    shard, target = _read_shard(flags.get("shard", "0/1")), flags.get("output", STREAM)
    options = InputOptions.among(flags)
    check_distinct(flags["input"], target)

    with contextlib.ExitStack() as stack:
        start = functools.cache(lambda: stack.enter_context(LLM(**keywords)))
        if may_span_hosts(config):
            start()  # Only the first host comes back, so only that one touches the files.
        source = stack.enter_context(open_source(flags["input"], options))
        found = survey(source)
        _check_flags(flags, is_openai=bool(found.is_openai))
        job = _describe(shard, flags, config, dialect)
        output = stack.enter_context(contextlib.closing(open_output(target)))
        before = output.open(overwrite="overwrite" in flags)
        job["output_format"] = output.format
        book = Book(source, found, output, flags | job)
        if before is not None:
            check_input(target, before, source)
            job = carry_on(target, before, job)
            retry, redo = "retry_errors" in flags, "redo_changed" in flags
            book.recall(before, retry_errors=retry, redo_changed=redo)
            # A job that was begun by a release that passed over them must end in the same way.
            ignored = before.get(IGNORED, []) if has_keys(before) else sorted(found.misplaced)
            job |= {IGNORED: ignored} if ignored else {}
        refuse_misplaced(source.name, found.misplaced.difference(job.get(IGNORED, ())))
        job.setdefault("seed", fresh_seed())

        def wanted() -> Iterator[Row]:
            return filter(ledger.wants, stack.enter_context(contextlib.closing(source.rows())))

        ledger, stopped, speed = book.ledger, None, ""
        if ledger.left:
            engine = engine_of(start())
            job = with_context(target, job, engine.plan.memory.max_model_len)
            layout = OpenAI if found.is_openai else Choices if "choices" in flags else Plain
            batch = BatchJob(
                engine, layout(engine.plan, flags | {"seed": job["seed"]}, dialect), found.repeats
            )
            if "overwrite" in flags:
                batch.rehearse(wanted())
            book.begin(job)
            began = time.monotonic()
            stopped = _run(batch, wanted(), book)
            speed = f" {batch.generated:,} tokens in {time.monotonic() - began:.1f} s."
        else:
            book.begin(job)
        book.end()

    done = f"{ledger.total - ledger.left:,} of {ledger.total:,} rows are done"
    advice = " Run the same command to go on." * bool(ledger.left)
    print(f"jspec: {done}, {ledger.failed:,} with an error.{speed}{advice}", file=sys.stderr)
    return 128 + stopped if stopped else WITH_ERRORS * bool(ledger.failed)


def _run(batch: BatchJob, rows: Iterator[Row], book: Book) -> int | None:
    """Returns the signal that ended it early, if one did."""
    ledger = book.ledger
    sizes: dict[str, Any] = {"total": ledger.total, "initial": ledger.total - ledger.left}
    with (
        _signals() as caught,
        progress("Generating", unit=" rows", smoothing=0, **sizes) as bar,
        contextlib.closing(batch.run(rows)) as steps,
    ):
        for results in steps:
            book.write(results)
            bar.set_postfix_str(f"{batch.generated} tokens, {ledger.failed} errors", False)
            bar.update(len(results))
            if caught and ledger.left:
                return caught[0]
    return None


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C, so that the step under way is written. A second one acts at once."""
    caught, previous = list[int](), dict[int, Any]()

    def note(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, previous[number])

    if threading.current_thread() is threading.main_thread():
        previous |= {
            number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)
        }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def check_distinct(source: str, target: str) -> None:
    with store_errors(f"Cannot use {source} and {target}", "Check their names.", JspecError):
        if holds(source, target):
            raise SetupError("--output is the input, or would be part of it. Name another file.")


def _read_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise SetupError(f"--shard is {text}. Write it like 0/8, counting from 0.")
    return int(match[1]), int(match[2])


def _check_flags(flags: dict[str, Any], *, is_openai: bool) -> None:
    for name in ("raw", "system", "choices") if is_openai else _PARSER_FLAGS:
        if name in flags:
            only = "does not apply" if is_openai else "applies only"
            raise SetupError(f"--{name.replace('_', '-')} {only} to OpenAI batch files. Drop it.")


def _describe(
    shard: tuple[int, int],
    flags: dict[str, Any],
    config: EngineConfig,
    dialect: Dialect,
) -> Record:
    """Settings left at their defaults are not recorded, so a later release can add options."""
    usual, names = EngineConfig(), SAMPLING_KEYS - {"prediction", "speculate"}
    names |= {"raw", "system", "choices", *field_names(Columns)}
    settings = {key: flags[key] for key in names & flags.keys()}
    settings |= {k: v for k in _DECISIVE if (v := getattr(config, k)) != getattr(usual, k)}
    settings |= {key: value for key, value in asdict(dialect).items() if value}
    settings |= {"load_format": "dummy"} if config.load_format == "dummy" else {}
    return new_record(shard=shard, **identify(config) | settings)
