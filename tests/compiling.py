"""Compiles whole programs for devices that are absent, and reads what the compiler made."""

import json
import math

import numpy as np

from jspec.config import EngineConfig
from jspec.decode.burst import burst
from jspec.decode.prefill import prefill
from jspec.decode.state import Settings
from jspec.engine.packing import Packer
from jspec.engine.programs import Programs, allocate
from jspec.plan import make_plan
from jspec.plan.memory import size_of
from tests import tiny

INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


def plan_on(hardware, target, drafter, **options):
    """`hardware(count)` makes so many devices."""
    keywords = {"model": tiny.CONFIGS / target, "load_format": "dummy", "spec_tokens": 5, **options}
    drafter = drafter if drafter == "ngram" else tiny.CONFIGS / drafter
    config = EngineConfig.from_keywords({**keywords, "spec_model": drafter})
    return make_plan(config, hardware(config.num_devices))


def first_layers(name, folder, count=4, **changes):
    config = json.loads((tiny.CONFIGS / name / "config.json").read_text())
    per_layer = {k: v[:count] for k, v in config.items() if k.endswith("_types")}
    return tiny.copy(tiny.CONFIGS / name, folder, num_hidden_layers=count, **per_layer, **changes)


def compile_program(plan, function, rows, **features):
    programs, memory = Programs(plan.target, plan.drafting.drafter, plan.place), plan.memory
    layout = memory.layout
    state, _ = programs.lower(
        allocate, None, layout=layout, max_length=memory.max_model_len
    ).out_info
    packer = Packer(rows, layout, math.ceil(memory.max_model_len / layout.page_size))
    settings = Settings(**vars(plan.settings) | features)
    if function is prefill:
        lowered = programs.lower(prefill, state, packer.pieces([]), width=32, settings=settings)
    else:
        lowered = programs.lower(
            burst, state, packer.burst([], settings), np.int32(1), settings=settings
        )
    compiled = lowered.compile()

    used = compiled.memory_analysis()
    assert used.alias_size_in_bytes >= size_of(state)  # Updated in place.
    assert used.temp_size_in_bytes <= memory.parts["temporaries"]
    return compiled
