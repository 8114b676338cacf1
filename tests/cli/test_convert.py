import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jspec import JspecError
from jspec.__main__ import main
from jspec.cli import convert as converter
from jspec.convert import Checkpoint
from tests import tiny

# Stops once the first arrays are on disk, until it is signalled.
PAUSED = """
import signal, sys, time
from jspec.convert import orbax
from jspec.__main__ import main

def pause(transaction, commit=orbax._commit):
    commit(transaction)
    print("paused", flush=True)
    for _ in range(600):  # In steps, since a signal can arrive just before a blocking call.
        time.sleep(0.1)

signal.signal(signal.SIGINT, signal.default_int_handler)
orbax._commit = pause
sys.exit(main(sys.argv[1:]))
"""

# Writes fail beyond this size, as they do on a full disk.
LIMITED = """
import resource, sys
from jspec.__main__ import main

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.exit(main(sys.argv[1:]))
"""


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def start(script, *arguments):
    command = [sys.executable, "-c", script, "convert", *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def answers_alike(plain, make_llm):
    def answer(llm):
        [result] = llm.chat([{"role": "user", "content": "abc"}], tiny.params(), use_tqdm=False)
        return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].text

    return lambda folder: answer(make_llm(model=folder)) == answer(plain)


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The message of a refusal that comes before any weight is fetched."""

    def refusal(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "fetch", lambda self: pytest.fail("fetched the weights"))
            assert convert(*arguments) == 2
        return capsys.readouterr().err

    return refusal


def test_a_converted_model_answers_alike_without_its_source(target, tmp_path, answers_alike):
    source, output = tiny.copy(target, tmp_path / "source"), tmp_path / "new" / "out"
    assert convert(source, output) == 0
    shutil.rmtree(source)
    assert names(output.parent) == ["out"]
    assert set(names(output)) == {*names(target), "jspec.json", "weights"} - {"model.safetensors"}
    assert answers_alike(output)


def test_a_converted_model_converts_again_into_an_empty_folder(target, tmp_path, answers_alike):
    (tmp_path / "twice").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "twice")
    assert convert(target, tmp_path / "once") == 0
    assert convert(tmp_path / "once", tmp_path / "link") == 0
    shutil.rmtree(tmp_path / "once")
    assert answers_alike(tmp_path / "twice")


def test_load_format_picks_the_files(target, sibling, tmp_path, answers_alike):
    source = tiny.copy(sibling, tmp_path / "source")
    torch.save(tiny.Oracle(target).model.state_dict(), source / "pytorch_model.bin")
    assert convert(source, tmp_path / "out", "--load_format", "pt") == 0
    assert answers_alike(tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "bert"}, "bert"), ({"num_hidden_layers": 3}, "lacks tensors")],
)
def test_a_model_that_cannot_run_is_refused(target, tmp_path, refusal, config, message):
    source = tiny.copy(target, tmp_path / "source", **config)
    assert message in refusal(source, tmp_path / "out")
    assert names(tmp_path) == ["source"]


def test_random_weights_are_refused(target, tmp_path, refusal):
    assert "invalid choice: 'dummy'" in refusal(target, tmp_path, "--load-format", "dummy")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("out", "already exists"),
        ("out/notes.txt", "already exists"),
        ("out.jspec-partial/notes.txt", "in the way"),
    ],
)
def test_the_users_files_are_kept(target, tmp_path, refusal, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    assert message in refusal(target, tmp_path / "out")
    assert (tmp_path / file).read_text() == "mine"
    assert len(names(tmp_path)) == 1


def test_files_that_appear_meanwhile_are_kept(target, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "fetch", lambda self: tiny.copy(target, tmp_path / "out"))
    assert convert(target, tmp_path / "out") == 2
    assert names(tmp_path) == ["out"]
    assert names(tmp_path / "out") == names(target)


def test_the_source_is_never_taken_for_a_leftover(target, tmp_path, refusal, answers_alike):
    source = tmp_path / "out.jspec-partial"
    assert convert(target, source) == 0
    assert "in the way" in refusal(source, tmp_path / "out")
    assert answers_alike(source)


def test_an_output_that_cannot_be_made_is_refused(target, tmp_path, refusal, monkeypatch):
    assert "Cannot write" in refusal(target, target / "config.json" / "out")
    monkeypatch.chdir(tmp_path)
    assert "new folder inside it" in refusal(target, ".")


def test_too_little_disk_is_refused(target, tmp_path, refusal, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=(target / "model.safetensors").stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "0.1 MiB free" in refusal(target, tmp_path / "out")
    assert names(tmp_path) == []


def test_a_leftover_is_cleared_unless_its_run_is_alive(target, tmp_path, refusal, answers_alike):
    leftover = tmp_path / "out.jspec-partial"
    (leftover / "weights").mkdir(parents=True)
    (leftover / "jspec.json").write_text(json.dumps({"format_version": 1, "unfinished": True}))
    with converter._locked(leftover):
        assert "Another `jspec convert`" in refusal(target, tmp_path / "out")
    assert names(leftover) == ["jspec.json", "weights"]
    assert convert(target, tmp_path / "out") == 0
    assert names(tmp_path) == ["out"]
    assert answers_alike(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, tiny.extended(signal.SIGTERM)], ids=lambda s: s.name
)
def test_a_killed_run_leaves_nothing_complete(target, tmp_path, make_llm, answers_alike, ending):
    with start(PAUSED, target, tmp_path / "out") as run:
        assert run.stdout.readline() == "paused\n"
        run.send_signal(ending)
        assert run.wait() == -ending
    assert names(tmp_path) == ["out.jspec-partial"]
    with pytest.raises(JspecError, match="unfinished conversion"):
        make_llm(model=tmp_path / "out.jspec-partial")
    assert convert(target, tmp_path / "out") == 0
    assert names(tmp_path) == ["out"]
    assert answers_alike(tmp_path / "out")


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(target, tmp_path):
    with start(PAUSED, target, tmp_path / "out") as run:
        assert run.stdout.readline() == "paused\n"
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
        assert run.stderr.read().strip() == "jspec: interrupted"
    assert names(tmp_path) == []


@pytest.mark.slow
def test_a_failed_write_leaves_nothing(target, tmp_path):
    with start(LIMITED, target, tmp_path / "out") as run:
        [message] = run.communicate()[1].splitlines()
    assert run.returncode == 2
    assert "Cannot write" in message and "File too large" in message
    assert names(tmp_path) == []
