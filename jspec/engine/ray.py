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
from jspec.plan.hardware import count_accelerators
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
    if config.nnodes > 1 or jax.distributed.is_initialized():
        return config
    if config.distributed_executor_backend and not asked:
        return config
    simulated = jax.config.values["jax_num_cpu_devices"]
    local = sum(count_accelerators().values()) or max(simulated, 0)
    if config.num_devices == 1:
        needed = asked and not local and _has_cluster()
    else:
        needed = asked or (local < config.num_devices and _has_cluster())
    if not needed:
        return config
    ray = _connect()
    here = ray.get_runtime_context().get_node_id()
    [own] = [node for node in ray.nodes() if node["NodeID"] == here]
    if (kind := _kind(own)) is None and simulated <= 0:
        _refuse_to_simulate([node for node in ray.nodes() if node["Alive"]], asked=asked)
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


def _kind(node: dict[str, Any]) -> str | None:
    return next((kind for kind in ("GPU", "TPU") if node["Resources"].get(kind)), None)


def _refuse_to_simulate(nodes: list[dict[str, Any]], *, asked: bool) -> None:
    """This node has no devices, and host 0 has to hold a part of the mesh."""
    able = [node["NodeManagerAddress"] for node in nodes if _kind(node)]
    if able or asked:
        raise SetupError(
            "This Ray node has no GPU or TPU, and the script's own node holds a part of the model. "
            f"Run it on one that has{f', such as {able[0]}' if able else ''}. To use this node's "
            'CPU, set distributed_executor_backend="mp".'
        )


def _has_cluster() -> bool:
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
