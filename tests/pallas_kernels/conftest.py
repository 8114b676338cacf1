"""These tests need no fixture from the folder above, so they also run without torch."""

import jax
import pytest
from jax._src import compiler

from jspec.pallas_kernels import acceptance, attention
from jspec.pallas_kernels.matmul import reference as matmul_reference
from tests.quick import UNOPTIMISED

ON_GPU = pytest.mark.gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(
    params=["reference", "interpret", "tpu_interpret", pytest.param("pallas", marks=ON_GPU)]
)
def kernels(request):
    return request.param


@pytest.fixture
def no_fallback(kernels, monkeypatch):
    """Fails a test in which a kernel hands its work to the reference."""
    if kernels != "reference":
        monkeypatch.delattr(attention.reference, "attend")
        monkeypatch.delattr(acceptance.reference, "sweep")
        monkeypatch.delattr(matmul_reference, "multiply")
        monkeypatch.delattr(matmul_reference, "multiply_groups")


@pytest.fixture(autouse=True)
def _unoptimised(monkeypatch):
    """Optimising is most of an interpreted kernel's time. A `jit` with options keeps its own."""
    usual = compiler.get_compile_options

    def quicker(*sizes, env_options_overrides=None, **others):
        options = env_options_overrides or UNOPTIMISED
        return usual(*sizes, env_options_overrides=options, **others)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(compiler, "get_compile_options", quicker)
