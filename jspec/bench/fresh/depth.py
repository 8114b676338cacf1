"""How the compiling that comes before the first token grows with the number of layers."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jspec.api.config import EngineConfig
from jspec.bench.fresh.setup import Setup
from jspec.engine.dispatch import Dispatcher
from jspec.executor.runner import Runner
from jspec.loader.hf import keep_torch_out
from jspec.loader.model import read_config
from jspec.methods.learned import open_target
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.utils.child import Child
from jspec.utils.console import align, progress

HELP = "time the compiling before the first token, for the target with 8 layers and with 80"
_DEPTHS = 8, 80


def measure(setup: Setup) -> dict[str, Any]:
    config, keywords = read_config(open_target(setup.plan.config)[1]), setup.keywords
    figures = {}
    for layers in progress("Compiling", iterable=_DEPTHS):
        with Child() as child:
            figures[str(layers)] = child.call(_in_new_process, config, keywords, layers)
    return figures


def lines(figures: dict[str, Any]) -> list[str]:
    rows = [["Compiling before the first token", "time", "CPU time"]]
    for layers, each in figures.items():
        rows.append(
            [f"{layers} layers", f"{each['seconds']:.1f} s", f"{each['cpu_seconds']:.1f} s"]
        )
    few, many = (each["cpu_seconds"] for each in figures.values())
    return [*align(rows), f"  the deeper takes {many / few:.2f}x the CPU time"]


def time_compiling(
    config: dict[str, Any], keywords: dict[str, Any], layers: int, hardware: Hardware | None = None
) -> dict[str, float]:
    """For the model in `config` at another depth. It is never loaded, and so need not fit."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_with_depth(config, layers)))
        own: dict[str, Any] = {"model": folder, "load_format": "dummy", "speculative_config": None}
        own |= {"revision": None, "max_model_len": None, "num_gpu_blocks_override": 1024}
        engine = EngineConfig.from_keywords(keywords | own)
        found = hardware or Hardware.of(engine)
        plan = make_plan(engine, replace(found, budget=2**50))
    runner = Runner(plan)
    first = Dispatcher(plan, runner.compiler).first_programs()[0]
    began, cpu_began = time.perf_counter(), time.process_time()
    runner.prepare(programs := [*runner.state_ops, first])
    for program in programs:
        runner.compiler.result(program)
    return {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_began}


def _in_new_process(*arguments: Any) -> dict[str, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    keep_torch_out()
    return time_compiling(*arguments)


def _with_depth(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Lists with an entry for each layer are repeated."""
    if "text_config" in config:
        return config | {"text_config": _with_depth(config["text_config"], layers)}
    key = "n_layer" if "n_layer" in config else "num_hidden_layers"
    by_layer = {
        name: (entries * layers)[:layers]
        for name, entries in config.items()
        if name.endswith(("_types", "rope_layers")) and isinstance(entries, list)
    }
    return config | by_layer | {key: layers}
