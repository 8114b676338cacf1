"""`jspec train`, from a file of prompts to a drafter in the engine."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jspec
from jspec import LLM, Speculation
from jspec.__main__ import main
from jspec.learning import objectives
from tests import learned, quick, tiny
from tests.drafters import spy
from tests.training.teacher import prompt, save_teacher


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def command(model, folder, *flags, prompts=300):
    folder.mkdir(exist_ok=True)
    lines = [{"prompt_token_ids": prompt(seed)} for seed in range(prompts)]
    (folder / "data.json").write_text(json.dumps(lines))
    words = "train --skip-tokenizer-init --max-model-len 96 --max-tokens 26 --drafts 3".split()
    paths = "--model", model, "--data", folder / "data.json", "--output", folder / "drafter"
    return [*words, *map(str, [*paths, *flags])]


def tokens_per_round(model, **options):
    llm = LLM(model, skip_tokenizer_init=True, max_model_len=32, **options)
    unseen = [prompt(seed) for seed in range(1000, 1064)]
    outputs = tiny.run(llm, unseen, tiny.params(26, ignore_eos=False))
    return sum((output.speculation for output in outputs), Speculation()).tokens_per_round


def reported(text):
    return [float(figure) for figure in re.findall(r"([\d.]+) tokens per round on \d+ held", text)]


@pytest.mark.as_shipped("optimised")
@pytest.mark.parametrize(
    ("method", "vocab"), [("eagle3", 40), tiny.extended("dflash", 48), tiny.extended("dspark", 40)]
)
def test_a_drafter_learns(teacher, tmp_path, capsys, monkeypatch, method, vocab):
    quick.unoptimise_engines(monkeypatch.setattr)  # Only training runs long enough to gain.
    flags = "--method", method, "--draft-vocab-size", vocab, "--epochs", 6, "--layers", 1
    assert main(command(teacher, tmp_path, *flags)) == 0
    before, *_, after = reported(capsys.readouterr().err)

    measured = tokens_per_round(tmp_path / "drafter")
    assert before < 1.2 and measured > 2
    assert after == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
def test_a_drafter_of_version_1_still_opens(teacher):
    assert tokens_per_round(teacher, spec_model=Path(__file__).parent / "version_1") > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "model_type", "flags"),
    [
        ("eagle3", "qwen3_next", "--layers 2 -pp 2 -dp 2"),
        ("dflash", "gemma3_text", "--draft-vocab-size 100 --layers 2"),
        ("dspark", "deepseek_v3", "-tp 2 --batch-size 4 --layers 1"),
    ],
)
def test_training_and_decoding_and_the_library_agree(
    checkpoint, make_llm, monkeypatch, tmp_path, method, model_type, flags
):
    """On draft logits, for any kind of target and mesh. Training's are those of its last report."""
    folder, trained = checkpoint(model_type), []
    rounds = getattr(objectives, name := "_chain" if method == "eagle3" else "_block")

    def note(row, anchors, ids, logits):
        for anchor, own in zip(anchors, np.swapaxes(logits, 0, 1), strict=True):
            if row.anchors[anchor] and anchor + 3 <= row.end[anchor]:
                text = tuple(row.tokens[row.first[anchor] : anchor + 3].tolist())
                trained.append((text, np.asarray(ids), np.asarray(own)))

    def watched(drafter, target, lesson, anchors, previous):
        result = rounds(drafter, target, lesson, anchors, previous)
        jax.debug.callback(
            lambda *a: note(*jax.device_get(a)), lesson.row, anchors, drafter.token_ids, result[0]
        )
        return result

    words = command(folder, tmp_path, "--method", method, "--epochs", 1, *flags.split(), prompts=30)
    words += "--max-num-seqs 8 --max-num-batched-tokens 32".split()
    monkeypatch.setattr(objectives, name, watched)
    assert main(words) == 0
    jax.effects_barrier()

    oracle = learned.Packaged(tmp_path / "drafter", None, folder)
    for text, ids, logits in trained[-12:]:
        for step in range(3):  # The target's states are kept in bfloat16 for training.
            expected = oracle.logits(list(text[:-2]), list(text[-2:][:step]))
            np.testing.assert_allclose(logits[step], expected[ids], atol=0.1)

    texts = [start + tiny.Oracle(folder).greedy(start, 20) for start in spy.PROMPTS]
    records, _ = spy.draft_logits(
        lambda **sizes: make_llm(model=tmp_path / "drafter", **sizes), monkeypatch, texts
    )
    for text, drafts, logits in records[::3]:
        np.testing.assert_allclose(logits, oracle.logits(text, drafts), atol=2e-4)


@pytest.mark.slow
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(teacher, tmp_path, capsys):
    flags = "--epochs", 4, "--max-num-seqs", 16
    broken, whole = (command(teacher, tmp_path / name, *flags, prompts=60) for name in "ab")
    saved = tmp_path / "a" / "drafter" / "training" / "checkpoints"
    often = [sys.executable, "-m", "tests.quick", *broken, "--save-seconds", "0"]
    with subprocess.Popen(often, cwd=Path(__file__).parents[2]) as process:
        while not (saved.exists() and any(p.name.isdecimal() for p in saved.iterdir())):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        status = main(broken)
        process.kill()
    assert status == 2
    assert "Another `jspec train` is writing" in capsys.readouterr().err
    assert not (tmp_path / "a" / "drafter" / "config.json").exists()

    assert main(broken) == 0
    step, steps = map(int, re.search(r"Step (\d+) of (\d+)", capsys.readouterr().err).groups())
    assert 0 < step < steps
    assert main(whole) == 0
    resumed, unbroken = (load_file(tmp_path / n / "drafter" / "model.safetensors") for n in "ab")
    for name, values in unbroken.items():
        np.testing.assert_array_equal(resumed[name], values)

    assert main([*broken, "--epochs", "5"]) == 2
    assert "holds a run with other settings: epochs 4" in capsys.readouterr().err


def test_a_run_is_not_finished_with_other_weights(target, sibling, tmp_path, capsys, monkeypatch):
    def stop(**_):
        (tmp_path / "drafter" / "training" / "responses.jsonl").write_text('{"turns": []}\n')
        raise KeyboardInterrupt

    monkeypatch.setattr("jspec.training.run.LLM", stop)
    words = command(tiny.copy(target, tmp_path / "model"), tmp_path, prompts=4)
    assert main(words) == main(words) == 130
    arguments = tmp_path / "model", [prompt(seed) for seed in range(4)], tmp_path / "drafter"
    options = {"skip_tokenizer_init": True, "max_model_len": 96, "max_tokens": 26, "drafts": 3}
    with pytest.raises(KeyboardInterrupt):  # From Python, it is the same run.
        jspec.train(*arguments, **options)
    with pytest.raises(jspec.SetupError, match="cannot share batch_size"):
        jspec.train(*arguments, **options, batch_size=3, tensor_parallel_size=2)
    tiny.copy(sibling, tmp_path / "model")
    assert main(words) == 2
    assert "other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method medusa", "must be 'eagle3' or 'dflash' or 'dspark'"),
        ("--taps 1 9", "Give distinct layers from 0 to 2"),
        ("--batch-size 3 -tp 2", "Use a multiple of 2"),
        ("--max-model-len 3", "None of the first prompts can be used"),
        ("--nnodes 2 -tp 2", "the devices of one host"),
        ("--output {}", "has other files in it"),
    ],
)
def test_refusals_come_before_loading(teacher, tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.setattr("jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight."))
    assert main(command(teacher, tmp_path, *flags.format(tmp_path).split())) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data.json"]
