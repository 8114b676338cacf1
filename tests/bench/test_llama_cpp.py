import contextlib
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from jspec.__main__ import main
from jspec.bench.backend import Job, Mark, Request, Withdrawn
from jspec.bench.gguf_file import write_gguf
from jspec.bench.llama_cpp import LlamaCpp, describe_build
from jspec.convert import open_checkpoint, open_repository


@pytest.fixture
def server(tmp_path):
    source, file = Path(__file__).with_name("mock_llama_server.py"), tmp_path / "llama-server"
    file.write_text(f"#!{sys.executable}\n{source.read_text()}")
    file.chmod(0o755)
    return file


@pytest.fixture
def start(server, tmp_path, monkeypatch):
    def make(behaviour, seconds=60):
        monkeypatch.setenv("MOCK_SERVER", behaviour)
        files = [tmp_path / "target", tmp_path / "drafter"]
        for file, size in zip(files, (100, 10), strict=True):
            file.write_bytes(bytes(size))
        return contextlib.closing(LlamaCpp(str(server), files, "bfloat16", 64, 4, seconds))

    return make


def test_a_run_is_read_from_the_servers_answer(start):
    with start("answer") as peer:
        run = peer.run(Job([Request([5, 7], 6)]))
        assert peer.notes()[0].endswith("SSE3 = 1 | AVX2 = 0")
    assert run.outputs == [[7] * 6]
    assert (run.first, run.last) == (Mark(0.5, 1, 1, 100), Mark(2.5, 6, 3, 3 * 100 + 4 * 10))


def test_a_server_that_passes_its_time_limit_is_ended(start):
    with start("hang") as peer:
        peer._left = 0.2
        with pytest.raises(Withdrawn, match="Raise --llama-cpp-seconds"):
            peer.run(Job([Request([5], 2)]))
        assert peer._server.poll() is not None


def test_the_others_go_on_without_a_server_that_fails(bench, roomy, server, monkeypatch, capsys):
    monkeypatch.setenv("MOCK_SERVER", "crash")
    flags = f"--model {roomy[0]} --num-prompts 0 --batch-sizes 1 2 --max-tokens 4"
    report = bench(f"{flags} --no-transformers --llama-cpp {server.parent}")
    assert list(report["batches"][0]["results"]) == ["jspec plain"]
    [note] = report["notes"]
    assert "llama.cpp plain was stopped" in note and note.endswith("unknown argument")
    assert note in capsys.readouterr().out


def test_a_model_that_cannot_be_written_is_refused(checkpoint, server, capsys):
    flags = f"--model {checkpoint('qwen3')} --num-prompts 1 --max-tokens 2"
    assert main(["bench", *flags.split(), "--llama-cpp", str(server.parent)]) == 2
    assert "only from unquantised Llama checkpoints" in capsys.readouterr().err


def test_a_build_without_the_cpus_instructions_is_called_out():
    log, cpu = "system_info: CPU : SSE3 = 1 | AVX2 = 0 | FMA = 1 |\n", "flags : sse avx2 fma f16c"
    assert "built without AVX2, F16C, which" in describe_build(log, cpu)[1]
    assert len(describe_build(log, "flags : fma")) == 1
    assert "unchecked" in describe_build("", cpu)[0]


def test_gguf_holds_the_same_weights_with_rope_pairs_side_by_side(target, tmp_path):
    checkpoint = open_checkpoint(open_repository(str(target), None, None))
    write_gguf(checkpoint, np.dtype("float16"), {0}, tmp_path / "model.gguf")
    written = {
        tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    assert len(written) == len(checkpoint.tensors)
    assert written["output_norm.weight"].dtype == np.float32
    for ours, theirs, rows in ("v_proj", "attn_v", range(4)), ("k_proj", "attn_k", [0, 4, 1, 5]):
        stored = checkpoint.tensors[f"model.layers.1.self_attn.{ours}.weight"].view()
        second_head = written[f"blk.1.{theirs}.weight"][8:12]
        np.testing.assert_array_equal(second_head, stored[8:][list(rows)].astype(np.float16))
