"""Work in the background, and a process that ends in the midst of it."""

import platform
import subprocess
import sys
import threading

import pytest

from jspec.utils.background import Background

_ENDLESS = """
import itertools, sys, threading
import jax
from jspec.utils.background import Background

jax.config.update("jax_enable_compilation_cache", False)
began = threading.Event()

def compile_for_ever():
    for count in itertools.count():
        jax.jit(lambda x: jax.lax.sin(x) + count).lower(1.0).compile()
        began.set()

Background(1, "test").submit(compile_for_ever)
began.wait()
print("done")
sys.exit(3)
"""


def test_jobs_run_in_order_fail_alone_and_can_be_cancelled():
    pool, allowed, began, order = Background(1, "test"), threading.Event(), threading.Event(), []
    running, dropped = pool.submit(lambda: began.set() or allowed.wait()), pool.submit(list)
    began.wait()
    pool.cancel()
    jobs = [lambda: order.append(1), lambda: 1 / 0, lambda: order.append(2) or "last"]
    _, failing, last = map(pool.submit, jobs)
    allowed.set()
    assert (last.result(), order, running.result()) == ("last", [1, 2], True)
    assert dropped.cancelled() and isinstance(failing.exception(), ZeroDivisionError)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="elsewhere it waits")
def test_a_process_ends_with_its_own_status_while_xla_compiles():
    ended = subprocess.run([sys.executable, "-c", _ENDLESS], capture_output=True, timeout=300)
    assert (ended.returncode, ended.stdout) == (3, b"done\n") and b"terminate" not in ended.stderr
