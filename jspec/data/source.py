"""The input, as a copy that can be read more than once and that nothing else writes."""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, Self

import fsspec

from jspec.api.config.options import at_least, check_fields, field_names, option
from jspec.convert.store import store_errors
from jspec.data import hub
from jspec.data.columns import Columns
from jspec.data.files import STREAM, format_of, list_files, locate, partition_of
from jspec.data.formats import READERS, read_parquet
from jspec.data.rows import Entries, Row
from jspec.utils.console import notice
from jspec.utils.errors import JspecError, SetupError

_MOST_NAMES = 64


@dataclass(frozen=True, kw_only=True)
class InputOptions(Columns):
    input_format: str | None = option(
        None, f"{', '.join(READERS)} (default: by the file's name, or jsonl for stdin)"
    )
    limit: int | None = option(None, "read only this many rows", at_least(1))
    hf_subset: str | None = option(None, "of a Hugging Face data set that has several")
    hf_split: str | None = option(None, "likewise")

    def __post_init__(self) -> None:
        if problems := list(check_fields(self)):
            raise SetupError(*problems)
        if self.input_format not in (None, *READERS):
            raise SetupError(f"input_format is {self.input_format!r}. Use {', '.join(READERS)}.")
        super().__post_init__()

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        return cls(**{name: given[name] for name in field_names(cls) & given.keys()})


@dataclass(frozen=True)
class Source:
    name: str
    format: str
    options: InputOptions
    descriptor: int
    files: Mapping[str, range]
    """Where each lies in the copy."""

    def digest(self) -> str:
        with self._open(range(os.fstat(self.descriptor).st_size)) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self) -> Generator[Row, None, None]:
        count = 0
        for name in self.files:
            left = None if self.options.limit is None else self.options.limit - count
            for entry in self._entries(name, left):
                count += 1
                yield Row(count, *entry, file=None if name == self.name else name)

    def _entries(self, name: str, most: int | None) -> Entries:
        """Rows of JSON need not have the same keys, so only the last shows that one is absent."""
        columns, seen = self.options, dict[str, None]()
        lacking, read = {*columns.named}, READERS[self.format]
        if self.format == "parquet" and name != self.name:
            read = functools.partial(read_parquet, partition=partition_of(self.name, name))
        with self._open(self.files[name]) as file:
            try:
                for entry in itertools.islice(read(file, columns), most):
                    if lacking:
                        lacking.intersection_update(columns.lacking(entry[1]))
                        seen |= dict.fromkeys(entry[1] if len(seen) < _MOST_NAMES else ())
                    yield entry
                if lacking and seen:
                    raise SetupError(columns.problem(seen) or "")
            except SetupError as error:
                raise SetupError(f"Cannot read {name}: {error}") from None
            except UnicodeDecodeError as error:
                near = error.object[max(error.start - 30, 0) : error.end + 10]
                raise SetupError(
                    f"{name} is not UTF-8 text, at {near!r}. Save it as that."
                ) from None

    def _open(self, extent: range) -> io.BufferedReader:
        return io.BufferedReader(_Extent(self.descriptor, extent), 2**16)


class _Extent(io.RawIOBase):
    """Part of a file, as a file. The copy is one file with no name, so a kill leaves nothing."""

    def __init__(self, descriptor: int, extent: range) -> None:
        self._descriptor, self._extent, self._position = descriptor, extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self._extent))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = self._extent[self._position : self._position + len(buffer)]
        data = os.pread(self._descriptor, len(wanted), wanted.start)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextlib.contextmanager
def open_source(name: str, options: InputOptions | None = None) -> Iterator[Source]:
    options, shown = options or InputOptions(), "standard input" if name == STREAM else name
    remedy = "Check its name, your access to it, and the room in TMPDIR."
    with contextlib.ExitStack() as stack:
        with store_errors(f"Cannot read {name}", remedy, JspecError):
            copy = stack.enter_context(tempfile.TemporaryFile())
            if hub.is_data_set(name) or options.hf_subset or options.hf_split:
                if options.input_format:
                    raise SetupError("A data set knows its own format. Drop --input-format.")
                hub.write_as_parquet(name, options.hf_subset, options.hf_split, options.limit, copy)
                format, files = "parquet", {name: range(copy.tell())}
            else:
                format, paths = _choose(name, options.input_format)
                files = {path or shown: _append(name, path, copy) for path in paths}
            copy.flush()
        yield Source(shown, format, options, copy.fileno(), files)


def _choose(name: str, format: str | None) -> tuple[str, list[str]]:
    """The format, and the paths to read. An empty path is the file that `name` is."""
    paths = list_files(name)
    if format or name == STREAM:
        return format or "jsonl", paths or [""]
    formats = sorted({*filter(None, map(format_of, paths or [name]))})
    if not formats:
        raise SetupError(
            f"Cannot tell the format of {name}. End its name in .jsonl, .csv, .parquet or .txt, or "
            f"add --input-format {'|'.join(READERS)}."
        )
    if len(formats) > 1:
        raise SetupError(
            f"{name} has files of {' and of '.join(formats)}. Name a pattern, such as '*.csv'."
        )
    if unknown := [path for path in paths or () if not format_of(path)]:
        notice(f"Files of no known format are left out: {len(unknown)}, such as {unknown[0]}.")
    return formats[0], [*filter(format_of, paths)] if paths else [""]


def _append(name: str, path: str, copy: IO[bytes]) -> range:
    start = copy.tell()
    with _opened(name, path) as given:
        shutil.copyfileobj(given, copy)
    return range(start, copy.tell())


def _opened(name: str, inner: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if name == STREAM:
        return contextlib.nullcontext(sys.stdin.buffer)
    system, path = locate(name)
    compression = fsspec.utils.infer_compression(path := inner or path)
    if "://" not in name and not compression:
        return open(path, "rb")  # It may be a pipe.
    return system.open(path, "rb", compression=compression)
