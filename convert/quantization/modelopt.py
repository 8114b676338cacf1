"""NVIDIA's Model Optimizer, whose exclusions are globs."""

import fnmatch
import re

from jspec.convert.quantization.layout import F32, U8, Layout
from jspec.convert.quantization.scaled import Bytes, Float4
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.quantization.settings import QuantizationConfig

_ALGORITHMS = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


def read_config(settings: QuantizationConfig) -> Scheme:
    if settings.get("quantization") is not None:
        settings = settings.section("quantization")
    if settings.get("quant_algo") is None and settings.get(
        "kv_cache_quant_algo", "kv_cache_scheme"
    ):
        return Scheme("modelopt", (), lambda module: None)
    algorithm = settings.choice("quant_algo", among=[*_ALGORITHMS, "MIXED_PRECISION"])
    if algorithm == "MIXED_PRECISION":
        return _mixed(settings)
    layout = _layout(settings)
    keys = "ignore", "exclude_modules"
    # The first exports have no list, and leave the head alone.
    globs = ["lm_head"] if settings.get(*keys) is None else settings.names(*keys)
    excluded = re.compile("|".join(map(fnmatch.translate, globs)) or "$^")
    return Scheme("modelopt", (layout,), lambda module: None if excluded.match(module) else layout)


def _layout(settings: QuantizationConfig) -> Layout:
    algorithm = settings.choice("quant_algo", among=_ALGORITHMS)
    if settings.flag("pre_quant_scale", False):
        raise settings.unsupported("pre_quant_scale", "jspec does not rescale activations")
    if not algorithm.endswith("NVFP4"):
        return Bytes(kind="fp8", group_size=None, scale_dtype=F32)
    return Float4(
        kind="nvfp4",
        group_size=settings.choice("group_size", among=[16], default=16),
        scale_dtype=U8,
        codes_name="weight",
        gain_name="weight_scale_2",
    )


def _mixed(settings: QuantizationConfig) -> Scheme:
    """Each quantised module is listed with its own algorithm. A stack of experts is listed once."""
    listed = settings.section("quantized_layers")
    if not listed.values:
        raise settings.malformed("quantized_layers", "the modules of a MIXED_PRECISION checkpoint")
    layouts = {name: _layout(listed.section(name)) for name in listed.values}

    def layout_for(module: str) -> Layout | None:
        return layouts.get(module) or layouts.get(re.sub(r"(?<=\.experts)\..*", "", module))

    return Scheme("modelopt", tuple(dict.fromkeys(layouts.values())), layout_for)
