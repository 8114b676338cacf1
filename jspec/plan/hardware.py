"""The device: how much of it may be used, and which dtype and kernels it can run."""

import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax._src.xla_bridge import backends_are_initialized

from jspec.api.config import EngineConfig
from jspec.pallas_kernels import Kernels, has_bfloat16, has_mosaic_gpu, has_pallas
from jspec.plan.catalogue import Accelerator, read_hardware
from jspec.plan.plugins import advise, check_plugin
from jspec.sharding import Sharding, make_mesh
from jspec.utils.console import format_bytes, notice
from jspec.utils.errors import SetupError

_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_JAX_SHARE = 0.75  # Of a GPU, unless one of those variables is set when JAX starts.
PROCESS_BYTES = 3 * 2**29  # Python and its libraries, the compiler, and the programs' pieces.
_GOOGLE = "0x1ae0"  # As a vendor of PCI devices.


def count_accelerators(root: Path = Path("/")) -> dict[str, int]:
    """This host's, by the extra that drives them. JAX is not started."""
    gpus, tpus = (len([*root.glob(f"dev/{name}[0-9]*")]) for name in ("nvidia", "accel"))
    for group in root.glob("dev/vfio/[0-9]*"):  # Later TPUs are here, and other devices may be.
        vendors = root.glob(f"sys/kernel/iommu_groups/{group.name}/devices/*/vendor")
        tpus += any(vendor.read_text().strip() == _GOOGLE for vendor in vendors)
    return {extra: count for extra, count in (("cuda", gpus), ("tpu", tpus)) if count}


def claim_memory(utilization: float, cpu_devices: int) -> float | None:
    """Unless JAX has started, have it take `utilization` of each GPU. Returns the share, if known.

    Without an accelerator, the CPU is made to stand for `cpu_devices` devices.
    """
    share = next((float(os.environ[v]) for v in _SHARE_VARIABLES if v in os.environ), None)
    if backends_are_initialized():
        return share
    simulated = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if cpu_devices > 1 and not simulated and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if share is None:
        os.environ[_SHARE_VARIABLES[0]] = str(utilization)
    return share or utilization


def _local_devices(ids: Sequence[int] | None, wanted: int) -> list[Any]:
    local = jax.local_devices()
    if ids is None:
        return local
    if not (all(i in range(len(local)) for i in ids) and len(set(ids)) == len(ids) == wanted):
        raise SetupError(
            f"device_ids is {ids!r:.80}, and the parallel sizes come to {wanted}. Give so many "
            f"different numbers from 0 to {len(local) - 1}."
        )
    return [local[int(i)] for i in ids]


