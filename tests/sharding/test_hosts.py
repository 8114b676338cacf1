"""Two real processes of eight devices each, on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import psutil
import pytest

from tests import tiny

pytestmark = pytest.mark.slow

ROOT = str(Path(__file__).parents[2])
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


RAY_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def launch(checkpoint, tmp_path):
    """`launch(rank)` starts one host. Its stderr goes to the file `log`."""
    address = f"127.0.0.1:{free_port()}"
    processes = []

    def start(rank, *extra, model=None):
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


def test_a_server_spans_two_hosts(checkpoint):
    """With a grammar and a checkpoint, whose programs the second host repeats."""
    flags = f"--nnodes 2 -tp 2 --master-port {free_port()} --port 0 --max-num-seqs 2 --block-size 4"
    flags += " --max-num-batched-tokens 16 --spec-method ngram --spec-tokens 1"
    command = [sys.executable, "-m", "jspec", "serve", checkpoint("mistral", sliding_window=9)]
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


@pytest.fixture
def ray_cluster(tmp_path):
    """Two nodes on loopback. Yields the environment in which to use them."""
    pytest.importorskip("ray", reason="needs the ray extra")
    # Without this file Ray asks cloud metadata addresses where it is, even with reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    variables = os.environ | {
        "HOME": str(tmp_path),
        "RAY_TMPDIR": scratch.name,  # Short, since it holds sockets.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Or it reports that reporting is off.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its address by a public one.
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "8",
        "PYTHONPATH": ROOT,
    }
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        scratch,
        subprocess.Popen([sys.executable, "-c", RAY_NODES], env=variables, **options) as nodes,
    ):
        address = next(line for line in nodes.stdout if line.startswith("127.0.0.1:")).strip()
        yield variables | {"RAY_ADDRESS": address}, psutil.Process(nodes.pid)


def test_one_script_on_a_ray_cluster(ray_cluster, checkpoint, tmp_path):
    """It finishes cleanly. Run again, it ends with a message when its worker is killed."""
    variables, nodes = ray_cluster
    command = [sys.executable, "-c", SCRIPT, checkpoint(**SIZES), checkpoint(**SIZES, noise=0.05)]
    expected, log = tiny.Oracle(checkpoint(**SIZES)).greedy(PROMPT, 12), tmp_path / "log"
    for extra in ([], ["forever"]):
        with log.open("w") as errors:
            options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            script = subprocess.Popen([*command, *extra], env=variables, **options)
        try:
            assert next_result(script)[0] == expected
            if extra:
                ours = nodes.children(recursive=True)
                [worker] = [p for p in ours if "_Worker.follow" in "".join(p.cmdline())]
                worker.kill()
            script.communicate(timeout=120)
        finally:
            script.kill()
        assert bool(script.returncode) == bool(extra), log.read_text()
    assert "one of them ended" in log.read_text() or "another task died" in log.read_text()
