"""Keeps what tuning found, in one JSON file for each kind of device and version of JAX."""

import contextlib
import json
import re
import uuid
from dataclasses import asdict, dataclass, field
from typing import Self

import fsspec
import jax

from jspec.pallas_kernels.tuning.search import Result

_VERSION = 1  # Raise it too when kernels change so much that old timings would mislead.


@dataclass
class Findings:
    results: dict[str, Result] = field(default_factory=dict)
    """By the name of the problem."""
    setups: list[str] = field(default_factory=list)
    """Those that have had their turn, whether or not it reached all their problems."""

    @property
    def winners(self) -> dict[str, str]:
        return {name: won for name, result in self.results.items() if (won := result.winner)}

    @property
    def kinds(self) -> set[str]:
        """Of kernel, that are known to run on this kind of device."""
        return {kind for result in self.results.values() for kind in result.kinds}

    def __or__(self, newer: "Findings") -> "Findings":
        return Findings(self.results | newer.results, sorted({*self.setups, *newer.setups}))

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Raises `ValueError` for anything but what `to_json` gives."""
        try:
            stored = json.loads(text)
            if stored["version"] != _VERSION:
                raise ValueError(f"it is of version {stored['version']}")
            results = {
                name: Result(
                    {candidate: float(s) for candidate, s in result["seconds"].items()},
                    dict(result["dropped"]),
                    list(map(str, result["kinds"])),
                )
                for name, result in stored["results"].items()
            }
            return cls(results, list(map(str, stored["setups"])))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"it is not in the expected form: {error!r}") from error


class Store:
    """`folder` is a path, or a URL that fsspec can open."""

    def __init__(self, folder: str, device_kind: str) -> None:
        device = re.sub(r"[^\w.]+", "-", device_kind)
        self.url = f"{folder.rstrip('/')}/tuning-v{_VERSION}/{device}-jax-{jax.__version__}.json"

    def read(self) -> Findings:
        """Raises `ValueError` if the file is damaged, and whatever its file system may raise."""
        system, path = fsspec.url_to_fs(self.url, use_listings_cache=False)
        return Findings.from_json(system.cat_file(path)) if system.exists(path) else Findings()

    def add(self, findings: Findings) -> None:
        """To what others have added meanwhile. A reader sees the old file, or the new one whole."""
        system, path = fsspec.url_to_fs(self.url, use_listings_cache=False)
        with contextlib.suppress(ValueError):  # A damaged file is replaced.
            findings = self.read() | findings
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
        system.pipe_file(draft := f"{path}.{uuid.uuid4().hex}", findings.to_json().encode())
        system.mv(draft, path)
