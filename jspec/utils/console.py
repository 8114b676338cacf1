"""What jspec says while it works. All of it goes to stderr."""

import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import std
from tqdm.auto import tqdm

from jspec.utils.shell import kernel_shell

LINE_SECONDS = 10
logger = logging.getLogger("jspec")


@functools.cache
def notice(message: str) -> None:
    """Warn once per process."""
    logger.warning(message)


def progress(description: str, *, show: bool = True, **options: Any) -> "std.tqdm[Any]":
    """A bar that clears itself when done, or lines for a log. TQDM_DISABLE=1 hides either."""
    if not show or os.environ.get("TQDM_DISABLE"):  # Its bar for notebooks does not look there.
        options["disable"] = True
    if sys.stderr.isatty() or kernel_shell():
        return tqdm(desc=description, leave=False, dynamic_ncols=True, **options)
    count = "{n_fmt}{unit}" if options.get("total") is None else "{n_fmt} of {total_fmt}{unit}"
    left = "" if options.get("total") is None else ", {remaining} left"
    line = f"{{desc}}: {count}, {{rate_noinv_fmt}}{left}{{postfix}}"
    usual: dict[str, Any] = {"bar_format": line, "miniters": 1, "mininterval": LINE_SECONDS}
    return _Lines(desc=description, leave=False, **usual | options)


class _Lines(std.tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # Otherwise it is being cleared.
            print(self if self.n > self.initial else self.desc, file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def memory_table(parts: Mapping[str, int], available: int) -> str:
    rows = {**parts, "total": sum(parts.values()), "available": available}
    return "\n".join(f"  {name:<16}{format_bytes(size):>12}" for name, size in rows.items())


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table: names to the left, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
