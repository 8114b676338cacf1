"""A run's folder takes no one's files, and binds later runs only by what it really holds."""

import pytest

from jspec import SetupError
from jspec.training.folder import Folder, RunRecord


def claim(path, seed=0, epochs=1):
    with Folder.claim(path, RunRecord({"seed": seed}, {"epochs": epochs})) as folder:
        return folder


@pytest.mark.parametrize("name", ["notes.txt", "training/config.json", "training/responses.jsonl"])
def test_files_that_are_not_this_runs(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SetupError, match="has other files in it"):
        claim(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_settings_bind_once_they_have_results(tmp_path):
    claim(tmp_path, seed=7)
    claim(tmp_path).responses.write_text("{}\n")
    with pytest.raises(SetupError, match="other settings: seed 0"):
        claim(tmp_path, seed=7)
    (claim(tmp_path, epochs=2).checkpoints / "5").mkdir(parents=True)
    with pytest.raises(SetupError, match="other settings: epochs 2"):
        claim(tmp_path)
    claim(tmp_path, epochs=2)


def test_a_record_of_a_later_version(tmp_path):
    record = claim(tmp_path).responses.with_name("run.json")
    record.write_text(record.read_text().replace('version": 1', 'version": 2'))
    with pytest.raises(SetupError, match="This jspec did not write"):
        claim(tmp_path)
