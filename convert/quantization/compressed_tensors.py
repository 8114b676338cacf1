"""compressed-tensors, which llm-compressor writes. Each group of modules has its own layout."""

from dataclasses import dataclass

import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization import packing
from jspec.convert.quantization.layout import (
    BF16,
    F16,
    F32,
    FLOATS,
    I8,
    I32,
    U8,
    Layout,
    Module,
    View,
    checked,
)
from jspec.convert.quantization.scaled import Bytes, Float4
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.quantization.settings import USE_ANOTHER, QuantizationConfig
from jspec.convert.tensor import Quantized

# The types of weight that each format may hold, and their widths in bits.
_FORMATS = {
    "pack-quantized": {"int": [4, 8]},
    "int-quantized": {"int": [4, 8]},
    "float-quantized": {"float": [8]},
    "naive-quantized": {"int": [4, 8], "float": [8]},
    "nvfp4-pack-quantized": {"float": [4]},
    "mxfp4-pack-quantized": {"float": [4]},
}


def read_config(settings: QuantizationConfig) -> Scheme:
    # Sparse weights that are stored densely are ordinary weights, some of them zero.
    if settings.section("sparsity_config").get("format") not in (None, "dense"):
        raise settings.unsupported("sparsity_config", "jspec does not read sparse storage")
    if settings.get("moe_sparsity_config"):
        raise settings.unsupported("moe_sparsity_config", "jspec does not read pruned experts")
    if settings.get("transform_config"):
        raise settings.unsupported("transform_config", "jspec does not apply rotations")

    groups = settings.section("config_groups")
    targets: dict[str, Layout | None] = {}
    for group in map(groups.section, groups.values):
        layout = _layout(group, settings) if group.get("weights") is not None else None
        if not group.names("targets"):
            raise group.malformed("targets", "a list of module names")
        targets |= dict.fromkeys(group.names("targets"), layout)
    patterns = [(settings.regex(t[3:]), targets[t]) for t in sorted(targets) if t.startswith("re:")]
    ignored = set(settings.names("ignore"))
    ignored_patterns = [settings.regex(name[3:]) for name in ignored if name.startswith("re:")]

    def layout_for(module: str) -> Layout | None:
        if {module, "Linear"} & ignored or any(p.match(module) for p in ignored_patterns):
            return None
        # The library's precedence: a name, then patterns in alphabetical order, then a class.
        if module in targets:
            return targets[module]
        return next((found for p, found in patterns if p.match(module)), targets.get("Linear"))

    layouts = dict.fromkeys(layout for layout in targets.values() if layout)
    return Scheme("compressed-tensors", tuple(layouts), layout_for)


def _layout(group: QuantizationConfig, settings: QuantizationConfig) -> Layout:
    weights = group.section("weights")
    # Under "mixed-precision" each group gives its own format.
    own = group.get("format") is not None or settings.get("format") == "mixed-precision"
    format_ = (group if own else settings).choice("format", among=list(_FORMATS))
    type_ = weights.choice("type", among=list(_FORMATS[format_]), default="int")
    bits = weights.choice("num_bits", among=_FORMATS[format_][type_], default=8)
    sorted_orders = [] if "fp4" in format_ else ["group", "dynamic", True]
    order = weights.choice("actorder", among=[None, False, "weight", "static", *sorted_orders])
    symmetric = weights.flag("symmetric", True)
    if type_ == "float" and not symmetric:
        raise weights.unsupported("symmetric", "jspec reads zero points only for integers")

    if format_ == "mxfp4-pack-quantized":
        size = weights.choice("group_size", among=[32])
        return Float4(kind="mxfp4", group_size=size, scale_dtype=U8, codes_name="weight_packed")
    if format_ == "nvfp4-pack-quantized":
        return Float4(
            kind="nvfp4",
            group_size=weights.choice("group_size", among=[16]),
            scale_dtype=U8,
            codes_name="weight_packed",
            gain_name="weight_global_scale",
            gain_divides=True,
        )

    packed = format_ == "pack-quantized"
    strategy = weights.choice(
        "strategy",
        among=["channel", "group"] + ["tensor", "block"] * (not packed),
        default="group" if weights.get("group_size") is not None else "channel",
    )
    rows, size = 1, weights.group_size("group_size") if strategy == "group" else None
    if strategy == "block":
        rows, size = weights.block("block_structure")
    dtype = {"float16": F16, "float32": F32}.get(settings.model_dtype, BF16)
    scattered = strategy == "group" and size is not None and order in sorted_orders
    if packed:
        return _Packed(
            kind="int4" if bits == 4 else "int8",
            group_size=size,
            scale_dtype=dtype,
            symmetric=symmetric,
            scattered=scattered,
        )
    return Bytes(
        kind="int8" if type_ == "int" else "fp8",
        group_size=size,
        block_rows=rows,
        scale_dtype=dtype,
        symmetric=symmetric,
        scattered=scattered,
    )


@dataclass(frozen=True, kw_only=True)
class _Packed(Layout):
    """`[outputs, inputs]`, with codes packed along the inputs and zeros along the outputs."""

    def read(self, module: Module) -> Quantized:
        bits, prefix = 4 if self.kind == "int4" else 8, module.prefix
        codes = module.take("weight_packed", [I32], (-1, -1))
        # The true width is data, in `weight_shape`. This is it unless the last word is padded.
        shape = outputs, inputs = codes.shape[0], codes.shape[1] * 32 // bits
        groups = self.groups(inputs)
        scales = module.take("weight_scale", FLOATS, (outputs, groups))
        stored_shape = module.take_optional("weight_shape", [np.dtype("int64"), I32], (2,))

        def check_shape() -> None:
            if stored_shape and (stored := stored_shape.view().tolist()) != list(shape):
                raise CheckpointError(
                    f"{prefix}weight_shape is {stored}, but jspec reads only rows that fill their "
                    f"words, which at {bits} bits makes {list(shape)}. {USE_ANOTHER}"
                )

        views: dict[str, View] = {
            "codes": lambda: packing.as_codes(codes.view(), bits),
            "scales": scales.view,
        }
        unpacked = (
            "weight_zero_point" in module.left and module.left["weight_zero_point"].dtype == I8
        )
        if self.symmetric and unpacked:
            del module.left["weight_zero_point"]  # Early versions saved their zeros.
        elif unpacked:
            views["zeros"] = module.take("weight_zero_point", [I8], scales.shape).view
        elif not self.symmetric:
            zeros = module.take("weight_zero_point", [I32], (-(-outputs * bits // 32), groups))
            views["zeros"] = lambda: packing.transpose(packing.unpack(zeros.view().T, bits))[
                :outputs
            ]
        weight = checked(self.assemble(shape, scales.dtype, views), check_shape)
        return self.by_group(weight, module, "weight_g_idx")
