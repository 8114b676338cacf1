"""Where results go. Their lines of JSON are the only record of what is done.

Those lines are the output itself or, if that is a table, `OUTPUT.answers.jsonl`.
`OUTPUT.job.json` says which settings they came from.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from jspec.batch.record import AFRESH, Record
from jspec.convert.store import store_errors
from jspec.data.files import ANSWERS, PARTIAL, PARTS, RECORD, STREAM, locate
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.locks import lock

SAVE_SECONDS = 5.0
_TABLES = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_OTHER_FORMATS = ".arrow .feather .xlsx .xls .ods".split()


class Output:
    """A stream, which cannot be resumed."""

    def __init__(self, name: str) -> None:
        self.name, self.format = name, "jsonl"
        self._file: IO[bytes] | None = None
        self._open_files = contextlib.ExitStack()

    def open(self, *, overwrite: bool) -> Record | None:
        """The record of the results that are there and are to be kept, if there are any."""
        with self._errors():
            self._file = sys.stdout.buffer if self.name == STREAM else self._hold(self.name, "ab")
        return None

    def begin(self, record: Record) -> None:
        """Discards what is to be overwritten."""

    def write(self, results: list[dict[str, Any]]) -> None:
        """Call it after every step, with or without results."""
        assert self._file is not None
        with self._errors():
            self._file.write(b"".join(map(_encode, results)))
            self._file.flush()

    def save(self) -> None:
        """Make what has been written outlast this machine."""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it.
            self._open_files.close()

    def _hold(self, path: str, mode: str) -> IO[bytes]:
        return self._open_files.enter_context(open(path, mode))

    def _errors(self) -> contextlib.AbstractContextManager[None]:
        remedy = "Make room or check your access, then run the same command to go on."
        return store_errors(f"Cannot write {self.name}", remedy, JspecError)


class Kept(Output):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        with self._errors():
            self._system, self._target = locate(name)
        self._saved = time.monotonic()
        self._job: Record | None = None
        self._overwrite = False

    @property
    def answers(self) -> str:
        """The name of the file of results."""
        return self.name + ANSWERS * (self.format != "jsonl")

    @property
    def _path(self) -> str:
        return self._target + ANSWERS * (self.format != "jsonl")

    def open(self, *, overwrite: bool) -> Record | None:
        self._overwrite, system = overwrite, self._system
        with self._errors():
            stored = None if overwrite else self.stored_record()
            if stored and (system.exists(self._target) or system.exists(self._target + PARTS)):
                self.format = stored.get("output_format", "jsonl")  # Once, any name held that.
            else:
                self.format = _format_of(self.name)
            is_table = self.format != "jsonl" and system.isfile(self._target)
            if is_table and not overwrite and system.size(self._target):
                self._check_made(stored)
                if not self._exists():
                    raise SetupError(f"{self.name} has lost its {self.answers}. {AFRESH}")
            self._open()
            if not overwrite and self._has_results():
                self._job = self._check_made(self.stored_record())
        return self._job

    def stored_record(self) -> Record | None:
        with self._errors(), contextlib.suppress(FileNotFoundError, TypeError, ValueError):
            return dict(json.loads(self._system.cat_file(self._target + RECORD)))
        return None

    def begin(self, record: Record) -> None:
        with self._errors():
            if self._overwrite:
                self._discard()
            if record != self._job:
                self._record((json.dumps(record, indent=2) + "\n").encode())
        self._job = record

    def write(self, results: list[dict[str, Any]]) -> None:
        super().write(results)
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self.save()
            self._saved = time.monotonic()

    def read(self) -> IO[bytes]:
        """The whole lines that have been saved, in a file that stays open and as it is."""
        raise NotImplementedError

    def replace(self, results: Iterable[dict[str, Any]], *, complete: bool) -> None:
        """All at once: a kill leaves the old results or the new."""
        raise NotImplementedError

    def table(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A file that becomes the table once it is whole."""
        return self._replacing(self._target)

    def _check_made(self, record: Record | None) -> Record:
        if record is None:
            raise SetupError(
                f"{self.name} exists, and no {self.name}{RECORD} says what made it. {AFRESH}"
            )
        return record

    def _record(self, content: bytes) -> None:
        raise NotImplementedError

    def _open(self) -> None:
        raise NotImplementedError

    def _exists(self) -> bool:
        raise NotImplementedError

    def _has_results(self) -> bool:
        raise NotImplementedError

    def _replacing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        raise NotImplementedError

    def _discard(self) -> None:
        raise NotImplementedError


