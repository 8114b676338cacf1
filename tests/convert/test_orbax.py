import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jspec.convert import CheckpointError, Quantized, Repository, Tensor, orbax
from jspec.convert.orbax import MANIFEST, converted_files, read_converted, write_converted

# Written once, from `sample()`. Users keep such folders, so it must never be written again.
VERSION_1 = Path(__file__).parent / "version_1"


def tensor(dtype, *shape):
    """Bytes that count in sevens, so that NaNs and other odd bit patterns are among the values."""
    dtype = np.dtype(dtype)
    count = np.prod(shape, dtype=int) * dtype.itemsize
    bits = (np.arange(1, count + 1) * 7 % (2 if dtype.kind == "b" else 257)).astype(np.uint8)
    return Tensor(shape, dtype, lambda: bits.view(dtype).reshape(shape))


def sample():
    parts = {
        "codes": tensor(np.uint8, 4, 8),
        "scales": tensor(ml_dtypes.bfloat16, 4, 2),
        "zeros": tensor(np.int8, 4, 2),
        "gains": tensor(np.float32, 4, 1),
    }
    return {
        "model.embed_tokens.weight": tensor(ml_dtypes.bfloat16, 40, 16),
        "model.layers.0.experts": tensor(ml_dtypes.float8_e4m3fn, 2, 16, 8),
        "model.layers.0.up.weight": Quantized("int4", (4, 16), 8, parts),
        "model.layers.0.up.input_scale": tensor(np.float32),
        "mtp.norm.weight": tensor(np.float16, 16),
        "scalar": tensor(ml_dtypes.float8_e5m2),
        "mask": tensor(np.bool_, 3, 3),
        "steps": tensor(np.int64, 2),
        "empty": tensor(np.float32, 0, 3),
    }


def exactly(array):
    return array.shape, array.dtype, array.tobytes()


def contents(entry):
    if isinstance(entry, dict):
        return {name: contents(inner) for name, inner in entry.items()}
    if isinstance(entry, Quantized):
        return entry.kind, entry.shape, entry.group_size, contents(entry.parts)
    assert isinstance(entry.view(), np.ndarray)
    return entry.shape, entry.dtype, exactly(entry.view())


def at(folder, commit=None):
    return Repository(str(folder), folder, commit)


@pytest.fixture
def write(tmp_path):
    def write(tensors, advance=lambda count: None):
        folder = tmp_path / "a b%20c#é"
        folder.mkdir()
        write_converted(at(tmp_path), tensors, folder, advance)
        return folder

    return write


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def edit(folder, change):
    manifest = json.loads((folder / MANIFEST).read_text())
    change(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def embedding_file(folder):
    wanted = sample()["model.embed_tokens.weight"].view().tobytes()
    [path] = [p for p in folder.rglob("*") if p.is_file() and wanted in p.read_bytes()]
    return path, path.read_bytes().index(wanted)


def test_tensors_come_back_bit_for_bit(write):
    steps = []
    folder = write(sample(), steps.append)
    assert contents(read_converted(at(folder))) == contents(sample())
    assert sum(steps) == orbax.stored_bytes(sample())


def test_version_1_still_opens():
    assert contents(read_converted(at(VERSION_1))) == contents(sample())


def test_plain_orbax_restores_the_source_names(write):
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(write(sample()) / "weights")
    assert restored.keys() == sample().keys()
    for name, entry in sample().items():
        if isinstance(entry, Quantized):
            expected = {part: exactly(array.view()) for part, array in entry.parts.items()}
            assert {part: exactly(array) for part, array in restored[name].items()} == expected
        else:
            assert exactly(restored[name]) == exactly(entry.view())


def test_arrays_span_chunks_commits_and_stores(write, monkeypatch):
    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 2**10)
    monkeypatch.setattr(orbax, "_MIN_COMMIT_BYTES", 2**12)
    monkeypatch.setattr(orbax, "_ARRAYS_PER_STORE", 2)
    tensors = {
        "experts": tensor(ml_dtypes.bfloat16, 3, 64, 32),
        "odd": tensor(np.float32, 61, 29),
        "vector": tensor(np.uint8, 5001),
    }
    steps = []
    folder = write(tensors, steps.append)
    assert contents(read_converted(at(folder))) == contents(tensors)
    assert len(steps) > 4
    assert len(list(folder.glob("weights/ocdbt.process_*"))) == 2
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.metadata(folder / "weights").item_metadata
    chunks = {name: stored[name].storage.chunk_shape for name in tensors}
    assert chunks == {"experts": (1, 16, 32), "odd": (16, 15), "vector": (626,)}


def test_a_part_and_a_tensor_cannot_share_a_name(write):
    with pytest.raises(CheckpointError, match=r"tensor model.layers.0.up.weight.codes"):
        write(sample() | {"model.layers.0.up.weight.codes": tensor(np.uint8, 2)})


