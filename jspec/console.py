"""What jspec says while it works. All of it goes to stderr."""

import functools
import logging
from typing import Any

from tqdm.auto import tqdm

logger = logging.getLogger("jspec")


@functools.cache
def notice(message: str) -> None:
    """Warn once per process."""
    logger.warning(message)


def progress(description: str, *, show: bool = True, **options: Any) -> "tqdm[Any]":
    """A bar that clears itself when done. TQDM_DISABLE=1 hides every one."""
    if not show:
        options["disable"] = True
    return tqdm(desc=description, leave=False, dynamic_ncols=True, **options)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
