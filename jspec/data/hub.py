"""Hugging Face data sets, on the Hub or in a folder."""

import os
import re
from typing import IO

from jspec.utils.errors import SetupError
from jspec.utils.extras import require

_ON_THE_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?")


def is_data_set(name: str) -> bool:
    """With a path after its name, a URL on the Hub is that of ordinary files."""
    return bool(_ON_THE_HUB.fullmatch(name)) or _is_saved(name)


def _is_saved(name: str) -> bool:
    """By `save_to_disk`."""
    marks = ["dataset_dict.json"], ["state.json", "dataset_info.json"]
    return any(all(os.path.isfile(f"{name}/{file}") for file in files) for files in marks)


def write_as_parquet(
    name: str, subset: str | None, split: str | None, limit: int | None, file: IO[bytes]
) -> None:
    """It is streamed, so a `limit` also limits what is downloaded."""
    require("datasets", "datasets", purpose="A Hugging Face data set")
    import datasets
    import pyarrow.parquet

    if _is_saved(name):
        data = datasets.load_from_disk(name)
        if subset or (split and not isinstance(data, dict)):
            raise SetupError(
                f"{name} has no such part. Drop --hf-{'subset' if subset else 'split'}."
            )
    else:
        path, revision = m.groups() if (m := _ON_THE_HUB.fullmatch(name)) else (name, None)
        data = datasets.load_dataset(path, subset, revision=revision, streaming=True)
    if isinstance(data, dict):
        if (split := split or (next(iter(data)) if len(data) == 1 else None)) not in data:
            raise SetupError(f"Choose a split of {name}: --hf-split {'|'.join(data)}.")
        data = data[split]
    if isinstance(data, datasets.Dataset):
        data = data.to_iterable_dataset()
    batches = (data if limit is None else data.take(limit)).with_format("arrow").iter(1024)
    if (first := next(batches, None)) is None:
        raise SetupError(f"{name} has no rows. Choose another --hf-split.")
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch.cast(first.schema))
