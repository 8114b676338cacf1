"""The compile cache after a process was killed."""

import os
import subprocess
import sys

_COMPILE = """
import jax
from jspec.executor.disk_cache import use_disk_cache
use_disk_cache()
for function in jax.lax.sin, jax.lax.cos, jax.lax.exp:
    jax.jit(function).lower(1.0).compile()
"""


def test_entries_that_were_cut_short_are_replaced_and_the_others_kept(tmp_path):
    def run():
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", _COMPILE]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)

    run()
    halved, emptied, whole = sorted(tmp_path.glob("*-cache"))
    size, written = halved.stat().st_size, whole.stat().st_mtime_ns
    os.truncate(halved, size // 2)
    os.truncate(emptied, 0)
    assert "Error reading" not in run().stderr
    assert min(halved.stat().st_size, emptied.stat().st_size) > 0.75 * size
    assert whole.stat().st_mtime_ns == written
