"""The engine as users install it: this also runs with the newest jax, and no torch."""

import json

import pytest

from jspec import LLM, SamplingParams

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


@pytest.mark.slow
def test_a_drafter_changes_no_token(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    outputs = []
    for options in {}, {"spec_model": tmp_path, "spec_tokens": 3}:
        llm = LLM(tmp_path, load_format="dummy", max_num_seqs=1, **options)
        outputs += llm.generate({"prompt_token_ids": [1, 2, 3]}, params)[0].outputs
    plain, drafted = outputs
    assert len(plain.token_ids) == 12
    assert drafted.token_ids == plain.token_ids
    assert drafted.speculation.drafted > 0
