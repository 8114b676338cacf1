"""What a user installs."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import jspec
from jspec.__main__ import main
from jspec.utils.extras import EXTRAS
from tests import tiny

ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
absent = "torch fastapi uvicorn pydantic matplotlib IPython pyarrow ray".split()
sys.modules.update(dict.fromkeys(absent))
import jspec
assert jspec.__file__.startswith(sys.argv[1])
[result] = jspec.LLM(sys.argv[2]).generate("abc", jspec.SamplingParams(temperature=0))
print(result.outputs[0].token_ids)
"""


def test_the_advice_names_the_extras_own_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {name: tuple(declared["optional-dependencies"][name]) for name in EXTRAS} == EXTRAS


def test_a_missing_extra_gives_the_command(monkeypatch, capsys):
    for name in "uvicorn", "matplotlib":
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["serve"]) == 2
    assert (
        "needs uvicorn. Install jspec's serve extra: pip install \"fastapi"
        in capsys.readouterr().err
    )
    with pytest.raises(jspec.SetupError, match=r'notebook extra: pip install .*"matplotlib'):
        jspec.Speculation().plot()


@pytest.mark.slow
def test_the_wheel_generates_outside_the_checkout_without_extras(target, oracle, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob(f"jspec-{jspec.__version__}-*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert (site / "jspec" / "py.typed").exists() and not (site / "tests").exists()

    command = [sys.executable, "-c", WITHOUT_EXTRAS, site, target]
    said = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": site})
    assert said.decode().strip() == str(oracle.greedy(tiny.tokenizer().encode("abc"), 16))


@pytest.mark.slow
def test_the_notebooks_install_cell_resolves():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "..[notebook]"]
    said = subprocess.check_output(command, cwd=ROOT / "notebooks", text=True)
    assert f"jspec-{jspec.__version__}" in said and "ipywidgets" in said
