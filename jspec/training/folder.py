"""The output folder: the drafter, and beside it what a killed run needs in order to resume."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jspec.convert.drafters.writing import write_drafter
from jspec.plan.identity import CHANGES
from jspec.utils.errors import SetupError
from jspec.utils.locks import lock

FORMAT_VERSION = 1


class RunRecord(NamedTuple):
    """What each stage's results depend on. They bind a later run once there are such results."""

    answers: dict[str, Any]
    training: dict[str, Any]


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self._own = path, path / "training"
        self.responses, self.checkpoints = self._own / "responses.jsonl", self._own / "checkpoints"
        self._record, self._lock = self._own / "run.json", self._own / "lock"
        self._partial = self._own / "partial"

    @classmethod
    @contextlib.contextmanager
    def claim(cls, path: Path, settings: RunRecord) -> Iterator[Self]:
        """Refuses a folder that is neither empty nor this same run's."""
        folder = cls(path)
        try:
            ours = {folder._own, folder._lock, folder._partial}
            if not folder._record.exists() and any(file not in ours for file in path.rglob("*")):
                raise SetupError(f"{path} has other files in it. Name a new or empty folder.")
            folder._own.mkdir(parents=True, exist_ok=True)
            with folder._lock.open("a") as file:
                lock(file.fileno(), f"Another `jspec train` is writing {path}. Wait for it.")
                if folder._record.exists():
                    folder._check(settings)
                folder._write(
                    folder._record, {"format_version": FORMAT_VERSION} | settings._asdict()
                )
                yield folder
        except OSError as error:
            raise SetupError(
                f"Cannot write in {path} ({error}). Make room and run this again, or name another."
            ) from error

    def publish(self, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        write_drafter(self._path, config, tensors, self._partial)

    def _check(self, settings: RunRecord) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            before = RunRecord(dict(record["answers"]), dict(record["training"]))
            known = record["format_version"] == FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            known = False
        if not known:
            raise SetupError(f"This jspec did not write {self._record}. Name another folder.")
        answered = self.responses.exists() and self.responses.stat().st_size > 0
        trained = (self._path / "config.json").exists() or any(
            step.name.isdecimal() for step in self.checkpoints.glob("*")
        )
        if changed := [
            CHANGES.get(key, f"{key} {old.get(key)}")
            for binds, old, new in zip(
                (answered or trained, trained), before, settings, strict=True
            )
            for key in new
            if binds and old.get(key, new[key]) != new[key]  # Earlier runs recorded fewer.
        ]:
            raise SetupError(
                f"{self._path} holds a run with other settings: {', '.join(changed)}. Give the "
                "same ones to resume it. Or name another folder: there, --data can be "
                f"{self.responses}, which reuses the answers."
            )

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        self._partial.write_text(json.dumps(content, indent=2) + "\n")
        self._partial.replace(path)
