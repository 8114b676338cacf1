"""Join the outputs of a batch job's shards into one, in the order of its input."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from jspec.api.config.options import field_names
from jspec.batch.book import Book
from jspec.batch.output import Kept, open_output
from jspec.batch.record import AFRESH, FORMAT_VERSION, Record, check_input, differences, has_keys
from jspec.batch.survey import survey
from jspec.cli.batch import WITH_ERRORS, add_output_flags, check_distinct
from jspec.cli.flags import Parser, run_command
from jspec.convert.store import store_errors
from jspec.data.columns import Columns
from jspec.data.files import is_kept_by_a_job, list_files, locate
from jspec.data.source import InputOptions, open_source
from jspec.utils.errors import JspecError, SetupError


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _merge(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec merge", __doc__)
    parser.add_argument("shards", nargs="+", help="their outputs, or a folder or pattern of them")
    parser.add_argument("--input", required=True, metavar="FILE", help="that the shards were given")
    parser.add_argument("--output", required=True, metavar="FILE", help=".jsonl, .csv or .parquet")
    add_output_flags(parser.add_argument)
    parser.add_fields("the input", InputOptions, skip=field_names(Columns))
    return parser


def _merge(flags: dict[str, Any]) -> int:
    target = flags["output"]
    for name in flags["input"], *flags["shards"]:
        check_distinct(name, target)
    with contextlib.ExitStack() as stack:
        results = stack.enter_context(tempfile.TemporaryFile())
        records = {name: _gather(name, results) for name in _expand(flags["shards"])}
        job = _whole_job(records)
        source = stack.enter_context(open_source(flags["input"], InputOptions.among(job | flags)))
        for name, record in records.items():
            check_input(name, record, source)
        output = stack.enter_context(contextlib.closing(_kept(target)))
        if output.open(overwrite="overwrite" in flags) is not None:
            raise SetupError(f"{target} exists. {AFRESH}")
        book = Book(source, survey(source), output, flags | job)
        ledger = book.ledger
        ledger.read("the shards", results, by_number=not all(map(has_keys, records.values())))
        if ledger.left:
            raise SetupError(
                f"The shards have no answer to {ledger.left:,} of the {ledger.total:,} rows of "
                f"{source.name}. Run each of them on it to the end."
            )
        output.begin(job | {"output_format": output.format})
        book.publish(results)
    print(f"jspec: merged {ledger.total:,} rows, {ledger.failed:,} with an error.", file=sys.stderr)
    return WITH_ERRORS * bool(ledger.failed)


def _expand(given: list[str]) -> list[str]:
    names = []
    for name in given:
        if not is_kept_by_a_job(name.rstrip("/")):
            with store_errors(f"Cannot read {name}", "Check its name.", JspecError):
                paths, (system, _) = list_files(name), locate(name)
            names += [system.unstrip_protocol(p) if "://" in name else p for p in paths or ()]
            names += [name] * (paths is None)
    if not names:
        raise SetupError("No shard's output is named. Name what each was given as --output.")
    return list(dict.fromkeys(names))


def _kept(name: str) -> Kept:
    if not isinstance(output := open_output(name), Kept):
        raise SetupError(f"{name} is no file. Name one.")
    return output


def _gather(name: str, results: IO[bytes]) -> Record:
    """Adds a shard's results to `results`."""
    with contextlib.closing(_kept(name)) as shard:
        if (record := shard.stored_record()) is None:
            raise SetupError(f"{name} is not the output of a batch job. Leave it out.")
        shard.open(overwrite=False)
        (file := shard.read()).seek(0)
        shutil.copyfileobj(file, results)
    return record


def _whole_job(records: dict[str, Record]) -> Record:
    """Its record. Shards that were given no seed have each drawn their own."""
    counts = {record["shard"][1] for record in records.values()}
    indices = {record["shard"][0] for record in records.values()}
    if len(counts) > 1:
        raise SetupError("These are shards of several jobs. Name those of one.")
    if len(indices) < (count := counts.pop()):
        absent = next(index for index in range(count) if index not in indices)
        raise SetupError(f"Shard {absent}/{count} is missing. Run it to the end, and name it.")
    job: Record = {}
    for name, record in records.items():
        if differing := job and differences(record, job, unbound=("shard", "seed")):
            raise SetupError(f"{name} was made with another {differing[0]}. Leave it out.")
        job = {key: value for key, value in record.items() if not key.startswith("input_")} | job
    return {"seed": 0, **job, "format_version": FORMAT_VERSION, "shard": [0, 1]}
