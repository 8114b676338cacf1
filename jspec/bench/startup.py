"""The time from starting a process to its first token."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jspec.bench.backends import PINNED, PLAIN, SPECULATIVE, TRANSFORMERS, Entry
from jspec.utils.console import progress
from jspec.utils.errors import JspecError

ROOT = Path(__file__).parents[2]
"""The folder that holds the packages, whether or not they are installed."""


def time_starts(entries: list[Entry], prompt: list[int], has_tokenizer: bool) -> dict[str, Any]:
    """jspec starts with an empty compile cache, then with what that start left in it."""
    arguments = {entry.name: entry.make.args for entry in entries}
    ours = next(name for name in (SPECULATIVE, PINNED, PLAIN) if name in arguments)
    starts: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as cache, progress("Starting afresh", total=2) as bar:
        starts[ours] = {
            turn: _start("jspec", cache, prompt, *arguments[ours]) for turn in ("first", "second")
        }
        bar.update()
        if TRANSFORMERS in arguments:  # It compiles nothing, and jspec has just read its files.
            setup = *arguments[TRANSFORMERS][:3], has_tokenizer
            starts[TRANSFORMERS] = {"second": _start("transformers", cache, prompt, *setup)}
    return starts


def environment(**variables: str) -> dict[str, str]:
    """For a new process that has to import this same jspec."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def _start(engine: str, cache: str, *arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("first_token.py")), engine]
    variables = environment(JAX_COMPILATION_CACHE_DIR=cache)
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile("w+") as log:
        pickle.dump(arguments, given)
        given.seek(0)
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=log, env=variables, text=True
        ) as process:
            line = next((line for line in process.stdout or () if line.startswith("{")), None)
            seconds = time.perf_counter() - began
        if line is None:
            log.seek(0)
            raise JspecError(f"{engine} gave no token in a fresh process: {log.read()[-500:]}")
    return {"seconds": seconds, **json.loads(line)}
