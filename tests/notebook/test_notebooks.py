"""The notebooks, unchanged and in a real kernel, where their Hub names find tiny checkpoints."""

import os
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# For each: text that its tables and results must show, and how many pictures it has.
SHOWN = {
    "1-first-steps": (["drafter weights", "drafts accepted", "finished: "], 1),
    "2-choosing-a-drafter": (["speed-up", "suffix", "(best)"], 1),
    "3-exactness": (["Once upon a time", "drafts accepted"], 1),
    "4-your-own-drafter": (["x3 =", "wolves", "drafts accepted"], 1),
    "5-sharding-and-planning": (["on each of 6 devices", "on each of 16 devices"], 0),
    "6-trees": (["drafts accepted", "└─", "✓"], 0),
    "7-grpo": (["drafts accepted"], 1),
}
IMPORT = "(?m)^(import|from) jspec"
QUICK = "import sys; sys.modules['torch'] = None; from tests import quick; quick.simplify()"


@pytest.fixture
def run(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("TQDM_DISABLE")

    return lambda notebook: nbclient.execute(notebook, str(tmp_path), kernel_name="python3")


@pytest.mark.parametrize(
    "path", [tiny.extended(p) if p.stem == "7-grpo" else p for p in NOTEBOOKS], ids=lambda p: p.stem
)
def test_it_runs_from_top_to_bottom(run, hub, path):
    """All but its install cell, which test_stored.py runs. The first is as shipped."""
    hub("deepseek-ai/DeepSeek-R1", tiny.CONFIGS / "deepseek-ai--DeepSeek-R1")
    notebook = nbformat.read(path, 4)
    assert "%pip install" in notebook.cells.pop(1).source
    if "google-tunix" in notebook.cells[1].source:
        pytest.importorskip("tunix")
        del notebook.cells[1]
    if path != NOTEBOOKS[0]:
        first = next(i for i, c in enumerate(notebook.cells) if re.search(IMPORT, c.source))
        notebook.cells.insert(first, nbformat.v4.new_code_cell(QUICK))
    outputs = [output for cell in run(notebook).cells for output in cell.get("outputs", ())]
    texts, pictures = SHOWN[path.stem]
    page = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert [text for text in texts if text not in page] == []
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert not re.search("Warning|Traceback", "".join(o.get("text", "") for o in outputs))


MAKE = """
config = {"method": "ngram", "num_speculative_tokens": 1, "adaptive": False}
llm = LLM("converted", speculative_config=config, max_num_seqs=1)
first = globals().get("first", llm)
"""
SESSION = [
    QUICK
    + """
import asyncio, signal, jax
from jspec import LLM, SamplingParams
from jspec.__main__ import main
from jspec.llm import engine_of

def held(*unclosed):
    for each in unclosed:  # A burst that was launched ahead may still be on its way back.
        engine_of(each).runner._reader.submit(int).result()
    return sum(array.nbytes for array in jax.live_arrays())

short, long = (SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in (8, 500))
assert main(["convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "converted"]) == 0
""",
    MAKE,
    "expected, once = llm.generate('abc', short), held(llm)",
    MAKE,
    "assert llm is not first and llm.generate('abc', short) == expected and held(llm) == once > 0",
    """
launch, due = engine_of(llm).runner.launch, iter([False] * 4 + [True])

def interrupted(*arguments):
    flight = launch(*arguments)
    if next(due, False):
        signal.raise_signal(signal.SIGINT)
    return flight

engine_of(llm).runner.launch = interrupted
display(llm.stream("abc", long))
""",
    """
assert not any(s.running or s.waiting for s in engine_of(llm).schedulers)
assert await asyncio.to_thread(llm.generate, "abc", short) == expected and held(llm) == once
assert first.generate("abc", short) == expected and held(first, llm) == 2 * once
first.close(), llm.close()
assert held() == 0
""",
]


def test_running_a_cell_again_or_interrupting_it_leaks_nothing(run):
    """Even while another name holds the old LLM. Orbax's event loops run beside the kernel's."""
    cells = [nbformat.v4.new_code_cell(source) for source in SESSION]
    cells[5].metadata.tags = ["raises-exception"]
    shown, error = run(nbformat.v4.new_notebook(cells=cells)).cells[5].outputs
    assert error.ename == "KeyboardInterrupt"
    assert "running" in shown.data["text/html"]
