"""Compiles whole programs for devices that are absent, and reads what the compiler made."""

import json
import math
import re
from dataclasses import replace

import jax

from jspec.api.config import EngineConfig
from jspec.decode.burst import burst
from jspec.decode.prefill import catch_up
from jspec.engine.buckets import Buckets
from jspec.executor.compiler import Compiler, ProgramKey
from jspec.plan import make_plan
from jspec.plan.memory import size_of
from jspec.scheduler.batch import Capacity
from tests import tiny

prefill = "a burst that also prefills"
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
# Of Qwen3-8B and its 0.6B drafter. A last layer whose output is not needed only fills its cache.
ATTENTIONS = {burst: 35 + 27, prefill: 35, catch_up: 27}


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


def program_for(plan, function, rows, predictions=False, **features):
    """For `prefill` and `catch_up`, a row stands for 32 tokens."""
    buckets, sampling = Buckets(plan), replace(plan.settings.sampling, **features)
    flags = replace(plan.settings, sampling=sampling, predictions=predictions)
    if function is burst:
        return ProgramKey(burst, Capacity(rows, flags.num_verified), flags)
    sizes = buckets.catch_ups if function is catch_up else buckets.packed(1, flags)
    return next((p for p in sizes if p.capacity.tokens >= 32 * rows), sizes[-1])


def compile_program(plan, function, rows, dump=None, **features):
    """And check what must hold for every program. XLA's own files go to the folder `dump`."""
    compiler, program = Compiler(plan), program_for(plan, function, rows, **features)
    programs, memory, state, settings = (
        compiler._programs,
        plan.memory,
        compiler.state,
        plan.settings,
    )
    compiled = compiler.lower(program).compile(dump and {"xla_dump_to": str(dump)})

    used = compiled.memory_analysis()
    assert used.alias_size_in_bytes >= size_of(state)  # Updated in place.
    assert used.temp_size_in_bytes <= memory.parts["temporaries"]
    text = compiled.as_text()
    assert not host_transfers(text)
    assert not copied_caches(text, state)
    # With more tokens, activations can have the shape of a matrix. The limit on temporaries holds
    # those programs.
    if function is burst and rows * (settings.num_drafts + 1) <= 256:
        assert not copied_weights(text, programs.weights)
    if function is burst:
        assert not [s for s in results_of("sort|topk", text) if plan.target.vocab_size in s]
    return compiled


def host_transfers(text):
    """Feeds, callbacks, and arrays in the host's memory, which is space 5."""
    return re.findall(r" (?:in|out)feed\(|is_host_transfer=true|_python_\w*callback|S\(5\)", text)


def results_of(opcodes, text):
    """The shape of each such instruction's first result, as `_sides` gives it.

    Those in space 1 are left out: that is a TPU reading an array ahead, into the chip's memory.
    """
    found = re.findall(rf"= \(?\w+\[([\d,]+)\](\S*)[^=\n]*? (?:{opcodes})\(", text)
    return {_sides(map(int, shape.split(","))) for shape, layout in found if "S(1)" not in layout}


def copied_caches(text, state):
    caches = {math.prod(_on_device(a)) for a in jax.tree.leaves(state) if a.ndim >= 4}
    copies = results_of("copy", text) | results_of("reshape|transpose", _unfused(text))
    return {s for s in copies if math.prod(s) in caches and math.prod(s) > 2**22}


def copied_weights(text, weights):
    """Matrices that something writes to memory, whether as they are, transposed or widened."""
    written = results_of("copy|reshape|transpose|convert|fusion", _unfused(text))
    return {s for w in weights if math.prod(s := _on_device(w)) > 2**21} & written


def _unfused(text):
    """Without the insides of fusions, whose results are never in memory."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    return "\n".join(
        part for part in text.split("\n\n") if part.lstrip().split(" ")[0] not in fused
    )


def _on_device(array):
    return _sides(array.sharding.shard_shape(array.shape))


def _sides(shape):
    return tuple(sorted(side for side in shape if side > 1))
