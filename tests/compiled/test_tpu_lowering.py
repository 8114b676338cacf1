"""Whole programs, lowered for TPUs. That checks each kernel's blocks, and needs no libtpu."""

import functools
from dataclasses import replace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jspec.decode.burst import burst
from jspec.executor.compiler import Compiler
from jspec.executor.state_ops import allocate
from jspec.plan.hardware import Hardware
from tests import tiny
from tests.compiled.programs import first_layers, plan_on, prefill, program_for

pytestmark = pytest.mark.slow
KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}


@pytest.mark.parametrize(
    ("tpu", "function", "target", "kernels", "nodes"),
    [
        ("v6e", burst, "Qwen--Qwen3-8B", ["paged_attention", "acceptance"], 31),
        ("v5e", burst, "Qwen--Qwen3-30B-A3B-FP8", ["paged_attention", "grouped_matmul"], 0),
        ("v5e", prefill, "Qwen--Qwen3-30B-A3B-FP8", ["paged_attention", "grouped_matmul"], 0),
        tiny.extended("v6e", burst, "deepseek-ai--DeepSeek-V4-Flash", ["grouped_matmul"], 7),
    ],
)
def test_the_kernels_are_in_the_program(tmp_path, tpu, function, target, kernels, nodes):
    folder = first_layers(target, tmp_path)
    plan = plan_on(lambda _: Hardware.named(tpu, 0.9), folder, "ngram", max_num_seqs=8)
    plan = replace(plan, settings=replace(plan.settings, num_nodes=nodes))
    memory, key = plan.memory, program_for(plan, function, 8)
    modules = plan.target, plan.drafting.drafter
    sizes = {"layout": memory.layout, "max_length": memory.max_model_len}
    state, _ = jax.eval_shape(lambda: allocate(*modules, None, **sizes))
    program = functools.partial(burst, settings=key.settings)
    inputs = Compiler(plan).blank_inputs(key)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (*modules, state))
    mesh = plan.place.split.mesh
    device = AbstractDevice(KINDS[tpu], 1, "tpu")
    mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(program).trace(*shapes, *inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert all(f'kernel_name = "{name}"' in text for name in kernels)
    assert "callback" not in text
