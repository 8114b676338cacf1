"""The notebooks as they are stored: their first cell, and their outputs."""

import re
import sys
from pathlib import Path

import nbformat
import pytest

PATHS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize(
    ("plugin", "extras", "upgraded"),
    [
        ("none", "notebook", "idle"),
        ("jax_cuda12_plugin", "notebook,cuda12", "loaded"),
        ("jax_cuda13_plugin", "notebook,cuda", "idle"),
        ("libtpu", "notebook,tpu", "loaded"),
    ],
)
def test_the_first_cell_upgrades_the_plugin_and_says_when_to_restart(
    plugin, extras, upgraded, tmp_path, monkeypatch
):
    [cell] = {nbformat.read(path, 4).cells[1].source for path in PATHS}
    asked = []

    def install(name, version):
        (folder := tmp_path / f"{name}.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "top_level.txt").write_text(name)

    def pip(requirement):
        asked.append(requirement)
        install(upgraded, 2)

    for name in "loaded", "idle":
        install(name, 1)
    (tmp_path / f"{plugin}.py").touch()
    for name in "jax_cuda12_plugin", "jax_cuda13_plugin", "libtpu":
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "loaded", sys)
    source = re.sub(r"%pip install -q (.*)", r"pip(f\1)", cell)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        if upgraded == "loaded":
            with pytest.raises(RuntimeError, match=r"Restart .* the new loaded\.$"):
                exec(source, {"pip": pip})
        exec(source, {"pip": pip})
    assert set(asked) == {f"..[{extras}]"}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_is_stored_with_the_outputs_of_one_whole_run(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    cells = [cell for cell in cells if "%pip" not in cell.source]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("text/html" in output.get("data", ()) for output in outputs)
    texts = str([o | {"data": o.get("data", {}) | {"image/png": ""}} for o in outputs])
    assert not re.search(r"traceback|widget-view|/(tmp|home|root|Users)/", texts)
