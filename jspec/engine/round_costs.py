"""Keeps what rounds cost beside the compile cache, so that the next process need not try them all.

They are only a first guess. A file that cannot be read or written therefore goes unmentioned.
"""

import contextlib
import hashlib
import json
import math
import os
import threading

import fsspec
import jax
from numpy._core._multiarray_umath import __cpu_features__

from jspec.engine.draft_control import Budget, Ratios
from jspec.executor.disk_cache import cache_folder
from jspec.plan import Plan

_VERSION = 2
_CHANGE = 0.1  # A ratio that has moved by less is not written again.


class RoundCosts:
    """One file for each set-up and kind of machine: a list of [rows, drafts, nodes, ratio]."""

    def __init__(self, plan: Plan, setup: str) -> None:
        machine = plan.hardware.device.device_kind, os.cpu_count(), __cpu_features__
        facts = setup, machine, os.environ.get("XLA_FLAGS"), jax.__version__
        name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        self.url = f"{cache_folder().rstrip('/')}/round-costs-v{_VERSION}/{name}.json"
        self.ratios: Ratios = {}
        with contextlib.suppress(Exception), fsspec.open(self.url) as file:
            self.ratios = {
                (rows, Budget(drafts, nodes)): float(ratio)
                for rows, drafts, nodes, ratio in json.load(file)
                if 0 < ratio < math.inf
            }
        self._written, self._writer = dict(self.ratios), threading.Thread()

    def save(self) -> None:
        """In the background, if anything has changed. Plain decoding alone says nothing."""
        changed = (
            budget.drafts and abs(self._written.get((rows, budget), 0) / ratio - 1) > _CHANGE
            for (rows, budget), ratio in self.ratios.items()
        )
        if any(changed) and not self._writer.is_alive():
            self._written = dict(self.ratios)
            self._writer = threading.Thread(target=self._write, name="jspec-round-costs")
            self._writer.start()

    def _write(self) -> None:
        with contextlib.suppress(Exception), fsspec.open(self.url, "w") as file:
            json.dump([[rows, *k, ratio] for (rows, k), ratio in self._written.items()], file)
