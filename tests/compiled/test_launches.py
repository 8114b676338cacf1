"""How many kernels a layer launches in a round of one request, compiled for an H100."""

import functools
import re
from dataclasses import replace

import pytest

from jspec.decode.burst import burst
from tests import tiny
from tests.compiled.gpus import absent_gpu
from tests.compiled.programs import INT4, compile_program, first_layers, plan_on

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]

_CONTAINERS = {"kCommandBuffer", "kWhile", "kConditional", "kSequential"}


def launches(folder, model, depth, positions, nodes=0, **changes):
    """All of a burst's steps on the device, copies included. A loop's body counts once."""
    target = first_layers(model, folder / "model", depth, **changes)
    gpu = functools.partial(absent_gpu, "NVIDIA H100")
    plan = plan_on(gpu, target, "ngram", spec_tokens=max(positions - 1, 1))
    plan = replace(plan, settings=replace(plan.settings, num_drafts=positions - 1, num_nodes=nodes))
    compile_program(plan, burst, 1, folder / "dump")
    [listing] = folder.glob("dump/*burst*thunk_sequence_after_thunk_passes.txt")
    steps = re.findall(r"^ *\d+: (k\w+) +\[[^\]]*\] *(\S*)", listing.read_text(), re.MULTILINE)
    return [name or kind for kind, name in steps if kind not in _CONTAINERS]


def launches_a_layer(folder, model, positions, depths=(1, 3), **changes):
    """From the difference between two depths. Also gives the names of the deeper one's steps."""
    few, many = (launches(folder / str(n), model, n, positions, **changes) for n in depths)
    count = (len(many) - len(few)) / (depths[1] - depths[0])
    print(f"{count} launches a layer")
    return count, many


@pytest.mark.parametrize(
    ("quantization", "positions"),
    [(None, 1), tiny.extended(INT4, 8), tiny.extended(None, 8), tiny.extended(INT4, 1)],
    ids=["bfloat16-1", "int4-8", "bfloat16-8", "int4-1"],
)
def test_a_dense_layer(tmp_path, quantization, positions):
    count, names = launches_a_layer(
        tmp_path, "Qwen--Qwen3-8B", positions, (1, 2), quantization_config=quantization
    )
    assert count <= 11, names
    assert (names.count("add_and_norm"), names.count("cache_heads")) == (4, 2)
    assert any("matmul" in name for name in names) == bool(quantization)


@pytest.mark.parametrize("positions", [1, tiny.extended(8)])
def test_a_layer_of_experts(tmp_path, positions):
    count, names = launches_a_layer(tmp_path, "Qwen--Qwen3-30B-A3B-FP8", positions, (1, 2))
    assert count <= 16, names
    assert names.count("routing") == 2


@pytest.mark.parametrize("positions", [tiny.extended(1), 8])
def test_a_hybrids_mean_layer(tmp_path, positions):
    """The difference is one period: three layers of the delta rule, and one of attention."""
    count, names = launches_a_layer(
        tmp_path, "Qwen--Qwen3-Next-80B-A3B-Instruct", positions, (1, 5), quantization_config=INT4
    )
    assert count <= 22, names
    assert [names.count(name) for name in ("routing", "delta_rule", "cache_heads")] == [5, 4, 1]


@pytest.mark.parametrize(
    ("model", "depths", "changes", "chain"),
    [
        ("Qwen--Qwen3-8B", (1, 2), {}, 10),
        tiny.extended(
            "Qwen--Qwen3-Next-80B-A3B-Instruct", (1, 5), {"quantization_config": INT4}, 22
        ),
    ],
)
def test_a_tree_adds_one_launch_to_a_layer(tmp_path, model, depths, changes, chain):
    count, names = launches_a_layer(tmp_path, model, 8, depths, nodes=32, **changes)
    assert count <= chain + 1, names
    assert names.count("move_entries") == names.count("cache_heads") > 0
