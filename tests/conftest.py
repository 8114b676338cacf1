"""Tiny checkpoints and engines, made once and shared. Equal engines share compiled programs."""

import os
import tempfile

os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads spin, and starve other workers.
os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Programs compile sooner.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jspec-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name

import functools
import gc
import time
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jspec import LLM
from jspec.utils.console import notice
from tests import mtp, quick, tiny

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # Tracing makes millions of objects, and few of them are garbage.


_patches = pytest.MonkeyPatch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """This comes before any fixture, since an engine starts compiling as soon as it is made."""
    notice.cache_clear()
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    _patches.undo()
    keep = [name for name in ("adaptive", "background") if item.get_closest_marker(name)]
    if shipped := item.get_closest_marker("as_shipped"):
        keep += shipped.args or quick.COMPILING
    quick.simplify(keep, _patches.setattr)
    if "optimised" not in keep and jax.default_backend() == "cpu":
        # For child processes. This one reads the variable once, when it first compiles.
        jax.numpy.zeros(1)
        flags = (f"--{name}={str(value).lower()}" for name, value in quick.UNOPTIMISED.items())
        _patches.setenv("XLA_FLAGS", " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip())


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    _limit_mappings(int(time.process_time()))


@functools.lru_cache(1)
def _limit_mappings(_second):
    """A compiled program is hundreds of mappings, and Linux allows a process 65,530.

    Counting them takes longer than most tests, so it is done once in a second of work.
    """
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["reference", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def kernels(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("llama", vocab_size=8)` is the folder of a tiny random model. Do not edit it."""

    @functools.cache
    def make(model_type="llama", **options):
        return tiny.save(tmp_path_factory.mktemp(model_type), model_type, **options)

    return make


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    """`checkpoint`, with an MTP head in a file of its own."""

    @functools.cache
    def make(model_type, modules=1, **options):
        folder = tiny.save(tmp_path_factory.mktemp(model_type), model_type, **options)
        return mtp.add_head(folder, model_type, modules, **options)

    return make


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub(name, folder)` gives a checkpoint a Hub name, here and in child processes. Offline."""
    for name, value in ("HF_HUB_CACHE", str(tmp_path / "hub")), ("HF_HUB_OFFLINE", True):
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return functools.partial(tiny.publish, tmp_path / "hub")


@pytest.fixture
def smol(hub, checkpoint):
    """Tiny stand-ins for the models that the notebooks and the docs name."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}
    for size, noise in ("1.7B", 0), ("360M", 0), ("135M", 0.1):
        folder = checkpoint(**sizes, max_position_embeddings=1024, noise=noise)
        hub(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)


@pytest.fixture(scope="session")
def target(checkpoint):
    return checkpoint()


@pytest.fixture(scope="session")
def sibling(checkpoint):
    """The target with noise added, so that some of its drafts are right."""
    return checkpoint(noise=0.15)


@pytest.fixture(scope="session")
def make_llm(target):
    """`make_llm(drafter, k)` is a new engine on the tiny target."""

    def make(drafter=None, k=4, *, model=target, speculative=(), **options):
        if drafter is not None:
            keys = {"model": drafter, "num_speculative_tokens": k, **dict(speculative)}
            options["speculative_config"] = keys
        return LLM(model, **{"max_model_len": tiny.CONTEXT, "max_num_seqs": 4, **options})

    return make


@pytest.fixture(scope="session")
def plain(make_llm):
    return make_llm()


@pytest.fixture(scope="session")
def speculative(make_llm, sibling):
    return make_llm(sibling)


@pytest.fixture(scope="session")
def oracle(target):
    return tiny.Oracle(target)
