"""Two real processes of eight devices each, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.slow

PROMPT = tiny.prompt(40)
SIZES = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
SCRIPT = f"""
import sys
from jspec.plan.hf import keep_torch_out
keep_torch_out()
from jspec import LLM, SamplingParams

llm = LLM(model=sys.argv[1], tensor_parallel_size=16,
          speculative_model=sys.argv[2], speculative_draft_tensor_parallel_size=1,
          num_speculative_tokens=5, disable_log_stats=False, enforce_eager=True,
          trust_remote_code=True)
params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
while True:
    [result] = llm.generate([{PROMPT}], params)
    print([result.outputs[0].token_ids, result.outputs[0].speculation.accepted], flush=True)
    if len(sys.argv) == 3:
        break
"""


@pytest.fixture
def launch(checkpoint, tmp_path):
    """`launch(rank)` starts one host. Its stderr goes to the file `log`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = []

    def start(rank, *extra, model=None):
        folders = model or checkpoint(**SIZES), checkpoint(**SIZES, noise=0.05)
        variables = {
            "JAX_PLATFORMS": "cpu",
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_NUM_PROCESSES": "2",
            "JAX_PROCESS_ID": str(rank),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        log = tmp_path / f"{rank}.log"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-c", SCRIPT, *folders, *extra],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        process.log = log
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def next_result(process):
    """Gloo prints to stdout too."""
    return json.loads(next(line for line in process.stdout if line.startswith("[[")))


def test_the_target_spans_both_hosts(launch, checkpoint):
    first, second = launch(0), launch(1)
    assert (first.wait(300), second.wait(60)) == (0, 0), first.log.read_text()
    tokens, accepted = next_result(first)
    assert tokens == tiny.Oracle(checkpoint(**SIZES)).greedy(PROMPT, 12)
    assert accepted > 0
    assert "[[" not in second.stdout.read()


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_one_host_ends_the_other_with_a_message(launch, victim):
    hosts = [launch(rank, "forever") for rank in range(2)]
    next_result(hosts[0])
    hosts.pop(victim).kill()
    assert hosts[0].wait(120) != 0
    log = hosts[0].log.read_text()
    assert "one of them ended" in log or "another task died" in log


def test_a_refusal_on_one_host_reaches_both(launch, tmp_path):
    first, second = launch(0), launch(1, model=tmp_path)
    assert (first.wait(120), second.wait(60)) == (1, 1)
    assert f"On host 1: {tmp_path} has no config.json" in first.log.read_text()
