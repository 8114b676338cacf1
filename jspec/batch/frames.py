"""A batch job on a table in memory."""

import contextlib
import functools
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from jspec.api.sampling_params import SamplingParams
from jspec.batch.answers import AnswerColumns
from jspec.batch.job import BatchJob
from jspec.batch.layouts import Plain
from jspec.batch.survey import survey_rows
from jspec.data.cells import plain
from jspec.data.columns import Columns, find, key_of
from jspec.data.rows import FIELDS, Row
from jspec.llm import LLM, engine_of
from jspec.protocol.dialect import Dialect
from jspec.protocol.responses import Json
from jspec.utils.console import logger, progress
from jspec.utils.errors import RequestError, SetupError, in_keywords
from jspec.utils.extras import require

Table = TypeVar("Table")


def generate_table(
    llm: LLM,
    table: Table,
    sampling_params: SamplingParams | None = None,
    *,
    prompt_template: str | None = None,
    prompt_column: str | None = None,
    id_column: str | None = None,
    json_columns: bool = False,
    column_prefix: str = "",
    system: str | None = None,
    raw: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    use_tqdm: bool = True,
) -> Table:
    """A copy of a pandas frame, an Arrow table or a dict of columns, with the answers beside it.

    The keywords are the flags of `jspec generate --input`, and the seed of `sampling_params` is
    the job's. A row that cannot run gets an `error`, and the others go on.

        generate_table(llm, reviews, prompt_template="Summarise this: {review}")
    """
    require("parquet", "pyarrow", purpose="A table")
    if not isinstance(sampling_params, SamplingParams | None):
        raise RequestError("sampling_params must be one SamplingParams.")
    if raw and system is not None:
        raise RequestError("system needs the chat template. Drop it, or drop raw.")
    engine, given = engine_of(llm), sampling_params
    settings = {f.name: getattr(given, f.name) for f in fields(given)} if given else {}
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbits(64)
    settings |= {"raw": raw, "json_columns": json_columns, "column_prefix": column_prefix}
    settings |= {"skip_tokenizer_init": engine.plan.text.tokenizer is None}
    settings |= {} if system is None else {"system": system}

    with in_keywords():
        columns = Columns(
            prompt_template=prompt_template, prompt_column=prompt_column, id_column=id_column
        )
        readers, extended = _adapt(table)
        rows = _rows(readers, columns)
        found = survey_rows(rows)
        named = {*map(key_of, readers)} & FIELDS if not columns.of_prompt else set()
        added = AnswerColumns(settings, named, readers)
        layout = Plain(engine.plan, settings, Dialect(chat_template, chat_template_kwargs or {}))

    results: list[Json] = [{}] * len(rows)
    job = BatchJob(engine, layout, found.repeats, show_progress=use_tqdm)
    with (
        progress("Generating", show=use_tqdm, total=len(rows), unit=" rows") as bar,
        contextlib.closing(job.run(iter(rows))) as steps,
    ):
        for finished in steps:
            for row, result in finished:
                results[row.number - 1] = result
            bar.update(len(finished))
    if errors := [result["error"] for result in results if "error" in result]:
        logger.warning("%d of the rows have an error. The first: %s", len(errors), errors[0])
    return extended(added.arrays(results))


_Readers = dict[str, Callable[[], Sequence[Any]]]


def _adapt(table: Any) -> tuple[_Readers, Callable[[dict[str, Any]], Any]]:
    """How to read each of its columns, and how to add Arrow's arrays. The rest is not touched."""
    import pyarrow

    pandas = sys.modules.get("pandas")
    if pandas and isinstance(table, pandas.DataFrame):
        names = list(table.columns)
        gaps = {pyarrow.int64(): pandas.Int64Dtype(), pyarrow.bool_(): pandas.BooleanDtype()}

        def read(name: Any) -> Any:
            return table[name].astype(object).where(table[name].notna(), None).tolist()

        def extended(arrays: dict[str, Any]) -> Any:
            added = pyarrow.table(arrays).to_pandas(types_mapper=gaps.get)
            return table.assign(**{name: added[name].array for name in added})

    elif isinstance(table, pyarrow.Table):
        names = table.column_names

        def read(name: Any) -> Any:
            return table[name].to_pylist()

        def extended(arrays: dict[str, Any]) -> Any:
            return functools.reduce(lambda t, pair: t.append_column(*pair), arrays.items(), table)

    elif isinstance(table, Mapping) and len({*map(len, table.values())}) == 1:
        names = list(table)

        def read(name: Any) -> Any:
            return table[name]

        def extended(arrays: dict[str, Any]) -> Any:
            return {**table, **{name: array.to_pylist() for name, array in arrays.items()}}

    else:
        raise SetupError(
            f"The table is a {type(table).__name__}. Give a pandas DataFrame, a pyarrow Table, or "
            "a dict of columns of one length."
        )
    if len(readers := {str(name): functools.partial(read, name) for name in names}) < len(names):
        raise SetupError("The table has two columns with one name. Rename one.")
    return dict(readers), extended


def _rows(readers: _Readers, columns: Columns) -> list[Row]:
    if problem := columns.problem(readers):
        raise SetupError(f"Cannot read the table: {problem}")
    wanted = {find(name, readers) for name in columns.named}
    wanted |= {name for name in readers if key_of(name) in FIELDS and not columns.of_prompt}
    names = [name for name in readers if name in wanted]
    values = zip(*(map(plain, readers[name]()) for name in names), strict=True)
    cells = (dict(zip(names, each, strict=True)) for each in values)
    return [Row(n, n, each, columns.read(each)) for n, each in enumerate(cells, 1)]
