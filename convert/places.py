"""Finds a model by its name: in a folder, on the Hub, or in an object store."""

from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository, Token, open_folder_or_hub
from jspec.convert.store import open_stored


def open_repository(
    name: str, revision: str | None, download_dir: str | None, token: Token = None
) -> Repository:
    """Its configs and tokenizer are then on this machine."""
    if "://" not in str(name):
        return open_folder_or_hub(name, revision, download_dir, token)
    if name.startswith(("http://", "https://")):
        raise CheckpointError(f"{name} is a web address. Name a Hub repository as owner/name.")
    return open_stored(name, download_dir)