@pytest.mark.parametrize("custom_tokenizer", [False, True])
def test_small_files_are_real_copies(write, tmp_path, custom_tokenizer):
    kept = {"config.json", "merges.txt", "tokenizer.model", "additional_chat_templates/tools.jinja"}
    left = {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json"}
    (tmp_path / "blob").write_text("{}")
    for name in kept | left | {"code.py"}:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(tmp_path / "blob")
    config = {"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}} if custom_tokenizer else {}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    folder = write(sample())
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}
    code = {"code.py"} if custom_tokenizer else set()
    assert files == {*kept, *code, "tokenizer_config.json", MANIFEST, *converted_files(at(folder))}
    assert not any(path.is_symlink() for path in folder.rglob("*"))


def test_a_folder_without_a_manifest_is_not_converted(tmp_path):
    assert read_converted(at(tmp_path)) is None
    assert converted_files(at(tmp_path)) == ()


def test_a_hub_copy_is_listed_before_its_arrays_are_fetched(folder):
    shutil.rmtree(folder / "weights")
    repository = at(folder, commit="abc")
    tensors = read_converted(repository)
    for file in converted_files(repository):  # The cache holds links to its blobs.
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).symlink_to(VERSION_1 / file)
    assert contents(tensors) == contents(sample())


def test_an_interrupted_write_says_so(write, tmp_path):
    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(sample(), interrupt)
    with pytest.raises(CheckpointError, match="unfinished conversion"):
        read_converted(at(next(tmp_path.iterdir())))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3), "version 3.*Upgrade jspec"),
        (lambda m: m.update(format_version="1"), "no valid format_version"),
        (lambda m: m.pop("files"), "no data files"),
        (lambda m: m["files"].update({"weights/../config.json": 2}), "must be in weights/"),
        (lambda m: m.pop("tensors"), "not understood"),
        (lambda m: m["tensors"]["mask"].update(dtype="float7"), "not understood"),
        (lambda m: m["tensors"]["mask"].update(shape=[3, -3]), "not understood"),
        (lambda m: m["tensors"]["model.layers.0.up.weight"].update(kind="int3"), "not understood"),
    ],
)
def test_a_bad_manifest_is_refused(folder, change, message):
    edit(folder, change)
    with pytest.raises(CheckpointError, match=message):
        read_converted(at(folder))


def test_truncated_or_missing_data_is_refused_at_once(folder):
    path, _ = embedding_file(folder)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{path.name} is truncated"):
        read_converted(at(folder))
    path.unlink()
    with pytest.raises(CheckpointError, match=f"{path.name} is missing"):
        read_converted(at(folder))


def test_a_flipped_bit_is_found_when_read(folder):
    path, start = embedding_file(folder)
    data = bytearray(path.read_bytes())
    data[start + 5] ^= 1
    path.write_bytes(data)
    tensors = read_converted(at(folder))
    with pytest.raises(CheckpointError, match=r"embed_tokens.weight.*missing or damaged"):
        tensors["model.embed_tokens.weight"].view()


@pytest.mark.parametrize("change", [{"shape": [8]}, {"dtype": "bfloat16"}])
def test_an_array_must_match_its_entry(folder, change):
    edit(folder, lambda m: m["tensors"]["mtp.norm.weight"].update(change))
    with pytest.raises(CheckpointError, match=r"Cannot read mtp.norm.weight"):
        read_converted(at(folder))["mtp.norm.weight"].view()


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_listing_imports_neither_orbax_nor_tensorstore():
    script = """
import sys, convert, convert.orbax
tensors = convert.orbax.read_converted(convert.open_repository(sys.argv[1], None, None))
print(len(tensors), *{"orbax", "tensorstore"} & sys.modules.keys())
"""
    assert python(script, VERSION_1).split() == [str(len(sample()))]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_near_the_largest_tensor(tmp_path):
    largest, count = 2**26, 8
    entry = {"dtype": "BF16", "shape": [8192, 4096]}
    header = json.dumps(
        {f"w{i}": entry | {"data_offsets": [i * largest, (i + 1) * largest]} for i in range(count)}
    ).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + count * largest)
    script = """
import re, sys, pathlib, jax, orbax.checkpoint, convert, convert.orbax

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

repository = convert.open_repository(sys.argv[1], None, None)
tensors = convert.open_checkpoint(repository).tensors
jax.devices()
before = peak()
convert.orbax.write_converted(repository, tensors, pathlib.Path(sys.argv[2]), int)
print(peak() - before)
"""
    (tmp_path / "out").mkdir()
    growth = int(python(script, tmp_path, tmp_path / "out"))
    assert orbax.stored_bytes(read_converted(at(tmp_path / "out"))) == count * largest
    shutil.rmtree(tmp_path / "out")
    assert growth < 2 * largest
