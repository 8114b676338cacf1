"""Keeps compiled programs on disk, in JAX's persistent compilation cache."""

import contextlib
import os
import time
from pathlib import Path

import jax
from jax._src.compilation_cache import compress_executable, decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from jspec.utils.console import notice

_SKEW = 2  # Seconds by which a file's time may lag the clock.


def cache_folder() -> str:
    """Where compiled programs and tuned kernel sizes are kept: a path or a URL."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jspec" / "xla"
    return str(jax.config.values["jax_compilation_cache_dir"] or usual)


def use_disk_cache() -> None:
    """Turn on JAX's persistent compilation cache, in the user's folder if they chose one."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    drop_truncated_entries(folder := Path(cache_folder()))  # Object stores have none.
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        notice(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR.")
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX may have decided already that there is none.


def drop_truncated_entries(folder: Path) -> None:
    """JAX writes entries in place, and never replaces one that a killed process left unfinished.

    Only those written since the last check are read.
    """
    marker, began = folder / ".jspec-checked", time.time() - _SKEW
    if not os.access(folder, os.W_OK):
        return
    last = marker.stat().st_mtime if marker.exists() else 0
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):  # Other processes and users share the folder.
            if entry.stat().st_mtime >= last and _is_truncated(entry.read_bytes()):
                entry.unlink()
    with contextlib.suppress(OSError):
        marker.touch()
        os.utime(marker, (began, began))


def _is_truncated(entry: bytes) -> bool:
    if not compress_executable(b"").startswith(entry[:1]):
        return False  # From an environment that compresses with another library.
    try:
        decompress_executable(entry)
    except Exception:  # Each of those libraries has its own.
        return True
    return False
