"""The command line."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jspec.__main__ import main
from jspec.cli.flags import DEFAULT_DRAFTER, DEFAULT_TARGET, engine_keywords
from tests import tiny


@pytest.fixture
def flags(target, sibling):
    engine = f"--model {target} --spec-model {sibling} --max_model_len 96 --max-num-seqs=4"
    return f"{engine} --temperature 0 --max-tokens 20 --ignore-eos".split()


def test_a_fresh_process_streams_reports_and_then_starts_warm(flags, plain, tmp_path):
    """With torch out of reach, as for most users."""
    script = "import runpy, sys; sys.modules['torch'] = None\n"
    script += "from tests import quick; quick.simplify()\n"
    script += "runpy.run_module('jspec.generate', run_name='__main__')"
    hidden = ("JAX_COMPILATION_CACHE_DIR", "TQDM_DISABLE")
    env = {k: v for k, v in os.environ.items() if k not in hidden} | {
        "XDG_CACHE_HOME": str(tmp_path)
    }

    def start():
        command = [sys.executable, "-c", script, "abc", *flags]
        done = subprocess.run(command, env=env, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr
        cached = sorted(path.name for path in (tmp_path / "jspec" / "xla").glob("*-cache"))
        return done.stdout.decode(), done.stderr.decode(), cached

    text, report, cached = start()
    [expected] = plain.chat([{"role": "user", "content": "abc"}], tiny.params())
    assert text == expected.outputs[0].text + "\n"
    assert re.search(r"20 tokens in .* tokens/s, \d\.\d\d tokens per round", report)
    assert all(bar in report for bar in ("Loading", "Compiling burst"))
    assert any("burst" in name for name in cached)
    assert start()[::2] == (text, cached)


def test_raw_prompts_from_arguments_or_stdin(flags, plain, capsys, monkeypatch):
    first, second = (r.outputs[0].text for r in plain.generate(["a_b", "--c d"], tiny.params()))
    assert main(["generate", "a_b", "--raw", "--c d", *flags]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a_b".encode("utf-8-sig"))))
    assert main(["generate", "--raw", *flags]) == 0
    assert capsys.readouterr().out == f"{first}\n"


@pytest.mark.parametrize("command", ["generate a", "serve --port 0"])
def test_a_command_draws_a_seed_unless_it_is_given_one(command, monkeypatch):
    def start(**keywords):
        seeds.append(keywords["seed"])
        raise KeyboardInterrupt

    seeds = []
    for module in "jspec.generate", "jspec.cli.serve":
        monkeypatch.setattr(f"{module}.LLM", start)
    for extra in "", "", "--seed 0":
        main(f"{command} --model m {extra}".split())
    assert len(set(seeds)) == 3 and seeds[2] == 0


def test_dry_run_prints_the_plan_and_loads_nothing(flags, capsys, monkeypatch):
    monkeypatch.setattr("jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight."))
    assert main(["generate", "--dry-run", "-tp", "1", "--enforce-eager", *flags]) == 0
    plan = capsys.readouterr().out
    assert all(
        part in plan for part in ("4 drafts per round", "kernels", "drafter cache", "96 tokens")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-tokns", "3"], "Did you mean '--max-tokens'"),
        (["--top-p", "high"], "top_p is 'high'"),
        (["--logit-bias", "{"], "--logit-bias"),
        (["-sc", '{"num_speculative_tokeens": 1}'], "Did you mean 'num_speculative_tokens'"),
        (["-tp", "8"], "Use a tensor parallel size of: 1, 2, 4"),
        (["--model", "./nowhere"], "no folder ./nowhere"),
    ],
)
def test_a_refusal_is_one_line_and_status_two(flags, capsys, arguments, message):
    assert main(["generate", "abc", *flags, *arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_only_the_default_target_brings_the_default_drafter():
    drafter = {"model": DEFAULT_DRAFTER, "num_speculative_tokens": 6}
    assert engine_keywords({"spec_tokens": 6}) == {
        "model": DEFAULT_TARGET,
        "speculative_config": drafter,
    }
    assert engine_keywords({"no_speculation": True}) == {"model": DEFAULT_TARGET}
    assert engine_keywords({"model": "other"}) == {"model": "other"}
    assert "model" not in engine_keywords({"spec_method": "ngram"})["speculative_config"]


@pytest.mark.slow
def test_a_command_leaves_torch_unimported_where_it_is_installed(target):
    script = "import sys, IPython; from jspec.__main__ import main\n"
    script += "assert main() == 0 and 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "generate", "--model", target, "--dry-run"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
