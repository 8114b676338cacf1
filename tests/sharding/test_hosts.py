"""Two real processes, on loopback. In tests/deployments, each has eight devices."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests import tiny
from tests.deployments.harness import free_port

pytestmark = pytest.mark.slow

ROOT = str(Path(__file__).parents[2])
PROMPT = tiny.prompt(40)
SIZES = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
SCRIPT = f"""
import sys
from jspec.loader.hf import keep_torch_out
keep_torch_out()
from tests import quick
quick.simplify()
from jspec import LLM, SamplingParams

llm = LLM(model=sys.argv[1], tensor_parallel_size=2,
          speculative_model=sys.argv[2], speculative_draft_tensor_parallel_size=1,
          num_speculative_tokens=5, disable_log_stats=False, enforce_eager=True,
          trust_remote_code=True)
params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
while True:
    [result] = llm.generate([{PROMPT}], params)
    print([result.outputs[0].token_ids, result.outputs[0].speculation.accepted], flush=True)
"""


@pytest.fixture
def launch(checkpoint, tmp_path):
    """`launch(rank)` starts one host. Its stderr goes to the file `log`."""
    address = f"127.0.0.1:{free_port()}"
    processes = []

    def start(rank, model=None, script=SCRIPT):
        folders = model or checkpoint(**SIZES), checkpoint(**SIZES, noise=0.05)
        variables = {
            "JAX_PLATFORMS": "cpu",
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_NUM_PROCESSES": "2",
            "JAX_PROCESS_ID": str(rank),
            "PYTHONPATH": ROOT,
        }
        log = tmp_path / f"{rank}.log"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-c", script, *folders],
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


IN_PIECES = f"""
import json, sys
from jspec.loader.hf import keep_torch_out
keep_torch_out()
from tests import quick
quick.simplify(["background"])
from jspec import LLM, SamplingParams
from jspec.executor import compiler, runner
from jspec.llm import engine_of
from jspec.plan import forms

forms._MOST_SHALLOW = forms._MOST_DIRECT = runner._TRIAL_ON_CPU = 0
forms.Forms.gains_whole = lambda *_, **__: True
llm = LLM(model=sys.argv[1], tensor_parallel_size=2, max_num_seqs=1)
runner, params = engine_of(llm).runner, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
for is_idle in False, True, True:
    compiler.Compiler.is_idle = is_idle
    [result] = llm.generate([{PROMPT}], params)
    kinds = [type(form).__name__ for program, form in runner.ready.items() if program.settings]
    print(json.dumps([result.outputs[0].token_ids, kinds]), flush=True)
    for whole in runner.compiler.wholes.values():
        whole.result()
"""


def test_hosts_move_from_pieces_to_the_whole_program_together(launch, checkpoint):
    first, second = (launch(rank, script=IN_PIECES) for rank in range(2))
    before, _, after = (next_result(first) for _ in range(3))
    expected = tiny.Oracle(checkpoint(**SIZES)).greedy(PROMPT, 4)
    assert (before, after) == ([expected, ["Piecewise"]], [expected, ["Compiled"]])
    assert (first.wait(), second.wait()) == (0, 0)


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_one_host_ends_the_other_with_a_message(launch, victim):
    hosts = [launch(rank) for rank in range(2)]
    next_result(hosts[0])
    hosts.pop(victim).kill()
    assert hosts[0].wait(120) != 0
    log = hosts[0].log.read_text()
    assert "one of them ended" in log or "another task died" in log


def test_a_server_spans_two_hosts(checkpoint):
    """With a grammar and a checkpoint, whose programs the second host repeats."""
    flags = f"--nnodes 2 -tp 2 --master-port {free_port()} --port 0 --max-num-seqs 2 --block-size 4"
    flags += " --max-num-batched-tokens 16 --spec-method ngram --spec-tokens 1"
    command = [
        sys.executable,
        "-m",
        "tests.quick",
        "serve",
        checkpoint("mistral", sliding_window=9),
    ]
    command += [*flags.split(), "-sc", '{"adaptive": false}']
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    hosts = [subprocess.Popen([*command, "--node-rank", rank], **options) for rank in "01"]
    try:
        url = next(line.split()[-1] for line in hosts[0].stderr if line.startswith("Serving"))
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        request = {"model": "", "messages": [{"role": "user", "content": "xyz" * 9}], "seed": 0}
        cold, warm = (
            client.chat.completions.create(**request, extra_body={"guided_regex": "[x-z]{9}"})
            for _ in range(2)
        )
        [text] = {answer.choices[0].message.content for answer in (cold, warm)}
        assert len(text) == 9 and set(text) <= set("xyz")
        assert warm.usage.prompt_tokens_details.cached_tokens == 32
        hosts[0].terminate()
        assert [host.wait(60) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def test_a_refusal_on_one_host_reaches_both(launch, tmp_path):
    first, second = launch(0), launch(1, model=tmp_path)
    assert (first.wait(120), second.wait(60)) == (1, 1)
    assert f"On host 1: {tmp_path} has no config.json" in first.log.read_text()