@dataclass(frozen=True)
class Hardware:
    device: Any
    budget: int
    """Bytes that this engine may allocate."""
    held: int = 0
    """Bytes that other arrays of this process hold on the device."""
    count: int = 1
    devices: tuple[Any, ...] | None = None
    """All `count` of them, if there are several and they are really there."""

    @classmethod
    def named(cls, description: str, utilization: float) -> Self:
        """Hardware to plan for, such as "16xH100"."""
        count, model = read_hardware(description)
        return cls(model, int(model.gibibytes * 2**30 * utilization), count=count)

    @classmethod
    def find(
        cls,
        utilization: float,
        wanted: int = 1,
        ids: Sequence[int] | None = None,
        *,
        everywhere: bool = False,
    ) -> Self:
        """JAX's default devices: this host's, or those of `everywhere` that it has joined."""
        platforms = jax.config.values["jax_platforms"]
        accelerators = {} if platforms == "cpu" else count_accelerators()
        for kind in accelerators:
            check_plugin(kind)
        share, local = claim_memory(utilization, wanted), _local_devices(ids, wanted)
        for kind in accelerators if local[0].platform == "cpu" and not platforms else ():
            notice(f"JAX cannot use this machine's accelerator, only its CPU. {advise(kind)}")
        devices = tuple(jax.devices() if everywhere else local)
        if everywhere and wanted != len(devices):
            raise SetupError(
                f"The hosts have {len(devices)} devices, and the mesh has {wanted}. Make the "
                f"product of the parallel sizes {len(devices)}."
            )
        used = [cls._measure(device, utilization, share) for device in local[:wanted]]
        least = min(used, key=lambda hardware: hardware.budget)
        budget = least.budget // len(used) if devices[0].platform == "cpu" else least.budget
        return cls(local[0], budget, least.held, len(devices), devices)

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls.find(config.gpu_memory_utilization, config.num_devices, config.device_ids)

    @classmethod
    def _measure(cls, device: Any, utilization: float, share: float | None) -> Self:
        stats = device.memory_stats()
        if not stats:
            to_come = max(PROCESS_BYTES - psutil.Process().memory_info().rss, 0)
            available = int(psutil.virtual_memory().available * utilization)
            return cls(device, max(available - to_come, 0))

        if stats["bytes_in_use"]:
            gc.collect()  # A dropped LLM may be waiting for it.
        limit, held = stats["bytes_limit"], device.memory_stats()["bytes_in_use"]
        share = (share or _JAX_SHARE) if device.platform == "gpu" else 1.0
        if utilization > share:
            notice(
                f"JAX is already limited to {share:.0%} of the GPU ({format_bytes(limit)}), so "
                f"gpu_memory_utilization={utilization} is cut to that. To get more, create the "
                f"LLM before any other use of JAX, or set {_SHARE_VARIABLES[0]}."
            )
        return cls(device, min(limit - held, int(limit / share * utilization)), held)

    @property
    def platform(self) -> str:
        return str(self.device.platform)

    def choose_split(self, config: EngineConfig) -> Sharding:
        stages, ways = config.pipeline_parallel_size, config.tensor_parallel_size
        if config.num_devices > self.count:
            remedy = "Lower them, or add hosts with nnodes."
            if self.platform == "cpu":
                remedy = f"Lower them, or set JAX_NUM_CPU_DEVICES={config.num_devices} to simulate."
            raise SetupError(
                f"The tensor, pipeline and data parallel sizes need {config.num_devices} devices, "
                f"but JAX has {self.count}. {remedy}"
            )
        devices = None if isinstance(self.device, Accelerator) else self.devices or [self.device]
        mesh = make_mesh(devices, stages, ways, config.data_parallel_size)
        return Sharding.over(mesh, whole_experts=config.enable_expert_parallel)

    def choose_dtype(self, config: EngineConfig, stored: Any) -> np.dtype:
        """`stored` is the dtype named in the checkpoint's config, if any."""
        name = config.dtype
        if name == "auto":
            name = stored if stored in ("bfloat16", "float16") else "float32"
        if name == "bfloat16" and not has_bfloat16(self.device):
            cause = f"The {self.device.device_kind} has no bfloat16"
            if config.dtype != "auto":
                raise SetupError(f'{cause}. Set dtype to "float16" or "float32".')
            notice(f"{cause} and cannot run the Pallas kernels: using float16 and plain jnp.")
            name = "float16"
        return jnp.dtype(name)

    def choose_kernels(self, config: EngineConfig) -> Kernels:
        wanted = config.kernels
        if self.platform == "tpu" and wanted in ("auto", "pallas"):
            return "tpu"
        if wanted == "auto":
            return "pallas" if has_pallas(self.device) else "reference"
        if wanted == "pallas" and not has_pallas(self.device):
            raise SetupError(
                "The Pallas kernels need an NVIDIA GPU from the A100 on, or a TPU, and this "
                f'device is a {self.device.device_kind}. Set kernels to "auto".'
            )
        if wanted == "mosaic_gpu" and not has_mosaic_gpu(self.device):
            raise SetupError(
                "The Mosaic GPU kernel needs a Hopper GPU, such as the H100, and this device is a "
                f'{self.device.device_kind}. Set kernels to "auto".'
            )
        return wanted
