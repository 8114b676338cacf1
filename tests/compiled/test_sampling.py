"""What sampling costs in a burst with every option, compiled for a GPU that is absent."""

import functools
import re
from dataclasses import asdict

import pytest

from jspec.decode.burst import burst
from jspec.executor.sampling_inputs import sampling_flags
from jspec.sampling.truncation import CANDIDATES
from tests.compiled.gpus import absent_gpu
from tests.compiled.programs import compile_program, first_layers, plan_on, results_of

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped, pytest.mark.adaptive]
ROWS, DRAFTS = 64, 7


@pytest.mark.parametrize("seed", [0, pytest.param(None, marks=pytest.mark.extended)])
def test_a_round_holds_few_copies_of_the_logits_and_never_sorts_them(tmp_path, seed):
    """With a seed, all rows share their noise, and the drafts' probabilities must be gone."""
    folder = first_layers("Qwen--Qwen3-0.6B", tmp_path, 1)
    options = {"spec_tokens": DRAFTS, "max_num_seqs": ROWS, "max_model_len": 1024, "seed": seed}
    plan = plan_on(functools.partial(absent_gpu, "NVIDIA H100"), folder, folder, **options)
    flags, vocab = sampling_flags([], plan.settings.sampling), plan.target.vocab_size
    compiled = compile_program(plan, burst, ROWS, **asdict(flags))
    text = compiled.as_text()

    copies = compiled.memory_analysis().temp_size_in_bytes / (4 * ROWS * (DRAFTS + 1) * vocab)
    print(f"temporaries of {copies:.2f} times the logits")
    assert copies <= 3
    assert ((DRAFTS, ROWS, vocab) in results_of(r"[\w-]+", text)) == (seed is None)
    assert max(shape[-1] for shape in results_of("sort", text)) <= 16 * CANDIDATES
    # The search is compiled twice, for the drafter and for the target, and always in a branch.
    searches = re.findall(r' while\(.*op_name="([^"]*)/slow_truncation/while"', text)
    assert len(searches) == 2
    assert all(re.search(r"cond/branch_1_fun$", path) for path in searches)
