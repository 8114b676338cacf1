"""A profiler trace, and what is read back from it: the device's idle share, and its kernels."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

_DECODING = "first tokens"


def tracing(folder: Path) -> contextlib.AbstractContextManager[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host, and so make the device wait.
    return jax.profiler.trace(folder, profiler_options=options)


def mark_decoding() -> None:
    with jax.profiler.TraceAnnotation(_DECODING):
        pass


def idle_share(folder: Path) -> float | None:
    """In the newest trace, from the mark to the last operation. None if none came after it."""
    operations, began = _read(folder)
    return uncovered_share(((event.start_ns, event.end_ns) for event in operations), began)


def kernel_times(folder: Path) -> list[dict[str, Any]]:
    """Longest first. Kernels whose names differ only in the compiler's numbering count as one."""
    spans = defaultdict(list)
    for event in _read(folder)[0]:
        spans[re.sub(r"([._]+\d+)+$", "", event.name)].append(event.duration_ns)
    ordered = sorted(spans.items(), key=lambda item: -sum(item[1]))
    return [{"name": name, "count": len(ns), "seconds": sum(ns) / 1e9} for name, ns in ordered]


def _read(folder: Path) -> tuple[list[Any], float]:
    """The newest trace's operations, and the time of its mark."""
    file = max(folder.glob("plugins/profile/*/*.xplane.pb"))
    planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)
    on_host = [e for p in planes if p.name.startswith("/host") for n in p.lines for e in n.events]
    device = next((plane for plane in planes if plane.name.startswith("/device")), None)
    if device is None:
        operations = [event for event in on_host if "hlo_op" in dict(event.stats)]
    else:  # Its other lines hold spans around whole programs.
        lines = [line for line in device.lines if line.name.startswith(("Stream", "XLA Ops"))]
        operations = [event for line in lines for event in line.events]
    return operations, next(event.start_ns for event in on_host if event.name == _DECODING)


def uncovered_share(spans: Iterable[tuple[float, float]], began: float) -> float | None:
    """Of the time from `began` to the end of the last span. Spans may overlap."""
    gaps, reached = 0.0, began
    for start, end in sorted(spans):
        gaps += max(start - reached, 0)
        reached = max(reached, end)
    return gaps / (reached - began) if reached > began else None
