"""Starts the other hosts on an existing Ray cluster. The calling process is host 0."""

import importlib.util
import math
import os
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jspec.api.config import EngineConfig
from jspec.engine.start import start_engine
from jspec.executor.cluster import check_jax_has_not_started
from jspec.utils.errors import SetupError
from jspec.utils.extras import require

_START_SECONDS = 120
_workers: list[Any] = []  # Ray ends an actor that nothing refers to.


class _Worker:
    def ready(self) -> None:
        """Reaching this shows that the node can import jspec."""

    def follow(self, config: EngineConfig) -> None:
        try:
            start_engine(config)
        finally:
            sys.modules["ray"].actor.exit_actor()  # Which gives the node's devices back.


def spread_on_ray(config: EngineConfig) -> EngineConfig:
    """Start the other hosts if Ray is wanted or needed. Returns the config for this one."""
    asked = config.distributed_executor_backend == "ray"
    if config.num_devices == 1 or config.nnodes > 1 or jax.distributed.is_initialized():
        return config
    simulated = jax.config.values["jax_num_cpu_devices"]
    if not asked and (config.distributed_executor_backend or not _needs_ray(config, simulated)):
        return config
    ray = _connect()
    here = ray.get_runtime_context().get_node_id()
    [own] = [node for node in ray.nodes() if node["NodeID"] == here]
    kind = next((kind for kind in ("GPU", "TPU") if own["Resources"].get(kind)), None)
    each = (
        int(own["Resources"][kind]) if kind else simulated if simulated > 0 else config.num_devices
    )
    hosts = math.ceil(config.num_devices / each)
    others = [
        node["NodeID"]
        for node in ray.nodes()
        if node["Alive"]
        and node["NodeID"] != here
        and (not kind or node["Resources"].get(kind) == each)
    ][: hosts - 1]
    if hosts == 1:
        return config
    if len(others) + 1 < hosts or config.num_devices % each:
        raise SetupError(
            f"The mesh needs {config.num_devices} devices, in whole nodes of {each} like this one, "
            f"and Ray has {len(others) + 1} of those. Add nodes, or change the parallel sizes."
        )

    check_jax_has_not_started()
    address = own["NodeManagerAddress"]
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    config = replace(config, nnodes=hosts, master_addr=address, master_port=port)
    needs = {"num_gpus": each} if kind == "GPU" else {"resources": {kind: each} if kind else {}}
    pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    actor = ray.remote(_Worker)
    workers = [
        actor.options(scheduling_strategy=pin(node, False), **needs).remote() for node in others
    ]
    try:
        ray.get([worker.ready.remote() for worker in workers], timeout=_START_SECONDS)
    except ray.exceptions.RayError as error:
        raise SetupError(
            f"Ray could not start jspec on the other nodes ({str(error)[-300:]}). Install it "
            "there, and see that their devices are free."
        ) from error
    for rank, worker in enumerate(workers, 1):
        worker.follow.remote(replace(config, node_rank=rank))
    _workers.extend(workers)
    return config


def _needs_ray(config: EngineConfig, simulated: int) -> bool:
    """Whether this host is too small, and a cluster is configured. JAX must not be started."""
    local = len([*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("accel[0-9]*")])
    if not 0 < (local or simulated) < config.num_devices:
        return False
    if "JAX_NUM_PROCESSES" in os.environ or importlib.util.find_spec("ray") is None:
        return False
    started = Path(
        os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster"
    )
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return connected or "RAY_ADDRESS" in os.environ or started.exists()


def _connect() -> Any:
    require("ray", "ray", purpose="distributed_executor_backend='ray'")
    import ray
    import ray.util.scheduling_strategies

    try:
        if not ray.is_initialized():
            ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
    except ConnectionError as error:
        raise SetupError(
            f"Cannot reach a Ray cluster ({error}). Start one, or set "
            'distributed_executor_backend="mp" to stay on this host.'
        ) from error
    return ray
