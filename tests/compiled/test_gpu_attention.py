"""Attention alone, at real sizes, compiled for GPUs that need not be present."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.pallas_kernels import Branches, KVPages, paged_attention
from jspec.pallas_kernels.attention.problem import Attention
from tests import tiny
from tests.compiled.gpus import absent_gpu

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]
HEADS = {  # Query heads, key heads, and the sizes of a key and of a value.
    "qwen3": (32, 8, 128, 128),
    "qwen3_next": (16, 2, 256, 256),
    "gpt_oss": (64, 8, 64, 64),
    "latent": (128, 1, 64, 512),
}


def compiled(gpu, function, *arguments, **options):
    mesh = Mesh(np.array(absent_gpu(gpu).devices), ("x",))
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=whole), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*shapes).compile(options)


def inputs(model, rows, width, storage=jnp.bfloat16):
    heads, kv_heads, *dims = HEADS[model]
    pages = KVPages(*(jax.ShapeDtypeStruct((999, 16, kv_heads, dim), storage) for dim in dims))
    return jax.ShapeDtypeStruct((rows, width, heads, dims[0]), jnp.bfloat16), pages


@pytest.mark.parametrize(("rows", "width", "launches"), [(1, 1, 2), (1, 8, 2), (32, 128, 1)])
def test_nothing_is_launched_around_the_kernel_and_its_merge(tmp_path, rows, width, launches):
    def attend(sinks, *arguments):
        return paged_attention(*arguments, scale=0.1, kernels="pallas", window=128, sinks=sinks)

    where = np.zeros((rows, 512), np.int32), *np.zeros((2, rows), np.int32)
    arguments = np.zeros(64, np.float32), *inputs("gpt_oss", rows, width), *where
    compiled("NVIDIA H100", attend, *arguments, xla_dump_to=str(tmp_path))
    [listing] = tmp_path.glob("*thunk_sequence.txt")
    assert len(re.findall(r"^\d+: ", listing.read_text(), re.MULTILINE)) == launches


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kernels", "dim", "call"),
    [("mosaic_gpu", 256, "mosaic_gpu"), ("pallas", 256, "triton"), ("mosaic_gpu", 512, "triton")],
)
def test_capped_scores_and_wide_heads_compile(kernels, dim, call):
    pages = KVPages(*[jax.ShapeDtypeStruct((999, 16, 2, dim), jnp.bfloat16)] * 2)
    queries = jax.ShapeDtypeStruct((4, 8, 16, dim), jnp.bfloat16)
    where = np.zeros((4, 512), np.int32), *np.zeros((2, 4), np.int32)
    attend = functools.partial(paged_attention, scale=0.1, kernels=kernels, cap=50.0)
    text = compiled("NVIDIA H100", attend, queries, pages, *where).as_text()
    assert re.search(f'custom_call_target="[^"]*{call}', text)


@pytest.mark.parametrize(
    ("gpu", "model", "rows", "width", "storage"),
    [
        ("NVIDIA H100", "qwen3", 16, 128, jnp.bfloat16),
        *(("NVIDIA L4", model, 32, 128, jnp.bfloat16) for model in HEADS),
        ("NVIDIA L4", "latent", 32, 128, jnp.uint8),
        *(
            tiny.extended(f"NVIDIA {gpu}", model, *batch, storage)
            for gpu in ("A100", "H100", "B200")
            for model in HEADS
            for *batch, storage in [
                (1, 1, jnp.bfloat16),
                (4, 128, jnp.bfloat16),
                (4, 8, jnp.uint8),
            ]
        ),
    ],
)
def test_every_candidate_compiles(gpu, model, rows, width, storage):
    """An L4 has little shared memory. Its default must compile, and the tuner drops others."""
    mesh = Mesh(np.array(absent_gpu(gpu).devices), ("x",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        arrays = inputs(model, rows, width, storage)
        problem = Attention.of("pallas", *arrays, reach=4096, latent=model == "latent")
    assert problem.mosaic == ("H100" in gpu and model != "latent" and storage == jnp.bfloat16)
    example = jax.eval_shape(problem.example, jax.random.key(0))
    for candidate in problem.candidates()[: 1 if "L4" in gpu else None]:
        text = compiled(gpu, functools.partial(problem.run, candidate), *example).as_text()
        calls = set(re.findall(r'custom_call_target="[^"]*(triton|mosaic_gpu)', text))
        assert calls == {problem.kind(candidate)} - {"xla"}


@pytest.mark.parametrize(
    ("gpu", "kernels", "call"),
    [("NVIDIA H100", "mosaic_gpu", "mosaic_gpu"), ("NVIDIA L4", "pallas", "triton")],
)
def test_so_does_a_tree_in_a_window(gpu, kernels, call):
    def attend(branches, *arguments):
        options = {"scale": 0.1, "kernels": kernels, "window": 128}
        return paged_attention(*arguments, **options, branches=branches)

    where = np.zeros((2, 512), np.int32), *np.zeros((2, 2), np.int32)
    branches = Branches(where[1], np.zeros((2, 65, 64), bool))
    text = compiled(gpu, attend, branches, *inputs("qwen3", 2, 65), *where).as_text()
    assert re.search(f'custom_call_target="[^"]*{call}', text)
