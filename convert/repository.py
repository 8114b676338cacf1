"""A model's files, in a folder or on the Hub. Small files come at once, weights on request."""

import contextlib
import copy
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from tqdm.auto import tqdm

from jspec.convert.errors import CheckpointError
from jspec.convert.tensor import Tensor

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "mask_embedding.pt"]
Token = str | bool | None
"""For the Hub. None is the user's usual one, and False is none."""


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path
    """Holds the configs and tokenizer, and whichever weights are on this machine."""
    commit: str | None = None
    """The Hub commit or store listing that `folder` mirrors. None for a user's folder."""
    download_dir: str | None = None
    absent: frozenset[str] = field(default=frozenset(), kw_only=True)
    """Files that it has on the Hub, if that is out of reach, and that the cache lacks."""
    token: Token = field(default=None, kw_only=True, repr=False, compare=False)
    replaced: Mapping[str, dict[str, Any]] = field(
        default_factory=dict, kw_only=True, compare=False
    )
    """What `read_json` gives in place of these files."""
    tensors: Mapping[str, Tensor] | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )
    """Its weights, if they are in memory and not in files."""

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The object in a small file, or None if there is no such file."""
        if file in self.replaced:
            return copy.deepcopy(self.replaced[file])
        path = self.folder / file
        if not path.is_file():
            if not file.endswith(".index.json"):  # The weights may be here in another format.
                self.require(file)
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(
                f"{path} is not valid JSON ({error}). Correct it, or download it again."
            ) from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object. Download it again.")
        return content

    def require(self, file: str) -> None:
        """Refuse to go on without a file that exists, and that cannot be downloaded."""
        if file in self.absent:
            raise CheckpointError(
                f"Cannot reach the Hub for {self.name}, and its {file} is not in the cache. Check "
                "the connection and HF_HUB_OFFLINE, or name a local folder."
            )

    def has(self, file: str) -> bool:
        """Whether `file` is on this machine."""
        return (self.folder / file).is_file()

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file at the top level, downloaded or not."""
        if self.commit is None:
            return {p.name: p.stat().st_size for p in self.folder.iterdir() if p.is_file()}
        with explain_hub_errors(self.name):
            entries = hub.list_repo_tree(self.name, revision=self.commit, token=self.token)
            return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def fetch(self, files: Sequence[str]) -> None:
        """Download those of `files` that are not on this machine, with a progress bar."""
        if missing := [file for file in files if not self.has(file)]:
            with explain_hub_errors(self.name):
                hub.snapshot_download(
                    self.name,
                    revision=self.commit,
                    cache_dir=self.download_dir,
                    allow_patterns=missing,
                    token=self.token,
                )


def open_folder_or_hub(
    name: str, revision: str | None, download_dir: str | None, token: Token = None
) -> Repository:
    """Find a folder, or else a Hub repository and download its configs and tokenizer."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return Repository(name, path)
    if path.is_file():
        raise CheckpointError(f"{name} is a file. Name the folder that holds config.json.")
    where: dict[str, Any] = {"revision": revision, "cache_dir": download_dir}
    files: list[str] = []
    with explain_hub_errors(name):
        try:
            snapshot = hub.snapshot_download(
                name,
                allow_patterns=SMALL_FILES,
                ignore_patterns=["*/*"],
                tqdm_class=_Silent,
                token=token,
                **where,
            )
        except hub_errors.IncompleteSnapshotError as error:  # What it lacks may never be needed.
            snapshot = error.snapshot_path
            files = [file.path for file in hub.get_cached_repo_tree(name, **where)]
    folder = Path(snapshot)
    absent = frozenset(file for file in files if not (folder / file).is_file())
    repository = Repository(name, folder, folder.name, download_dir, absent=absent, token=token)
    if repository.has("tokenizer_config.json"):  # transformers would do without these in silence.
        for file in "chat_template.jinja", "tokenizer.json":
            repository.require(file)
    return repository


class _Silent(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


@contextlib.contextmanager
def explain_hub_errors(name: str) -> Iterator[None]:
    """Turn whatever a call to the Hub raises into a cause and a remedy."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case hub_errors.HFValidationError():
            return f"There is no folder {name}. Name a folder, or a Hub repository as owner/name."
        case hub_errors.GatedRepoError():
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case hub_errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a repository that you can see on the Hub. "
                "Check the spelling. If it is private, run `hf auth login` or set HF_TOKEN."
            )
        case hub_errors.RevisionNotFoundError():
            return f"{name} has no such revision. Set `revision` to a branch, tag or commit of it."
        case hub_errors.HfHubHTTPError():
            return (
                f"The Hub answered {error.response.status_code} for {name}. Check the name and "
                "that your token (HF_TOKEN) may read it, try again later, or name a local folder."
            )
        case OSError(filename=str()):
            return f"Cannot store {name} ({error}). Make room, or set `download_dir` elsewhere."
    reason = str(error).partition("\n")[0].rstrip(".")
    return (
        f"Cannot reach the Hub for {name}, and it is not all in the cache ({reason}). "
        "Check the connection and HF_HUB_OFFLINE, or name a local folder."
    )
