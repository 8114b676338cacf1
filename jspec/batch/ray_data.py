"""Batch jobs on a Ray cluster: `dataset.map_batches(TableWorker, ...)`."""

import inspect
import os
from typing import Any

from jspec.api.sampling_params import SamplingParams
from jspec.batch.frames import Table, generate_table
from jspec.llm import LLM
from jspec.utils.errors import SetupError

_PARAMETERS = inspect.signature(generate_table).parameters.values()
_KEYWORDS = {each.name for each in _PARAMETERS if each.kind is each.KEYWORD_ONLY}


class TableWorker:
    """Holds one engine, and calls `generate_table` on each batch that Ray Data hands it.

    The keywords are those of `generate_table` and of `LLM`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> None:
        self._params = sampling_params
        self._options = {key: options.pop(key) for key in _KEYWORDS & options.keys()}
        self._options.setdefault("use_tqdm", False)
        params = sampling_params or SamplingParams()
        if params.seed is not None and params.temperature and not self._options.get("id_column"):
            raise SetupError(
                "A seed needs id_column here, since a worker cannot know a row's number. "
                "Name that column, or leave the seed out."
            )
        # Ray has given this worker its devices, so it must not look for others.
        self._llm = LLM(model, **{"distributed_executor_backend": "mp", **options})

    def __call__(self, batch: Table) -> Table:
        return generate_table(self._llm, batch, self._params, **self._options)
