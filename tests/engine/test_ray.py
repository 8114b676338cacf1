"""Which node may lead, on a cluster that is only described. No Ray is started."""

from types import SimpleNamespace

import jax
import pytest

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.engine import ray


@pytest.fixture
def spread(monkeypatch):
    def run(head, worker, *, local=0, **options):
        nodes = [
            {"NodeID": n, "NodeManagerAddress": f"node-{n}", "Alive": True, "Resources": resources}
            for n, resources in enumerate([head, worker])
        ]
        context = SimpleNamespace(get_node_id=lambda: 0)
        cluster = SimpleNamespace(nodes=lambda: nodes, get_runtime_context=lambda: context)
        monkeypatch.setattr(ray, "_connect", lambda: cluster)
        monkeypatch.setattr(ray, "_has_cluster", lambda: True)
        monkeypatch.setattr(ray, "count_accelerators", lambda: {"tpu": local})
        values = jax.config.values | {"jax_num_cpu_devices": -1}
        monkeypatch.setattr(type(jax.config), "values", values)
        return ray.spread_on_ray(EngineConfig(model="m", **options))

    return run


@pytest.mark.parametrize("kind", ["GPU", "TPU"])
@pytest.mark.parametrize(("backend", "ways"), [("ray", 8), ("ray", 1), (None, 8)])
def test_a_head_without_devices_is_refused(spread, kind, backend, ways):
    with pytest.raises(SetupError, match=r"no GPU or TPU.* such as node-1"):
        spread({}, {kind: 8}, distributed_executor_backend=backend, tensor_parallel_size=ways)


def test_the_cpu_is_used_if_that_is_asked_for_or_all_there_is(spread):
    options = {"tensor_parallel_size": 8}
    assert spread({}, {"GPU": 8}, distributed_executor_backend="mp", **options).nnodes == 1
    assert spread({}, {}, **options).nnodes == 1
    with pytest.raises(SetupError, match="no GPU or TPU"):
        spread({}, {}, distributed_executor_backend="ray", **options)


def test_a_host_with_too_few_tpus_turns_to_ray(spread):
    assert spread({"TPU": 4}, {"TPU": 4}, local=4, tensor_parallel_size=4).nnodes == 1
    with pytest.raises(SetupError, match="needs 16 devices, in whole nodes of 4"):
        spread({"TPU": 4}, {"TPU": 4}, local=4, tensor_parallel_size=16)
