"""A file of prompts, as a copy that can be read more than once and that nothing else writes."""

import contextlib
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from jspec.convert.store import store_errors
from jspec.data.formats import READERS
from jspec.data.rows import Row
from jspec.utils.errors import JspecError, SetupError

STREAM = "-"
_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".txt", ".text"], "text"),
}


@dataclass(frozen=True)
class Source:
    name: str
    format: str
    descriptor: int

    def digest(self) -> str:
        with self._rewound() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self) -> Generator[Row, None, None]:
        with self._rewound() as own:
            try:
                for number, (line, content) in enumerate(READERS[self.format](own), 1):
                    yield Row(number, line, content)
            except SetupError as error:
                raise SetupError(f"Cannot read {self.name}: {error}") from None
            except UnicodeDecodeError as error:
                near = error.object[max(error.start - 30, 0) : error.end + 10]
                raise SetupError(
                    f"{self.name} is not UTF-8 text, at {near!r}. Save it as that."
                ) from None

    def _rewound(self) -> io.BufferedReader:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return open(self.descriptor, "rb", closefd=False)


@contextlib.contextmanager
def open_source(name: str, format: str | None = None) -> Iterator[Source]:
    compression = fsspec.utils.infer_compression(name)
    path = PurePosixPath(PurePosixPath(name).stem if compression else name)
    format = format or ("jsonl" if name == STREAM else _SUFFIXES.get(path.suffix.lower()))
    if format is None:
        raise SetupError(
            f"Cannot tell the format of {name}. End its name in .jsonl, .csv, .parquet or .txt, or "
            f"add --input-format {'|'.join(READERS)}."
        )
    remedy = "Check its name, your access to it, and the room in TMPDIR."
    with contextlib.ExitStack() as stack:
        with store_errors(f"Cannot read {name}", remedy, JspecError):
            copy = stack.enter_context(tempfile.TemporaryFile())
            with _opened(name, compression) as given:
                shutil.copyfileobj(given, copy)
            copy.flush()
        yield Source("standard input" if name == STREAM else name, format, copy.fileno())


def locate(name: str) -> tuple[Any, str]:
    """The file system that holds it, and its path there."""
    if "://" not in name:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(name))
    return fsspec.url_to_fs(name, use_listings_cache=False)


def _opened(name: str, compression: str | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    if name == STREAM:
        return contextlib.nullcontext(sys.stdin.buffer)
    system, path = locate(name)
    if "://" not in name and not compression:
        return open(path, "rb")  # It may be a pipe.
    return system.open(path, "rb", compression=compression)
