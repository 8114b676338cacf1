import numpy as np
from safetensors.numpy import save_file

from jspec.convert import open_repository
from jspec.convert.fingerprint import weights_fingerprint


def test_one_changed_matrix_shows_in_a_file_that_is_only_sampled(tmp_path):
    def fingerprint():
        save_file(tensors, tmp_path / "model.safetensors")
        return weights_fingerprint(open_repository(str(tmp_path), None, None), "auto")

    tensors = {str(n): np.zeros((128, 128), np.float32) for n in range(200)}
    before = fingerprint()
    (tmp_path / "answers.jsonl.job.json").write_text("{}")
    assert fingerprint() == before
    tensors["77"] += 1
    assert fingerprint() != before
