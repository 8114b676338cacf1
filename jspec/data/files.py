"""The files that a name stands for, on disk or in an object store."""

import fnmatch
import glob
import itertools
import os
import re
import urllib.parse
from pathlib import PurePosixPath
from typing import Any

import fsspec

from jspec.utils.errors import SetupError

STREAM = "-"
RECORD, ANSWERS, PARTS, PARTIAL = ".job.json", ".answers.jsonl", ".parts", ".partial"
"""What a job adds to its output's name, for the files that it keeps beside it."""
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".txt", ".text"], "text"),
}


def locate(name: str) -> tuple[Any, str]:
    """The file system that holds it, and its path there."""
    if "://" not in name:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(name))
    return fsspec.url_to_fs(name, use_listings_cache=False)


def format_of(name: str) -> str | None:
    path = PurePosixPath(name)
    packed = fsspec.utils.infer_compression(name)
    return _SUFFIXES.get((PurePosixPath(path.stem) if packed else path).suffix.lower())


def is_kept_by_a_job(path: str) -> bool:
    return path.endswith((RECORD, ANSWERS, PARTS, PARTIAL)) or f"{PARTS}/" in path


def list_files(name: str) -> list[str] | None:
    """The paths in a folder or under a pattern, with part-2 before part-10. None for one file."""
    system, path = locate(name)
    if name == STREAM or system.isfile(path):
        return None
    if system.isdir(path):
        inner = {found: found[len(path) :] for found in system.find(path)}
        # Such as .DS_Store, and the _SUCCESS that Spark leaves.
        paths = [found for found, rest in inner.items() if not re.search(r"(^|/)[._]", rest)]
    elif glob.has_magic(path):
        found = system.glob(path, detail=True)
        paths = [each for each, entry in found.items() if entry["type"] != "directory"]
    else:
        return None
    if not (paths := [each for each in paths if not is_kept_by_a_job(each)]):
        raise SetupError(f"There is no file in {name}. Check its name.")
    return sorted(paths, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each))


def partition_of(name: str, path: str) -> dict[str, str | None]:
    """The columns that Spark and Arrow keep in folders' names, such as lang=en, within `name`."""
    pairs = itertools.zip_longest(path.split("/")[:-1], locate(name)[1].split("/"))
    folders = (own.partition("=") for own, given in pairs if own and own != given)
    return {
        urllib.parse.unquote(key): None if value == _NO_VALUE else urllib.parse.unquote(value)
        for key, equals, value in folders
        if key and equals
    }


def holds(name: str, file: str) -> bool:
    """Whether reading `name` would read `file`, now or once it is written."""
    (system, path), (other_system, other) = locate(name), locate(file)
    if STREAM in (name, file) or system.protocol != other_system.protocol:
        return False
    if os.path.isfile(path) and os.path.isfile(other):
        return os.path.samefile(path, other)
    is_as_deep = "**" in path or path.count("/") == other.count("/")
    is_inside = f"{other}/".startswith(f"{path.rstrip('/')}/")
    return is_inside or (is_as_deep and fnmatch.fnmatchcase(other, path.replace("**/", "*")))