class _Local(Kept):
    def save(self) -> None:
        assert self._file is not None
        with self._errors():
            os.fsync(self._file)

    def read(self) -> IO[bytes]:
        """A last line that was cut off goes."""
        with self._errors():
            file = self._hold(self._path, "rb")
            size = sum(len(line) for line in file if line.endswith(b"\n"))
            if size < file.tell():
                os.truncate(self._path, size)
            return self._hold(self._path, "rb")

    def replace(self, results: Iterable[dict[str, Any]], *, complete: bool) -> None:
        with self._replacing(self._path) as file:
            file.writelines(map(_encode, results))
        with self._errors():
            self._open()  # The old file stays locked too.

    def _open(self) -> None:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._file = self._hold(self._path, "ab")
        lock(self._file.fileno(), f"Another job is writing {self.name}. Name another --output.")

    def _exists(self) -> bool:
        return os.path.exists(self._path)

    def _has_results(self) -> bool:
        return os.path.getsize(self._path) > 0

    def _record(self, content: bytes) -> None:
        with self._replacing(self._target + RECORD) as file:
            file.write(content)

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[IO[bytes]]:
        path = os.path.realpath(path)
        try:
            with self._errors(), open(path + PARTIAL, "wb") as file:
                if os.path.exists(path):
                    shutil.copymode(path, file.name)
                yield file
                file.flush()
                os.fsync(file)
                os.replace(file.name, path)
        finally:
            with contextlib.suppress(OSError):
                os.remove(path + PARTIAL)

    def _discard(self) -> None:
        if self._path != self._target and os.path.exists(self._target):
            os.remove(self._target)
        os.truncate(self._path, 0)


class _Stored(Kept):
    """An object cannot be appended to. So parts are uploaded, and joined when all are there."""

    def save(self) -> None:
        assert self._file is not None
        if self._file.tell():
            with self._errors():
                self._upload(self._file, self._new_part())
                self._file.seek(0)
                self._file.truncate()

    def read(self) -> IO[bytes]:
        with self._errors():
            copy = self._temporary()
            for path in self._objects(self._path):
                with self._system.open(path, "rb") as file:
                    copy.writelines(line.rstrip() + b"\n" for line in file)
            return copy

    def replace(self, results: Iterable[dict[str, Any]], *, complete: bool) -> None:
        """A kill may leave both, and the ledger then takes one result for each row."""
        path = self._path if complete else self._new_part()
        with self._replacing(path) as file:
            file.writelines(map(_encode, results))
        with self._errors():
            self._remove(each for each in self._objects(self._path) if each != path)

    def _open(self) -> None:
        self._file = self._temporary()

    def _exists(self) -> bool:
        return bool(self._objects(self._path))

    def _has_results(self) -> bool:
        return any(map(self._system.size, self._objects(self._path)))

    def _record(self, content: bytes) -> None:
        self._system.pipe_file(self._target + RECORD, content)

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[IO[bytes]]:
        with self._errors(), tempfile.NamedTemporaryFile(prefix="jspec-") as file:
            yield file
            self._upload(file, path)

    def _upload(self, file: IO[bytes], path: str) -> None:
        """From a whole file, since a stream that fails would commit what it has."""
        file.flush()
        if self.stored_record() != self._job:  # A store has no locks.
            raise SetupError(f"Another job has taken {self.name}. Name another --output.")
        self._system.put_file(file.name, path)

    def _temporary(self) -> IO[bytes]:
        return self._open_files.enter_context(tempfile.NamedTemporaryFile(prefix="jspec-"))

    def _new_part(self) -> str:
        return f"{self._path}{PARTS}/{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"

    def _objects(self, path: str) -> list[str]:
        return [path] * self._system.isfile(path) + sorted(self._system.find(f"{path}{PARTS}/"))

    def _discard(self) -> None:
        for path in dict.fromkeys([self._target, self._path]):
            self._remove(self._objects(path))

    def _remove(self, paths: Iterable[str]) -> None:
        for path in paths:  # One by one, since `rm` would take brackets for a pattern.
            self._system.rm_file(path)


def _encode(result: dict[str, Any]) -> bytes:
    line = json.dumps(result, ensure_ascii=False) + "\n"
    return line.encode(errors="backslashreplace")  # Which is JSON's escape too.


def _format_of(name: str) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _OTHER_FORMATS or fsspec.utils.infer_compression(name):
        raise SetupError(f"--output cannot be {suffix}. End its name in .jsonl, .csv or .parquet.")
    return _TABLES.get(suffix, "jsonl")


def open_output(name: str) -> Output:
    if "://" in name and not name.startswith("file://"):
        return _Stored(name)
    is_special = os.path.exists(name) and not os.path.isfile(name)
    return (
        Output(name)
        if name == STREAM or is_special or name.startswith("/dev/std")
        else _Local(name)
    )
