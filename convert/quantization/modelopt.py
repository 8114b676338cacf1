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
    algorithm = settings.choice("quant_algo", among=_ALGORITHMS)
    if settings.flag("pre_quant_scale", False):
        raise settings.unsupported("pre_quant_scale", "jspec does not rescale activations")

    layout: Layout = Bytes(kind="fp8", group_size=None, scale_dtype=F32)
    if algorithm.endswith("NVFP4"):
        layout = Float4(
            kind="nvfp4",
            group_size=settings.choice("group_size", among=[16], default=16),
            scale_dtype=U8,
            codes_name="weight",
            gain_name="weight_scale_2",
        )
    keys = "ignore", "exclude_modules"
    # The first exports have no list, and leave the head alone.
    globs = ["lm_head"] if settings.get(*keys) is None else settings.names(*keys)
    excluded = re.compile("|".join(map(fnmatch.translate, globs)) or "$^")
    return Scheme("modelopt", (layout,), lambda module: None if excluded.match(module) else layout)
