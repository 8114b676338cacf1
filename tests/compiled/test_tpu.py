"""Whole programs, at full size, compiled for TPUs that need not be present.

Only one process at a time can load libtpu, so run this file with `-n0`.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.decode.burst import burst
from jspec.pallas_kernels import (
    KVPages,
    Packed,
    matmul,
    paged_attention,
    storage_width,
    write_pages,
)
from jspec.plan.catalogue import read_hardware
from jspec.plan.hardware import Hardware
from tests.compiled import programs as compiling
from tests.compiled.programs import ATTENTIONS, compile_program, first_layers, plan_on, prefill

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]

NO_METADATA_SERVER = {  # With these, libtpu asks the network nothing.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
}


@pytest.fixture(autouse=True)
def libtpu(monkeypatch):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs -n0")
    for name, value in NO_METADATA_SERVER.items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("libtpu", reason="needs the tpu extra")


@functools.cache
def absent_tpu(name, count=1):
    devices = tuple(get_topology_desc(f"{name}:2x2", "tpu").devices[:count])
    budget = int(0.9 * read_hardware(name)[1].gibibytes * 2**30)
    return Hardware(devices[0], budget, count=count, devices=devices)


def count_kernels(text, name):
    return len(re.findall(rf'"tpu_custom_call".*op_name="[^"]*/{name}/pallas_call', text))


def array(shape, dtype):
    mesh = Mesh(np.array(absent_tpu("v5e").devices), ("x",))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))


def text_of(function, *arguments, **options):
    with jax.sharding.use_abstract_mesh(array((), jnp.int32).sharding.mesh.abstract_mesh):
        return jax.jit(function, **options).lower(*arguments).compile().as_text()


@pytest.mark.parametrize(
    ("tpu", "ways", "function", "rows", "features"),
    [("v6e", 1, burst, 8, {"sampled": True}), ("v5e", 2, prefill, 2, {})],
)
def test_qwen3_compiles_with_its_kernels(tpu, ways, function, rows, features):
    models, hardware = ("Qwen--Qwen3-8B", "Qwen--Qwen3-0.6B"), functools.partial(absent_tpu, tpu)
    plan = plan_on(hardware, *models, tensor_parallel_size=ways, max_num_seqs=32)
    text = compile_program(plan, function, rows, **features).as_text()
    assert count_kernels(text, "paged_attention") >= ATTENTIONS[function]
    assert count_kernels(text, "acceptance") == (function is burst)


@pytest.mark.parametrize(("tpu", "function", "rows"), [("v5e", burst, 1), ("v6e", prefill, 1)])
def test_four_quantised_layers_of_experts_compile_with_their_kernels(tmp_path, tpu, function, rows):
    folder = first_layers("Qwen--Qwen3-30B-A3B-FP8", tmp_path)
    hardware = functools.partial(absent_tpu, tpu)
    plan = plan_on(hardware, folder, "ngram", kv_cache_dtype="fp8", kernels="pallas")
    text = compile_program(plan, function, rows).as_text()
    assert count_kernels(text, "paged_attention") >= 3
    # Three stacks of experts and, for a burst's few rows, the four projections.
    assert count_kernels(text, "grouped_matmul") >= (4 * 7 if function is burst else 3 * 3)


@pytest.mark.parametrize(
    ("heads", "dim", "storage", "page_size"),
    [
        (1, 512, jnp.bfloat16, 16),
        (2, 256, jnp.bfloat16, 8),
        (2, 128, jnp.uint8, 16),
        (12, 64, jnp.bfloat16, 128),
        (1, 128, jnp.float32, 24),
    ],
)
def test_no_layout_of_pages_is_copied(heads, dim, storage, page_size):
    def attend(pages, new, table, starts):
        pages = write_pages(pages, new, new, table, starts, starts)
        return pages, paged_attention(new, pages, table, starts, starts, scale=1, kernels="tpu")

    part = array((2**19 // page_size, page_size, heads, storage_width(dim, "tpu")), storage)
    new = array((256, 6, heads, dim), jnp.float32 if storage == jnp.float32 else jnp.bfloat16)
    # The longest rows that it takes. Together they are 32 times the size of scalar memory.
    where = array((256, 2**15), jnp.int32), array((256,), jnp.int32)
    text = text_of(attend, KVPages(part, part), new, *where, donate_argnums=0)
    assert count_kernels(text, "paged_attention") == 1
    assert not compiling.copied_caches(text, part)


@pytest.mark.parametrize(
    ("kind", "group_size", "scales"),
    [("int8", 1024, jnp.bfloat16), ("int4", 32, jnp.float16), ("nvfp4", 16, jnp.uint8)],
)
def test_each_format_compiles(kind, group_size, scales):
    codes = array((600, 1024), jnp.int8) if kind == "int8" else array((600, 512), jnp.uint8)
    scales = array((600, 1024 // group_size), scales)
    zeros = array(scales.shape, jnp.int8) if kind == "int4" else None
    weight = Packed(codes=codes, scales=scales, zeros=zeros, kind=kind, group_size=group_size)
    text = text_of(
        functools.partial(matmul, kernels="tpu"), array((256, 1024), jnp.bfloat16), weight
    )
    assert count_kernels(text, "grouped_matmul") == 1


def test_the_checks_see_what_they_look_for():
    def careless(weight, pages):
        return weight.T, pages.swapaxes(0, 1), jax.device_put(weight[0], jax.memory.Space.Host)

    weight, pages = array((4096, 1024), jnp.bfloat16), array((999, 16, 8, 128), jnp.bfloat16)
    text = text_of(careless, weight, pages)
    assert compiling.copied_weights(text, [weight])
    assert compiling.copied_caches(text, pages)
    assert compiling.host_transfers(text)
