"""A batch job on a table in memory."""

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from jspec.api.sampling_params import SamplingParams
from jspec.batch.answers import AnswerColumns
from jspec.batch.job import BatchJob
from jspec.batch.layouts import Choices, Plain
from jspec.batch.survey import refuse_misplaced, survey_rows
from jspec.data.columns import Columns, key_of
from jspec.data.memory import open_frame
from jspec.engine.choices import check_choices
from jspec.llm import LLM, engine_of
from jspec.loader.tokenizer import read_template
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
    choices: Iterable[str] | None = None,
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
    if choices is not None and sampling_params is not None:
        raise RequestError("Choices are scored, and not sampled. Drop sampling_params.")
    if raw and system is not None:
        raise RequestError("system needs the chat template. Drop it, or drop raw.")
    engine, given = engine_of(llm), sampling_params
    settings = {f.name: getattr(given, f.name) for f in fields(given)} if given else {}
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbits(64)
    settings |= {"raw": raw, "json_columns": json_columns, "column_prefix": column_prefix}
    settings |= {"skip_tokenizer_init": engine.plan.text.tokenizer is None}
    settings |= {} if system is None else {"system": system}
    settings |= {} if choices is None else {"choices": check_choices(choices)}

    with in_keywords():
        columns = Columns(
            prompt_template=prompt_template, prompt_column=prompt_column, id_column=id_column
        )
        if (frame := open_frame(table)) is None:
            raise SetupError(
                f"The table is a {type(table).__name__}. Give a pandas DataFrame, a pyarrow Table "
                "or a dict of columns."
            )
        found = survey_rows(rows := frame.rows(columns))
        named = set() if columns.of_prompt else {*map(key_of, frame.names)}
        refuse_misplaced("The table", named)
        added = AnswerColumns(settings, named, frame.names)
        dialect = Dialect(
            chat_template and read_template(chat_template), chat_template_kwargs or {}
        )
    layout = (Plain if choices is None else Choices)(engine.plan, settings, dialect)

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
    return frame.extended(added.arrays(results))
