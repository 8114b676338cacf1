"""GPTQ: `[inputs, outputs]`, with codes packed along the inputs and zeros along the outputs."""

import re
from dataclasses import dataclass, replace

import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization import packing
from jspec.convert.quantization.layout import (
    F16,
    FLOATS,
    I32,
    Layout,
    Module,
    View,
    checked,
)
from jspec.convert.quantization.scheme import Scheme, is_head
from jspec.convert.quantization.settings import QuantizationConfig
from jspec.convert.tensor import Quantized


def read_config(settings: QuantizationConfig) -> Scheme:
    default = _layout(settings)
    dynamic = settings.section("dynamic")
    rules: list[tuple[re.Pattern[str], Layout | None]] = []
    for rule in dynamic.values:
        pattern = settings.regex(rule.removeprefix("-:").removeprefix("+:"))
        if rule.startswith("-:"):
            rules.append((pattern, None))
        else:
            overridden = replace(settings, values=settings.values | dynamic.section(rule).values)
            rules.append((pattern, _layout(overridden)))
    head = settings.flag("lm_head", False)
    listed = _listed_modules(settings)

    def layout_for(module: str) -> Layout | None:
        if not (head if is_head(module) else module.endswith(listed)):
            return None
        return next((layout for pattern, layout in rules if pattern.match(module)), default)

    layouts = dict.fromkeys([default, *(layout for _, layout in rules if layout)])
    return Scheme("gptq", tuple(layouts), layout_for)


def _listed_modules(settings: QuantizationConfig) -> tuple[str, ...]:
    """The endings of the modules to quantise, which Optimum lists stage by stage."""
    key = "modules_in_block_to_quantize"
    stages = settings.get(key) or [""]
    if isinstance(stages, list):
        stages = [name for stage in stages for name in (stage if type(stage) is list else [stage])]
    return tuple(replace(settings, values={key: stages}).names(key))


def _layout(settings: QuantizationConfig) -> Layout:
    version = settings.choice(
        "checkpoint_format", "format", among=["gptq", "gptq_v2"], default="gptq"
    )
    if settings.flag("is_marlin_format", False):
        raise settings.unsupported("is_marlin_format", "jspec does not read Marlin's tiles")
    settings.choice("pack_dtype", among=["int32"], default="int32")
    bits = settings.choice("bits", among=[4, 8])
    group_size = settings.group_size("group_size")
    # Static groups are formed before the inputs are sorted, so they stay contiguous.
    is_sorted = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    return _Packed(
        kind="int4" if bits == 4 else "int8",
        group_size=group_size,
        scale_dtype=F16,
        symmetric=settings.flag("sym", True),
        scattered=is_sorted and group_size is not None,
        zeros_less_one=version == "gptq",
    )


@dataclass(frozen=True, kw_only=True)
class _Packed(Layout):
    zeros_less_one: bool

    def read(self, module: Module) -> Quantized:
        bits, prefix = 4 if self.kind == "int4" else 8, module.prefix
        codes = module.take("qweight", [I32], (-1, -1))
        inputs, outputs = codes.shape[0] * 32 // bits, codes.shape[1]
        groups = self.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, outputs))
        stored_zeros = module.take("qzeros", [I32], (groups, -(-outputs * bits // 32)))

        def zeros() -> np.ndarray:
            words = stored_zeros.view()
            if self.zeros_less_one:
                # GPTQModel subtracts the ones from whole words, so a 0 borrows from its
                # neighbour. Adding to whole words repays it, and is the same when there is no 0.
                words = words + (0x11111111 if bits == 4 else 0x01010101)
            return packing.unpack(words, bits)[:, :outputs]

        def check_symmetric() -> None:
            if zeros().any():
                raise CheckpointError(
                    f"{prefix}qzeros is off centre, though the config says that the weights are "
                    'symmetric. Correct the config\'s "sym" or its "checkpoint_format".'
                )

        views: dict[str, View] = {
            "codes": lambda: packing.as_codes(packing.transpose(codes.view()), bits),
            "scales": lambda: packing.transpose(scales.view()),
        }
        if not self.symmetric:
            views["zeros"] = lambda: packing.transpose(zeros())
        weight = self.assemble((outputs, inputs), scales.dtype, views)
        weight = self.by_group(weight, module, "g_idx")
        return checked(weight, check_symmetric) if self.symmetric else weight
