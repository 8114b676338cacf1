"""Lets a cell that makes an `LLM` run again.

While `llm = LLM(...)` runs a second time, the name still holds the first, which holds most of the
device. So the first is unloaded. It loads again if it is used after all.
"""

import weakref
from typing import NamedTuple

from jspec.engine.engine import Engine
from jspec.utils.shell import kernel_shell


class _Run(NamedTuple):
    number: int
    cell: str | None
    """Its id, which lasts through edits. Not every front end sends one."""
    code: str


_made: "weakref.WeakKeyDictionary[Engine, _Run]" = weakref.WeakKeyDictionary()


def remember(engine: Engine) -> None:
    if run := _current_run():
        _made[engine] = run


def unload_earlier_runs() -> None:
    if (now := _current_run()) is None:
        return
    for engine, then in list(_made.items()):
        same = then.cell == now.cell if then.cell and now.cell else then.code == now.code
        if same and then.number != now.number:
            engine.unload()


def _current_run() -> _Run | None:
    if (shell := kernel_shell()) is None:
        return None
    request = shell.get_parent()
    metadata = request.get("metadata", {})
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    code = request.get("content", {}).get("code")  # None in a widget's callback.
    return _Run(shell.execution_count, cell, code) if code else None
