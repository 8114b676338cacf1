"""Llama-3.1-70B spans two Ray nodes of eight devices, and its 1B drafter does not."""

import json
import subprocess
import sys

import pytest

from tests import tiny
from tests.compiled.gpus import assert_as_planned
from tests.deployments.harness import PROMPTS, full_size

pytestmark = pytest.mark.slow

TARGET, DRAFTER = "meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"
KEYWORDS = {
    "model": TARGET,
    "tensor_parallel_size": 16,
    "speculative_model": DRAFTER,
    "speculative_draft_tensor_parallel_size": 1,
    "num_speculative_tokens": 5,
    "disable_log_stats": False,
    "enforce_eager": True,
    "trust_remote_code": True,
}
SIZES = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
SCRIPT = f"""
import sys
from jspec.loader.hf import keep_torch_out
keep_torch_out()
from tests import quick
quick.simplify(keep=["adaptive"])  # The other node must make the same plan.
from jspec import LLM, SamplingParams

llm = LLM(**{KEYWORDS}, speculative_config=dict(adaptive=False))
forever = "forever" in sys.argv
params = SamplingParams(temperature=0, max_tokens=3 if forever else 24, ignore_eos=True)
while True:
    results = llm.generate({PROMPTS}, params)
    share = results.speculation.accepted / results.speculation.drafted
    print([[result.outputs[0].token_ids for result in results], share], flush=True)
    if not forever:
        break
"""


@pytest.mark.parametrize("killed", [False, tiny.extended(True)])  # test_hosts.py kills a host too.
def test_small_and_whole(ray_cluster, hub, checkpoint, tmp_path, killed):
    """The second node's devices are 8 to 15 in the mesh, and 0 to 7 on the node.

    The script finishes cleanly, or ends with a message when its worker is killed.
    """
    variables, nodes = ray_cluster
    oracle, log = tiny.Oracle(hub(TARGET, checkpoint(**SIZES))), tmp_path / "log"
    hub(DRAFTER, checkpoint(**SIZES, noise=0.02))
    with log.open("w") as errors:
        options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        command = [sys.executable, "-c", SCRIPT, *["forever"] * killed]
        script = subprocess.Popen(command, env=variables, **options)
    try:
        line = next((line for line in script.stdout if line.startswith("[[")), None)
        assert line, log.read_text()
        answers, accepted = json.loads(line)
        assert answers == [oracle.greedy(prompt, 3 if killed else 24) for prompt in PROMPTS]
        assert killed or 0.25 < accepted < 0.8
        if killed:
            ours = nodes.children(recursive=True)
            [worker] = [p for p in ours if "_Worker.follow" in "".join(p.cmdline())]
            worker.kill()
        script.communicate(timeout=120)
    finally:
        script.kill()
    said = log.read_text()
    assert bool(script.returncode) == killed, said
    assert "enforce_eager has no meaning" in said and "tokens per round" in said
    assert ("one of them ended" in said or "another task died" in said) == killed


@pytest.mark.as_shipped
@pytest.mark.extended
def test_full_size(hub):
    plan = full_size(KEYWORDS, "NVIDIA H100", hub)
    assert (plan.target.split.ways(), plan.drafting.module.split.ways()) == (16, 1)
    assert_as_planned(plan)
