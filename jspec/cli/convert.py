"""Write a model as an Orbax checkpoint, in a folder that every command takes as a model."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec

from jspec.cli.flags import Parser, run_command
from jspec.convert import Checkpoint, open_repository
from jspec.convert.orbax import MANIFEST, UNFINISHED, small_files, stored_bytes, write_converted
from jspec.convert.store import list_folder, store_errors
from jspec.loader.hf import keep_torch_out
from jspec.loader.model import check_checkpoint
from jspec.utils.console import format_bytes, progress
from jspec.utils.errors import SetupError
from jspec.utils.locks import lock
from jspec.utils.problems import as_setup_error

_SUFFIX = ".jspec-partial"
_INDEX_BYTES = 2**12  # A generous allowance for each tensor's metadata.


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _convert(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec convert", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a Hub repository or a folder")
    parser.add_argument("output", metavar="OUTPUT", help="a new or empty folder, or its URL")
    parser.add_argument("--revision", metavar="TEXT", help="a branch, tag or commit on the Hub")
    parser.add_argument("--download-dir", metavar="TEXT", help="default: Hugging Face's cache")
    parser.add_argument(
        "--load-format",
        choices=("auto", "safetensors", "pt"),
        default="auto",
        help="which of the model's weight files to read",
    )
    return parser


def _convert(flags: dict[str, Any]) -> int:
    name = flags["output"]
    if "://" in name:
        with as_setup_error(), tempfile.TemporaryDirectory(prefix="jspec-") as scratch:
            _check_store(name)
            written = _write(flags, Path(scratch) / "model")
            _upload(Path(scratch) / "model", name)
    else:
        written = _write(flags, name := Path(os.path.realpath(os.path.expanduser(name))))
    print(f"Wrote {written}, to {name}", file=sys.stderr)
    return 0


def _write(flags: dict[str, Any], output: Path) -> str:
    try:
        _check_output(output)
        with as_setup_error():
            repository = open_repository(
                flags["model"], flags.get("revision"), flags.get("download_dir")
            )
            checkpoint = check_checkpoint(repository, flags["load_format"])
            total = stored_bytes(checkpoint.tensors)
            with _staged(output, repository.folder) as folder:
                _check_room(checkpoint, folder)  # Only now, as a leftover may have taken the room.
                checkpoint.fetch()
                with progress("Converting", total=total, unit="B", unit_scale=True) as bar:
                    write_converted(repository, checkpoint.tensors, folder, bar.update)
    except OSError as error:
        raise SetupError(
            f"Cannot write {output} ({error}). Make room, or name a folder elsewhere."
        ) from error
    return f"{len(checkpoint.tensors):,} tensors, {format_bytes(total)}"


def _check_store(url: str) -> None:
    """It must be empty, or hold an upload that was cut off."""
    if files := list_folder(url):
        with store_errors(f"Cannot use {url}"):
            system, root = fsspec.url_to_fs(url.rstrip("/"))
            ours = MANIFEST in files and system.cat_file(f"{root}/{MANIFEST}") == UNFINISHED
        if not ours:
            raise SetupError(f"{url} is not empty. Name a new folder, or remove it.")


def _upload(folder: Path, url: str) -> None:
    """As on a disk, the manifest says "unfinished" until everything else is there."""
    files = [path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST]
    with store_errors(f"Cannot use {url}"):
        system, root = fsspec.url_to_fs(url.rstrip("/"))
        system.pipe_file(f"{root}/{MANIFEST}", UNFINISHED)
        for path in progress("Uploading", iterable=[*files, folder / MANIFEST]):
            system.put_file(str(path), f"{root}/{path.relative_to(folder).as_posix()}")


def _check_output(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise SetupError(
            f"{output} already exists, and is not an empty folder. Name a new one, or remove it."
        )
    if os.path.ismount(output) or output == Path.cwd():
        raise SetupError(
            f"{output} is a mount point or the current folder, so the finished checkpoint cannot "
            "be renamed to it. Name a new folder inside it."
        )


def _check_room(checkpoint: Checkpoint, folder: Path) -> None:
    repository = checkpoint.repository
    needed = stored_bytes(checkpoint.tensors) + _INDEX_BYTES * len(checkpoint.tensors)
    needed += sum(path.stat().st_size for path in small_files(repository))
    download = 0
    if repository.folder.stat().st_dev == folder.stat().st_dev:
        absent = (file for file in checkpoint.files if not repository.has(file))
        download = sum(repository.sizes.get(file, 0) for file in absent)
    if (free := shutil.disk_usage(folder).free) < needed + download:
        also = f" and the download {format_bytes(download)}" if download else ""
        raise SetupError(
            f"The converted checkpoint needs {format_bytes(needed)}{also}, but {folder.parent} has "
            f"{format_bytes(free)} free. Make room, or name a folder on another disk."
        )


@contextlib.contextmanager
def _staged(output: Path, source: Path) -> Iterator[Path]:
    """An empty sibling of `output`, which takes its name if the block succeeds, and else goes."""
    folder = output.with_name(output.name + _SUFFIX)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        # The manifest is written first and removed last, so it marks a leftover as ours.
        ours = (folder / MANIFEST).is_file() or not any(folder.iterdir())
        if not ours or folder.is_symlink() or source.resolve().is_relative_to(folder):
            raise SetupError(f"{folder} is in the way of the conversion. Move or rename it.")
        _empty(folder)
        try:
            yield folder
            folder.rename(output)  # Fails, and loses nothing, if files have appeared there.
        except BaseException:
            with contextlib.suppress(OSError):  # The next run clears what is left.
                _empty(folder)
                folder.rmdir()
            raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        refusal = (
            f"Another `jspec convert` is writing {folder}. Wait for it, or name another folder."
        )
        lock(descriptor, refusal)
        yield
    finally:
        os.close(descriptor)


def _empty(folder: Path) -> None:
    for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(main())
