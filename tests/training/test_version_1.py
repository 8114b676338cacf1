"""Files that users keep. They were written once, in format version 1, and must never be again.

`target` is a converted checkpoint. `half_done` is a run on it that was killed after step 280 of
300, and `finished` is the drafter that the same run gave when it was left alone.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from jspec import LLM, Speculation
from jspec.__main__ import main
from jspec.convert import open_checkpoint, open_repository
from tests import tiny

STORED = Path(__file__).with_name("version_1_run")
PROMPTS = [np.random.default_rng(n).integers(1, 48, 4 + n % 3).tolist() for n in range(108)]
FLAGS = """train --model tiny/teacher --skip-tokenizer-init --max-model-len 96 --max-tokens 26
    --drafts 3 --draft-vocab-size 40 --epochs 10""".split()


def test_a_converted_target_loads_and_its_drafter_drafts(tmp_path):
    tensors = open_checkpoint(open_repository(str(STORED / "target"), None, None)).tensors
    config = transformers.AutoConfig.from_pretrained(STORED / "target")
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.load_state_dict({name: torch.tensor(tensor.view()) for name, tensor in tensors.items()})
    model.save_pretrained(tmp_path)
    oracle, unseen = tiny.Oracle(tmp_path), PROMPTS[100:]

    sizes = {"max_model_len": 32, "max_num_seqs": 4, "skip_tokenizer_init": True}
    with LLM(STORED / "target", spec_model=STORED / "finished", **sizes) as llm:
        outputs = tiny.run(llm, unseen, tiny.params())
    assert [output.token_ids for output in outputs] == [oracle.greedy(p, 20) for p in unseen]
    assert sum((output.speculation for output in outputs), Speculation()).tokens_per_round > 1.5


@pytest.mark.slow
def test_a_half_done_run_ends_as_it_would_have(hub, tmp_path, capsys, caplog):
    hub("tiny/teacher", STORED / "target")
    run, data = shutil.copytree(STORED / "half_done", tmp_path / "run"), tmp_path / "data.json"
    data.write_text(json.dumps([{"prompt_token_ids": prompt} for prompt in PROMPTS[:100]]))
    assert main([*FLAGS, "--data", str(data), "--output", str(run)]) == 0
    said = capsys.readouterr().err
    assert "Step 280 of 300" in said and "Step 0 " not in said
    assert (
        "on 10 held-out prompts" in said and "1,860 tokens of answers are too little" in caplog.text
    )
    assert json.loads((run / "config.json").read_text())["jspec_trained_tokens"] == 1860
    resumed, expected = (load_file(f / "model.safetensors") for f in (run, STORED / "finished"))
    assert resumed.keys() == expected.keys()
    for name, values in expected.items():  # The last steps move values by up to 4e-4.
        np.testing.assert_allclose(resumed[name], values, atol=2e-5, err_msg=name)
