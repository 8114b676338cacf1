"""What a user installs."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jspec
from jspec.__main__ import main
from jspec.utils.extras import EXTRAS
from tests import tiny

ROOT = Path(__file__).parents[1]
OWN_FILES = "convert", "pallas_kernels", "sharding"
SCRIPT = """
import sys
absent = "torch fastapi uvicorn pydantic matplotlib IPython pyarrow ray".split()
sys.modules.update(dict.fromkeys(absent))
import convert, jspec, pallas_kernels, sharding
_, root, model, way = sys.argv
assert convert.MINE and pallas_kernels.MINE and sharding.MINE and jspec.__file__.startswith(root)
print(jspec.dry_run(model))
if way == "wheel":
    [result] = jspec.LLM(model).generate("abc", jspec.SamplingParams(temperature=0))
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


def install(way, folder):
    """Gives the paths that Python would then search."""
    if way == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    source = ["-e", ROOT] if way == "editable" else [f"git+{ROOT.as_uri()}"]
    if way in ("wheel", "sdist"):
        build = [sys.executable, "-m", "hatchling", "build", "-t", way, "-d", folder]
        subprocess.run(build, cwd=ROOT, check=True)
        source = list(folder.glob(f"jspec-{jspec.__version__}*"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", site := folder / "site", *source], check=True)
    assert not {"tests", *OWN_FILES} & {path.name for path in site.iterdir()}
    return [str(site), *(path.read_text().strip() for path in site.glob("*.pth"))]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "sdist", "editable", "git"])
def test_it_works_without_extras_beside_a_users_files_of_the_same_names(
    target, oracle, tmp_path, way
):
    """The other ways install the same files, so only the wheel goes on to generate."""
    paths = install(way, tmp_path / "build")
    for name in OWN_FILES:
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", paths[-1], target, way]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    said = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    expected = oracle.greedy(tiny.tokenizer().encode("abc"), 16)
    assert "target weights" in said and (way != "wheel" or str(expected) in said)

    def sources(root):
        walk = os.walk(Path(root, "jspec"), followlinks=True)
        files = (Path(folder, name) for folder, _, names in walk for name in names)
        return {path.relative_to(root) for path in files if path.suffix in (".py", ".typed")}

    assert way == "git" or sources(paths[-1]) == sources(ROOT)  # Git has only what is committed.


@pytest.mark.slow
def test_the_notebooks_install_cell_resolves():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "..[notebook]"]
    said = subprocess.check_output(command, cwd=ROOT / "notebooks", text=True)
    assert f"jspec-{jspec.__version__}" in said and "ipywidgets" in said
