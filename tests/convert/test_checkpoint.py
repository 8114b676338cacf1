"""Weight files as they are published, and as they arrive damaged."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from jspec.convert import CheckpointError, open_checkpoint, open_repository
from tests import tiny


def tensors_in(folder):
    return open_checkpoint(open_repository(str(folder), None, None)).tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format_", ["safetensors", "zip", "legacy"])
def test_values_survive(tmp_path, dtype, format_):
    saved = {"a": torch.randn(3, 5).to(dtype), "b": torch.randn(7).to(dtype)}
    if format_ == "safetensors":
        save_file(saved, tmp_path / "model.safetensors")
    else:
        saved |= {"tied": saved["a"], "strided": saved["a"].T, "sliced": saved["b"][1::2]}
        torch.save(
            saved, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=format_ == "zip"
        )
    tensors = tensors_in(tmp_path)
    assert tensors.keys() == saved.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.view().astype(np.float32), saved[name].float())


def test_opt_as_published_in_sharded_bin_files_without_a_prefix(make_llm, checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("opt"), tmp_path)
    (folder / "model.safetensors").unlink()
    model = tiny.build("opt")
    state = [*model.model.state_dict().items(), ("lm_head.weight", model.lm_head.weight.data)]
    shards = {"one.bin": dict(state[::2]), "two.bin": dict(state[1::2])}
    for file, shard in shards.items():
        torch.save(shard, folder / file)
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    output = tiny.run_one(make_llm(model=folder), [5], tiny.params())
    assert output.token_ids == tiny.Oracle(checkpoint("opt")).greedy([5], 20)


def test_a_pickles_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="would run code"):
        tensors_in(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_bin_files_without_torch_say_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "pytorch_model.bin").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match="pip install torch"):
        tensors_in(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "damage",
    [lambda d: d[:-9], lambda d: d[:20], lambda d: b"", lambda d: b"version https://git-lfs"],
)
def test_a_damaged_file_is_named(tmp_path, file, damage):
    path = tmp_path / file
    (torch.save if file.endswith(".bin") else save_file)({"a": torch.ones(99)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"(?i){file}.*download it again"):
        tensors_in(tmp_path)


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    model = tiny.build()
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert tensors_in(tmp_path).keys() == model.state_dict().keys()
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}"):
        tensors_in(tmp_path)


def test_a_folder_without_weights_or_with_a_bad_index(tmp_path):
    with pytest.raises(CheckpointError, match=r"has no weights.*dummy"):
        tensors_in(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(CheckpointError, match="its own folder"):
        tensors_in(tmp_path)
