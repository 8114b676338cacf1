"""Every candidate of every kernel, compiled for GPUs and lowered for TPUs that are absent."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jspec.pallas_kernels.tuning.trial import Trial
from tests import tiny
from tests.compiled.gpus import absent_gpu
from tests.pallas_kernels.problems import MORE, ON_TPU, REAL, every_kernel

pytestmark = [pytest.mark.slow, pytest.mark.as_shipped]
OTHERS = "NVIDIA H100", "NVIDIA A100", "NVIDIA B200"


def inputs_of(problem, sharding=None):
    shapes = jax.eval_shape(problem.example, jax.random.key(0))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


@pytest.mark.parametrize(
    ("gpu", "problem"),
    [  # The L4 has the least shared memory.
        *(("NVIDIA L4", problem) for problem in REAL),
        *(tiny.extended("NVIDIA L4", problem) for problem in MORE),
        *(tiny.extended(gpu, problem) for gpu in OTHERS for problem in REAL + MORE),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_candidate_compiles(gpu, problem):
    mesh = Mesh(np.array(absent_gpu(gpu).devices), ("device",))
    inputs = inputs_of(problem, NamedSharding(mesh, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(every_kernel(problem)).lower(*inputs).compile()
    assert compiled.as_text().count("xla.gpu.triton") >= len(compiled.out_info)


@pytest.mark.parametrize("problem", ON_TPU, ids=lambda problem: type(problem).__name__)
def test_every_candidate_lowers_for_a_tpu(problem):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(every_kernel(problem)).trace(*inputs_of(problem))
        lowered = traced.lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") >= len(lowered.out_info)


def test_a_trial_times_a_quantised_product_in_one_launch_for_each_copy_of_its_inputs():
    problem = REAL[3]
    trial = Trial(problem, absent_gpu("NVIDIA H100").device, 2**32)
    text = trial.compile(problem.candidates()[0]).as_text()
    [name] = re.findall(r" while\(.*body=(%[\w.-]+)", text)
    [body] = [part for part in text.split("\n\n") if part.lstrip().startswith(f"{name} ")]
    assert body.count("xla.gpu.triton") == 6  # They make 128 MiB.
    assert not re.findall(r"= \w+\[\d[\d,]*\]\S* (?:fusion|copy)\(", body)
