"""How much of a GPU is ours, with a stand-in for one of 1000 bytes, and which kernels run."""

import os
import sys
from types import SimpleNamespace

import jax
import pytest

from jspec import dry_run
from jspec.api.config import EngineConfig
from jspec.plan import hardware, make_plan
from jspec.utils.errors import SetupError
from tests import tiny

SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture
def find(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "MEM_FR" not in k})

    def find(utilization, *, started, in_use=0):
        def stats():
            limit = round(1000 * float(os.environ.get(SHARE, 0.75)))
            return {"bytes_limit": limit, "bytes_in_use": in_use}

        device = SimpleNamespace(platform="gpu", memory_stats=stats)
        monkeypatch.setattr(hardware.jax, "local_devices", lambda: [device])
        monkeypatch.setattr(hardware, "backends_are_initialized", lambda: started)
        return hardware.Hardware.find(utilization).budget

    return find


def test_the_first_llm_sets_the_limit_and_later_ones_stay_inside_it(find, caplog):
    assert find(0.9, started=False) == 900
    assert find(0.5, started=True) == 500
    assert find(0.5, started=True, in_use=800) == 100
    assert not caplog.records


def test_a_limit_that_jax_has_fixed_is_used_and_reported(find, caplog):
    assert find(0.9, started=True) == 750
    assert "already limited to 75%" in caplog.text


def choose(name, kernels):
    config = EngineConfig(model="m", kernels=kernels)
    return hardware.Hardware.named(name, 0.9).choose_kernels(config)


def test_each_device_gets_its_own_kernels():
    assert [choose(name, "auto") for name in ("H100", "v5e")] == ["pallas", "tpu"]
    assert [choose("v6e", name) for name in ("pallas", "interpret")] == ["tpu", "interpret"]
    assert choose("H100", "mosaic_gpu") == "mosaic_gpu"
    with pytest.raises(SetupError, match=r"needs a Hopper GPU.* B200"):
        choose("B200", "mosaic_gpu")


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        ("nvidia2 nvidia3 nvidiactl vfio/96 vfio/vfio accel/accel0", {"cuda": 2}),
        ("accel0 accel1", {"tpu": 2}),
        ("vfio/0 vfio/1 vfio/96 vfio/vfio", {"tpu": 2}),
        ("null", {}),
    ],
)
def test_accelerators_are_found_by_their_files(tmp_path, files, counts):
    """Groups 0 and 1 are the chips of a v6e, and 96 is a network card."""
    made = {f"dev/{name}": "" for name in files.split()}
    for group, vendor in (0, "0x1ae0"), (1, "0x1ae0"), (96, "0x15b3"):
        made[f"sys/kernel/iommu_groups/{group}/devices/0000:00:04.0/vendor"] = f"{vendor}\n"
    for name, content in made.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert hardware.count_accelerators(tmp_path) == counts


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(accelerator, packages)` looks for devices where just those are installed."""

    def find(accelerator, packages, platforms=None):
        for package in f"jax=0.12.1 jaxlib=0.12.1 {packages}".split():
            name, version = package.split("=")
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            needs = 'Requires-Dist: libtpu==0.0.53.*; extra == "tpu"'
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}\n")
        values = jax.config.values | {"jax_platforms": platforms}
        monkeypatch.setattr(hardware, "count_accelerators", lambda: {accelerator: 1})
        monkeypatch.setattr(jax, "local_devices", lambda: cpus)
        monkeypatch.setattr(type(jax.config), "values", values)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return hardware.Hardware.find(0.9)

    cpus = jax.devices("cpu")
    return find


@pytest.mark.parametrize(
    ("accelerator", "packages", "said", "unsaid"),
    [
        ("cuda", "", 'pip install "jax[cuda13]', "tpu"),
        ("cuda", "jax_cuda12_plugin=0.12.1", "plugin for cuda12 did not start", "pip install"),
        ("tpu", "", 'pip install "jax[tpu]', "older"),
        ("tpu", "libtpu=0.0.21.1", 'Run: pip install "jax[tpu]==0.12.1"', "cuda"),
        ("tpu", "libtpu=0.0.54", "cannot use", "older"),
    ],
)
def test_an_accelerator_that_jax_cannot_drive_gets_the_command(
    machine, caplog, accelerator, packages, said, unsaid
):
    machine(accelerator, packages)
    assert said in caplog.text and unsaid not in caplog.text


@pytest.mark.parametrize(
    ("other", "command"),
    [
        ("", 'pip install "jax[cuda12]==0.12.1"'),
        ("jax_cuda13_plugin=0.12.1", "pip uninstall -y jax-cuda12-plugin jax-cuda12-pjrt"),
        (
            "jax_cuda13_plugin=0.9.0",
            "pip uninstall -y jax-cuda12-plugin jax-cuda12-pjrt"
            ' && pip install "jax[cuda13]==0.12.1"',
        ),
    ],
)
def test_a_stale_plugin_is_refused_with_the_command_that_leaves_one_good_one(
    machine, other, command
):
    with pytest.raises(SetupError, match=r"does not match jaxlib 0\.12\.1") as refusal:
        machine("cuda", f"jax_cuda12_plugin=0.7.2 {other}")
    assert str(refusal.value).endswith(f"Run: {command}")


def test_a_stale_plugin_does_not_matter_to_someone_who_asks_for_the_cpu(machine):
    assert machine("cuda", "jax_cuda12_plugin=0.7.2", "cpu").platform == "cpu"


@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [
        ("T4", "float16", "reference"),
        ("L4", "bfloat16", "pallas (attention: triton)"),
        ("A100-40GB", "bfloat16", "pallas (attention: triton)"),
        ("v5e", "bfloat16", "tpu (attention: tpu)"),
        ("v6e", "bfloat16", "tpu (attention: tpu)"),
    ],
)
def test_each_of_colabs_devices_gets_a_dtype_and_kernels_that_it_can_run(name, dtype, kernels):
    facts = dry_run(tiny.CONFIGS / "meta-llama--Llama-3.2-1B-Instruct", hardware=name).facts
    assert (facts["device"], facts["kernels"]) == (f"{name}, {dtype}", kernels)


@pytest.mark.parametrize(
    ("name", "options", "line"),
    [
        ("v6e", {}, "tpu (attention: tpu)"),
        ("v6e", {"block_size": 4}, "tpu (attention: reference)"),
        ("v6e", {"quantization": "int8"}, "tpu (attention: tpu; quantised weights: tpu)"),
        ("H100", {"kernels": "mosaic_gpu"}, "mosaic_gpu (attention: mosaic_gpu)"),
        ("H100", {"kernels": "mosaic_gpu", "kv_cache_dtype": "fp8"}, "(attention: triton)"),
    ],
)
def test_the_plan_says_which_attention_runs(name, options, line):
    model = tiny.CONFIGS / "meta-llama--Llama-3.2-1B-Instruct"  # Its heads are half a TPU's lanes.
    config = EngineConfig(model=model, load_format="dummy", **options)
    assert line in tiny.described(make_plan(config, hardware.Hardware.named(name, 0.9)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares the process's memory")
def test_a_cpus_plan_leaves_room_for_what_the_process_has_yet_to_take(target, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10 * 2**30))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=2**29))
    plan = dry_run(target, gpu_memory_utilization=0.5)
    assert plan.available == 5 * 2**30 + 2**29 and plan.memory["process"] >= 2**30
    assert "process" not in dry_run(target, hardware="H100").memory
