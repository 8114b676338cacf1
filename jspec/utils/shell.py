"""Tells a notebook from a script."""

import sys
from typing import Any


def kernel_shell() -> Any:
    """IPython's, if this is a notebook."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None
