"""These tests need no fixture from the folder above, so they also run without torch."""

import jax
import pytest

from jspec.pallas_kernels import acceptance, attention
from jspec.pallas_kernels.matmul import reference as matmul_reference
from tests import quick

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
    """Optimising is most of an interpreted kernel's time."""
    quick.unoptimise_jits(monkeypatch.setattr)
