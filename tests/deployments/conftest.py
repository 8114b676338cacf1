import os
import secrets
import shlex
import subprocess
import sys
import tempfile

import psutil
import pytest

from jspec.__main__ import main
from tests.deployments.harness import ROOT


@pytest.fixture
def refusal(capsys, monkeypatch):
    """`refusal(line)` is what `jspec serve` says as it refuses that, having read no weight."""

    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(
                "jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight.")
            )
            assert main(["serve", *shlex.split(line), "--port", "0"]) == 2
        return capsys.readouterr().err

    return run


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


@pytest.fixture
def ray_cluster(tmp_path, hub):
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
    variables.pop("LD_PRELOAD", None)  # Ray brings an allocator, and does not start with CI's.
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        scratch,
        subprocess.Popen([sys.executable, "-c", RAY_NODES], env=variables, **options) as nodes,
    ):
        address = next(line for line in nodes.stdout if line.startswith("127.0.0.1:")).strip()
        yield variables | {"RAY_ADDRESS": address}, psutil.Process(nodes.pid)
