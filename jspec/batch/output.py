"""Where results go. The rows that are there are the only record of what is done.

Beside them, `OUTPUT.job.json` says which input and settings they came from.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from jspec.batch.layouts import read_outcome
from jspec.batch.record import AFRESH, Record
from jspec.convert.store import store_errors
from jspec.data.source import STREAM, locate
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.locks import lock

SAVE_SECONDS = 5.0
_OTHER_FORMATS = ".csv .tsv .parquet .pq .arrow .feather .xlsx .xls .ods".split()


class Output:
    """A stream, which cannot be resumed. Subclasses keep what they are given."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._file: IO[bytes] | None = None

    def open(self, *, overwrite: bool) -> Record | None:
        """The record of the rows that are there and are to be kept, if there are any."""
        with self._errors():
            self._file = sys.stdout.buffer if self.name == STREAM else open(self.name, "ab")  # noqa: SIM115
        return None

    def outcomes(self) -> Iterator[tuple[int, bool]]:
        """Each finished row's number, and whether it failed."""
        yield from ()

    def begin(self, record: Record) -> None:
        """Call it once the job can run. Until then, nothing is discarded."""

    def write(self, results: list[dict[str, Any]]) -> None:
        """Call it after every step, with or without results."""
        assert self._file is not None
        lines = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
        with self._errors():
            self._file.write(lines.encode(errors="backslashreplace"))  # Which is JSON's escape too.
            self._file.flush()

    def save(self, *, complete: bool) -> None:
        """Make what has been written outlast this machine."""

    def close(self) -> None:
        if self._file is not None and self.name != STREAM:
            with contextlib.suppress(OSError):  # `write` has reported it.
                self._file.close()

    def _errors(self) -> contextlib.AbstractContextManager[None]:
        remedy = "Make room or check your access, then run the same command to go on."
        return store_errors(f"Cannot write {self.name}", remedy, JspecError)


class _Kept(Output):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        with self._errors():
            self._system, self._path = locate(name)
        self._saved = time.monotonic()
        self._job: Record | None = None
        self._overwrite = False

    def open(self, *, overwrite: bool) -> Record | None:
        self._overwrite = overwrite
        with self._errors():
            if overwrite or not self._system.exists(f"{self._path}.job.json"):
                _check_name(self.name)
            self._open()
            if not overwrite and next(self._lines(), None) is not None:
                self._job = self._stored_record()
        return self._job

    def outcomes(self) -> Iterator[tuple[int, bool]]:
        with self._errors():
            for number, line in enumerate(self._whole_lines(), 1):
                try:
                    yield read_outcome(json.loads(line))
                except (AttributeError, KeyError, TypeError, ValueError) as error:
                    raise SetupError(
                        f"Line {number} of {self.name} is no result. Delete that line."
                    ) from error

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
            self.save(complete=False)
            self._saved = time.monotonic()

    def _stored_record(self) -> Record:
        try:
            return dict(json.loads(self._system.cat_file(f"{self._path}.job.json")))
        except (FileNotFoundError, TypeError, ValueError) as error:
            raise SetupError(
                f"{self.name} exists, and no {self.name}.job.json says what made it. {AFRESH}"
            ) from error

    def _record(self, content: bytes) -> None:
        self._system.pipe_file(f"{self._path}.job.json", content)

    def _whole_lines(self) -> Iterator[bytes]:
        return filter(bytes.strip, self._lines())

    def _open(self) -> None:
        raise NotImplementedError

    def _lines(self) -> Iterator[bytes]:
        raise NotImplementedError

    def _discard(self) -> None:
        raise NotImplementedError


class _Local(_Kept):
    def save(self, *, complete: bool) -> None:
        assert self._file is not None
        with self._errors():
            os.fsync(self._file)

    def _open(self) -> None:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._file = open(self._path, "ab")  # noqa: SIM115
        lock(self._file.fileno(), f"Another job is writing {self.name}. Name another --output.")

    def _record(self, content: bytes) -> None:
        with open(f"{self._path}.job.partial", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        os.replace(file.name, f"{self._path}.job.json")

    def _lines(self) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            yield from file

    def _whole_lines(self) -> Iterator[bytes]:
        """A last line that was cut off goes."""
        size = 0
        for line in self._lines():
            if not line.endswith(b"\n"):
                os.truncate(self._path, size)
            elif (size := size + len(line)) and line.strip():
                yield line

    def _discard(self) -> None:
        os.truncate(self._path, 0)


class _Stored(_Kept):
    """An object cannot be appended to. So parts are uploaded, and joined when all are there."""

    def save(self, *, complete: bool) -> None:
        with self._errors():
            self._upload(f"{self._path}.parts/{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl")
            if complete and ((parts := self._parts()) or not self._system.exists(self._path)):
                assert self._file is not None
                self._file.writelines(self._distinct())
                self._upload(self._path, even_if_empty=True)
                self._remove(parts)

    def _open(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="jspec-")  # noqa: SIM115

    def _upload(self, path: str, *, even_if_empty: bool = False) -> None:
        """From a whole file, since a stream that fails would commit what it has."""
        assert self._file is not None
        self._file.flush()
        if self._file.tell() or even_if_empty:
            if self._stored_record() != self._job:  # A store has no locks.
                raise SetupError(f"Another job has taken {self.name}. Name another --output.")
            self._system.put_file(self._file.name, path)
            self._file.seek(0)
            self._file.truncate()

    def _parts(self) -> list[str]:
        return sorted(self._system.find(f"{self._path}.parts/"))

    def _objects(self) -> list[str]:
        return [self._path] * self._system.isfile(self._path) + self._parts()

    def _lines(self) -> Iterator[bytes]:
        for path in self._objects():
            with self._system.open(path, "rb") as file:
                yield from file

    def _distinct(self) -> Iterator[bytes]:
        """A row is there twice if a job was ended while joining, or two ran at once."""
        seen = bytearray()
        for line in self._whole_lines():
            number, _ = read_outcome(json.loads(line))
            seen += bytes(max(number + 1 - len(seen), 0))
            if not seen[number]:
                seen[number] = 1
                yield line.rstrip() + b"\n"

    def _discard(self) -> None:
        self._remove(self._objects())

    def _remove(self, paths: list[str]) -> None:
        for path in paths:  # One by one, since `rm` would take brackets for a pattern.
            self._system.rm_file(path)


def _check_name(name: str) -> None:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _OTHER_FORMATS or fsspec.utils.infer_compression(name):
        raise SetupError(f"--output is plain JSON Lines, not {suffix}. End its name in .jsonl.")


def open_output(name: str) -> Output:
    if "://" in name and not name.startswith("file://"):
        return _Stored(name)
    is_special = os.path.exists(name) and not os.path.isfile(name)
    return (
        Output(name)
        if name == STREAM or is_special or name.startswith("/dev/std")
        else _Local(name)
    )
