"""Every target, and every kind of drafter: the output is the target's own.

Prompts fill several rows and passes of prefill, outgrow the windows and the sparse attention's
limit, and compete for a pool that is too small for them all.
"""

import functools

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax

from tests import learned, mtp, tiny
from tests.scripted import Constant, Scripted

OPTIONS = {"max_num_batched_tokens": 64, "block_size": 4, "num_gpu_blocks_override": 31}
PROMPTS = [tiny.prompt(13) * 5 + [7] * 5, [5], tiny.prompt(9) * 3]
QUICK = ("qwen3_next", "gpt_oss", "glm_moe_dsa")
EXTRA = {"mistral": {"sliding_window": 9}}
# Taps do not depend on the kind of layer, so each kind of target meets a method or two.
LEARNED = {
    "eagle": ["gpt2"],
    "eagle3-speculators": ["qwen3_next"],
    "dflash-sliding": ["deepseek_v3"],
    "dflash2": ["gpt_oss"],
    "dspark-glm": ["qwen3_5_moe_text"],
    "medusa": ["mistral"],
}
MEETINGS = {
    **LEARNED,
    "mtp": ["glm_moe_dsa", "qwen3_5_text"],  # test_mtp.py has the others.
    "none": ["qwen3_next"],
    "ngram": ["glm_moe_dsa"],
    "sibling": ["qwen3_next", "gemma3_text"],
    "translated": ["qwen3"],
}
# The scripted drafter takes a target through every outcome of a round. It meets each kind of cache,
# and any target that no other drafter meets.
_UNMET = [t for t in tiny.DEFAULTS if t not in set(QUICK).union(*MEETINGS.values())]
MEETINGS["scripted"] = ["deepseek_v3", "gemma3_text", *_UNMET]
_MET = [(target, kind) for kind, targets in MEETINGS.items() for target in targets]
_ON_GPU = dict.fromkeys([*((target, "scripted") for target in tiny.DEFAULTS), *_MET])
_ON_GPU |= dict.fromkeys((target, "mtp") for target in mtp.TYPES)
CASES = [(target, "scripted", "auto") for target in QUICK]
CASES += [tiny.extended("qwen4_moe_text", "dflash2", "auto")]
# Training, the deployments and test_mtp.py bring such pairs together too.
_MET_ELSEWHERE = {"eagle3-speculators", "dspark-glm", "mtp"}
CASES += [(tiny.extended if k in _MET_ELSEWHERE else tiny.slow)(t, k, "auto") for t, k in _MET]
CASES += [
    pytest.param(*case, "pallas", marks=[pytest.mark.slow, pytest.mark.gpu]) for case in _ON_GPU
]


@functools.cache
def expected(folder):
    oracle = tiny.Oracle(folder)
    texts = [prompt + oracle.greedy(prompt, 24) for prompt in PROMPTS]
    return texts, [log_softmax(oracle.logits(text[:-1])[-24:], -1).max(-1) for text in texts]


@pytest.mark.parametrize(("model_type", "kind", "kernels"), CASES)
def test_output_is_the_targets_own(
    make_llm, checkpoint, with_head, tmp_path, model_type, kind, kernels
):
    # With a tied head, a random Gemma and any sibling just repeat one token.
    untied = {"tie_word_embeddings": False} if kind == "sibling" else {}
    folder = (with_head if model_type in mtp.TYPES else checkpoint)(
        model_type, **EXTRA.get(model_type, {}), **untied
    )
    texts, logprobs = expected(folder)
    drafter = {
        "none": lambda: None,
        "ngram": lambda: "ngram",
        "scripted": lambda: Scripted(texts[0], (3, -1, 0, 4)),
        "sibling": lambda: checkpoint(model_type, noise=0.05, **untied),
        "mtp": lambda: folder,
        "translated": lambda: tiny.shuffled(checkpoint(model_type, noise=0.05), tmp_path),
    }.get(kind, lambda: learned.save(tmp_path, kind, folder))()
    keys = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "sibling": {"method": "draft_model"},
    }
    llm = make_llm(
        drafter,
        3 if kind in LEARNED else 4,
        model=folder,
        speculative=keys.get(kind, {}),
        kernels=kernels,
        **OPTIONS,
    )
    outputs = tiny.run(llm, PROMPTS, tiny.params(24, logprobs=0))

    for output, text, exact in zip(outputs, texts, logprobs, strict=True):
        assert output.token_ids == text[-24:]
        # Anything that a rejected draft left in the state would show in the next round's logits.
        actual = [
            step[token].logprob for step, token in zip(output.logprobs, text[-24:], strict=True)
        ]
        np.testing.assert_allclose(actual, exact, atol=1e-4)
    drafted, accepted = (
        sum(getattr(o.speculation, key) for o in outputs) for key in ("drafted", "accepted")
    )
    assert drafted > accepted or kind == "none"
    assert accepted > 0 or kind not in ("scripted", "sibling", "translated")
    scheduler = tiny.engine(llm).schedulers[0]
    assert scheduler.preemptions > 0
    slides = kind in LEARNED and learned.LAYOUTS[kind].sliding
    assert bool(scheduler.window) == bool(
        slides or model_type in ("mistral", "gemma3_text", "gpt_oss")
    )
    tiny.assert_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "glm_moe_dsa", "gpt_oss", tiny.extended("qwen4_moe_text")]
)
def test_nan_at_a_rejected_position_reaches_no_other(make_llm, checkpoint, tmp_path, model_type):
    source = checkpoint(model_type)
    texts, _ = expected(source)
    poisoned = min(set(range(tiny.VOCAB)).difference(*texts))
    tensors = load_file(source / "model.safetensors")
    table = tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    table[poisoned] = np.nan
    save_file(tensors, tiny.copy(source, tmp_path) / "model.safetensors")
    outputs = tiny.run(make_llm(Constant(poisoned), model=tmp_path), PROMPTS, tiny.params(24))
    assert [output.token_ids for output in outputs] == [text[-24:] for text in texts]
    assert all(output.speculation.drafted > 0 for output in outputs)
