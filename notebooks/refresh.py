"""Runs notebooks, and stores their outputs: `python notebooks/refresh.py [NOTEBOOK...]`.

It needs nbclient. Some outputs are timings, so leave the machine otherwise idle.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

_WIDGET = "application/vnd.jupyter.widget-view+json"  # Stored, it shows nothing.


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    cells = notebook.cells
    notebook.cells = [cell for cell in cells if "%pip" not in cell.source]  # All is installed.
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, folder, record_timing=False, coalesce_streams=True)
    for cell in (cell for cell in notebook.cells if "outputs" in cell):
        cell.outputs = [out for out in cell.outputs if _WIDGET not in out.get("data", ())]
    notebook.cells = cells
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    # Paths in the scratch folder are shown as they would be from the notebook's own.
    path.write_text(nbformat.writes(notebook).replace(f"{folder}/", "") + "\n", "utf-8")


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"  # A stored progress bar shows nothing.
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(Path(name))
