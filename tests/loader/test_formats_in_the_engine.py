"""Every quantised format through prefill and speculative rounds, with the GPU's kernels."""

import numpy as np
import pytest
import torch

from tests import tiny
from tests.quantizers import FORMATS, quantize_checkpoint
from tests.scripted import Scripted

PROMPTS = [tiny.prompt(70), tiny.prompt(3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_", "dtype", "kernels"),
    [
        tiny.extended("awq", "bfloat16", "interpret"),
        tiny.extended("mxfp4", "float32", "interpret"),
        *(
            pytest.param(format_, dtype, "pallas", marks=pytest.mark.gpu)
            for format_ in FORMATS
            for dtype in ("float32", "bfloat16")
        ),
    ],
)
def test_every_token_is_the_dequantised_models_best(
    make_llm, checkpoint, tmp_path, format_, dtype, kernels
):
    """Experts are tried in float32: in 16 bits a near-tie in the router changes everything."""
    model_type = "qwen3_moe" if dtype == "float32" else "qwen3"
    if format_ == "mxfp4":  # It is for experts alone, so here all are chosen.
        source = checkpoint("gpt_oss", num_experts_per_tok=4)
    else:
        source = checkpoint(model_type)
    twin = quantize_checkpoint(source, tmp_path, format_)
    exact, rounded = (tiny.Oracle(twin, d) for d in (torch.float64, getattr(torch, dtype)))
    drafter = Scripted(PROMPTS[0] + exact.greedy(PROMPTS[0], 16), (3, -1, 0, 4))
    llm = make_llm(drafter, model=tmp_path, dtype=dtype, kernels=kernels)
    outputs = tiny.run(llm, PROMPTS, tiny.params(16))

    assert "quantised weights: triton" in str(llm.plan)
    assert outputs[0].speculation.drafted > outputs[0].speculation.accepted > 0
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens = (prompt + output.token_ids)[:-1]
        logits = exact.logits(tokens)[-16:]
        rounding = np.abs(rounded.logits(tokens)[-16:] - logits).max()
        assert (logits.max(-1) - logits[np.arange(16), output.token_ids]).max() <= 2 * rounding
