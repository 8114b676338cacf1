"""A model's folder in an object store, mirrored on this machine as its files are needed."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import huggingface_hub as hub
from tqdm.auto import tqdm

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import SMALL_FILES, Repository

_TRANSFERS = 8
_VERSION_KEYS = "size", "ETag", "etag", "generation", "mtime", "created"


@dataclass(frozen=True)
class StoredRepository(Repository):
    """Its `commit` is a digest of the listing, so a changed folder gets a new mirror."""

    listing: dict[str, int] = field(default_factory=dict, compare=False)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {file: size for file, size in self.listing.items() if "/" not in file}

    def read_range(self, file: str, start: int, end: int) -> bytes:
        with store_errors(f"Cannot read {self.name}"):
            system, root = fsspec.url_to_fs(self.name)
            return bytes(system.cat_file(f"{root}/{file}", start=start, end=end))

    def fetch(self, files: Sequence[str]) -> None:
        missing = [file for file in files if not self.has(file)]
        if absent := [file for file in missing if file not in self.listing]:
            raise CheckpointError(f"{self.name} lacks {absent[0]}. Upload the folder again.")
        with store_errors(f"Cannot read {self.name}"), ThreadPoolExecutor(_TRANSFERS) as pool:
            done = pool.map(self._download, missing)
            list(tqdm(done, "Downloading", len(missing), leave=False, delay=1))

    def _download(self, file: str) -> None:
        (system, root), path = fsspec.url_to_fs(self.name), self.folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            system.get_file(f"{root}/{file}", str(partial))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def open_stored(url: str, download_dir: str | None) -> StoredRepository:
    url = url.rstrip("/")
    listing = list_folder(url)
    if not listing:
        raise CheckpointError(f"There is nothing in {url}. Name the folder that holds config.json.")
    versions = {
        file: [str(info.get(key)) for key in _VERSION_KEYS] for file, info in listing.items()
    }
    digest = hashlib.sha256(json.dumps([url, versions], sort_keys=True).encode()).hexdigest()[:40]
    folder = Path(download_dir or hub.constants.HF_HUB_CACHE).expanduser() / "jspec-stores" / digest
    sizes = {file: info["size"] for file, info in listing.items()}
    repository = StoredRepository(url, folder, digest, download_dir, sizes)
    repository.fetch(
        [f for f in repository.sizes if any(fnmatch.fnmatch(f, p) for p in SMALL_FILES)]
    )
    return repository


def list_folder(url: str) -> dict[str, dict[str, Any]]:
    """Each file by its path within the folder. An object's name could lead out of a mirror."""
    with store_errors(f"Cannot use {url}"):
        system, root = fsspec.url_to_fs(url.rstrip("/"), use_listings_cache=False)
        found = system.find(root, detail=True)
    files = {path.removeprefix(f"{root}/"): info for path, info in found.items()}
    return {
        file: info
        for file, info in files.items()
        if file and not file.endswith("/") and not {"..", "/"} & {*PurePosixPath(file).parts}
    }


@contextlib.contextmanager
def store_errors(
    failure: str,
    remedy: str = "Check the name, your access to it, and the room on this machine.",
    kind: type[Exception] = CheckpointError,
) -> Iterator[None]:
    """Each store's library has exceptions of its own. A missing one says what to install."""
    try:
        yield
    except (kind, BrokenPipeError):
        raise
    except Exception as error:
        raise kind(f"{failure} ({type(error).__name__}: {error}). {remedy}") from error
