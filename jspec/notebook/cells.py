"""Lets a cell that makes an `LLM` run again.

While `llm = LLM(...)` runs a second time, the name still holds the first, which holds most of the
device. So the first is unloaded. It loads again if it is used after all.
"""

import sys
import weakref
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jspec.engine.engine import Engine


class _Run(NamedTuple):
    count: int
    cell: str | None
    """Its id, which lasts through edits. Not every front end sends one."""
    code: str | None


_made: "weakref.WeakKeyDictionary[Engine, _Run]" = weakref.WeakKeyDictionary()


def remember(engine: "Engine") -> None:
    if run := _current_run():
        _made[engine] = run


def unload_earlier_runs() -> None:
    if (now := _current_run()) is None:
        return
    for engine, then in list(_made.items()):
        if then.count != now.count and (then.code == now.code or then.cell == now.cell is not None):
            engine.unload()


def _current_run() -> _Run | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return None
    request = shell.get_parent()
    metadata = request.get("metadata", {})
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return _Run(shell.execution_count, cell, request.get("content", {}).get("code"))
