"""Runs the engines in waves, each of as many as fit the device's memory together.

Compiling is most of the time, and needs cores and not the device. So a wave's engines compile side
by side. They load one by one, since that is when kernels are tuned, and are timed one by one.
"""

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jspec.api.config import EngineConfig
from jspec.bench.bandwidth import measure_copy_bandwidth, measure_matmul_rate
from jspec.bench.gpu.cases import PEER, Setup
from jspec.bench.gpu.engines import Jspec, Transformers
from jspec.bench.worker import Worker
from jspec.loader.hf import keep_torch_out
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.utils.errors import SetupError

OUT_OF_TIME = "stopped: out of time"
_USABLE = 0.95  # Of the device's memory.
_SPARE = 3 * 2**30  # For each engine on a GPU, to draw its weights and tune its kernels in.
_CONTEXT = 2**30  # What a process holds there besides its arrays.
_MEMORY_VARIABLES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


def find_device() -> dict[str, Any]:
    """This and `survey` run in a worker, since a process holds on to a GPU's memory."""
    _prepare(None)
    hardware = Hardware.find(_USABLE)
    kind, platform = hardware.device.device_kind, hardware.platform
    return {"device": kind, "platform": platform, "jax": jax.__version__, "budget": hardware.budget}


def survey(setups: list[Setup]) -> dict[str, Any]:
    """The device's ceilings, the bytes that each engine needs, and why any cannot run."""
    keep_torch_out()
    needs, outcomes = {}, {}
    for name, keywords, _ in setups:
        try:
            config = EngineConfig.from_keywords(keywords | {"gpu_memory_utilization": _USABLE})
            plan = make_plan(config)
        except SetupError as error:
            outcomes[name] = f"not run: {error}"
            continue
        on_gpu = plan.hardware.platform == "gpu"
        needs[name] = min(plan.memory.total + on_gpu * _SPARE, plan.hardware.budget)
    ceilings = {"copy_bandwidth": measure_copy_bandwidth(), "matmul_rate": measure_matmul_rate()}
    return {**ceilings, "needs": needs, "outcomes": outcomes}


def pack(needs: dict[str, int], budget: int) -> list[list[str]]:
    """Each goes in the first wave that has room for it."""
    waves: list[list[str]] = []
    for name in needs:
        for wave in waves:
            if sum(needs[member] + _CONTEXT for member in [*wave, name]) <= budget:
                wave.append(name)
                break
        else:
            waves.append([name])
    return waves


@contextlib.contextmanager
def workers_until(deadline: float, count: int) -> Iterator[list[Worker]]:
    """At the deadline they are killed, and whatever waits for one raises."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in range(count)]
        for worker in workers:
            timer = threading.Timer(deadline - time.monotonic(), worker.kill)
            stack.callback(worker.kill)
            stack.callback(timer.cancel)
            timer.start()
        yield workers


def run_wave(setups: list[Setup], results: dict[str, Any], out: Path, deadline: float) -> None:
    """Add their figures and outcomes to `results`. One that fails stops no other."""
    outcomes, on_gpu, began = results["outcomes"], results["platform"] == "gpu", time.monotonic()

    @contextlib.contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with (out / f"{name}.log").open("a") as log:
                traceback.print_exc(file=log)
            cause = (str(error).splitlines() or [repr(error)])[0]
            outcomes[name] = OUT_OF_TIME if time.monotonic() >= deadline else f"failed: {cause}"

    def warm_up(name: str, worker: Worker) -> None:
        with noting_failure(name):
            worker.call("warm_up")
            results["ready_seconds"][name] = seconds = time.monotonic() - began
            print(f"{name}: ready after {seconds:.0f} s", flush=True)

    with ThreadPoolExecutor(len(setups)) as pool, workers_until(deadline, len(setups)) as workers:
        compiling = []
        for setup, worker in zip(setups, workers, strict=True):
            if on_gpu:
                share = _USABLE * results["needs"][setup.name] / results["budget"]
                setup = setup._replace(keywords=setup.keywords | {"gpu_memory_utilization": share})
            peer = functools.partial(Transformers, on_gpu=on_gpu)
            with noting_failure(setup.name):
                worker.evaluate(_prepare, out / f"{setup.name}.log")
                worker.create(functools.partial(peer if setup.name == PEER else Jspec, setup))
                compiling.append(pool.submit(warm_up, setup.name, worker))
        for future in compiling:
            future.result()

        for (name, _, cases), worker in zip(setups, workers, strict=True):
            if name in outcomes:
                continue
            for case in cases:
                with noting_failure(name):
                    figures = worker.call("measure", case, out / "traces")
                    results[PEER if name == PEER else "jspec"][case.name] = figures
                    rate = figures["tokens_per_second"]
                    print(f"{name}: {case.name}: {rate:,.0f} tokens/s", flush=True)
            outcomes.setdefault(name, "passed")


def _prepare(log: Path | None) -> None:
    """Before JAX starts in a worker, whose share of memory is then its engine's to set."""
    for name in _MEMORY_VARIABLES:
        os.environ.pop(name, None)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # A pool that grows can double.
    if log is not None:
        with log.open("w") as file:
            for descriptor in 1, 2:
                os.dup2(file.fileno(), descriptor)
