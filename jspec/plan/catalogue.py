"""Accelerators that can be planned for without having them."""

import re
from dataclasses import dataclass

from jspec.utils.errors import SetupError


@dataclass(frozen=True)
class Accelerator:
    """Stands in for a `jax.Device`."""

    device_kind: str
    platform: str
    gibibytes: float
    """What the driver reports, which is a little under the name plate."""
    compute_capability: str = ""


_KNOWN = [
    Accelerator("T4", "gpu", 14.7, "7.5"),
    Accelerator("L4", "gpu", 22.0, "8.9"),
    Accelerator("A10G", "gpu", 22.0, "8.6"),
    Accelerator("RTX3090", "gpu", 23.5, "8.6"),
    Accelerator("RTX4090", "gpu", 23.5, "8.9"),
    Accelerator("L40S", "gpu", 44.3, "8.9"),
    Accelerator("A100-40GB", "gpu", 39.4, "8.0"),
    Accelerator("A100", "gpu", 79.1, "8.0"),
    Accelerator("H100", "gpu", 79.1, "9.0"),
    Accelerator("H200", "gpu", 139.7, "9.0"),
    Accelerator("B200", "gpu", 178.3, "10.0"),
    Accelerator("v4", "tpu", 30.7),
    Accelerator("v5e", "tpu", 15.7),
    Accelerator("v5p", "tpu", 95.0),
    Accelerator("v6e", "tpu", 31.2),
]


def read_hardware(text: str) -> tuple[int, Accelerator]:
    """The count and the model in a description such as "16xH100"."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})x)?(.*)", str(text).lower(), re.DOTALL)
    assert match is not None
    for model in _KNOWN:
        if model.device_kind.lower() == match[2]:
            return int(match[1] or 1), model
    names = ", ".join(model.device_kind for model in _KNOWN)
    raise SetupError(
        f"The hardware {text!r} is not known. Write it like 16xH100, with one of: {names}."
    )
