"""`fp8`: DeepSeek's blocks, or one scale for each tensor as AutoFP8 writes."""

from jspec.convert.quantization.layout import F32, Layout
from jspec.convert.quantization.scaled import Bytes
from jspec.convert.quantization.scheme import Scheme, is_head
from jspec.convert.quantization.settings import QuantizationConfig


def read_config(settings: QuantizationConfig) -> Scheme:
    settings.choice("fmt", among=["e4m3", "float8_e4m3fn"], default="e4m3")
    # Either name is found with either grain, and both multiply. The usual one goes first.
    names = ["weight_scale", "weight_scale_inv"]
    rows, size = 1, None
    if settings.get("weight_block_size") is not None:
        rows, size = settings.block("weight_block_size")
        names.reverse()
    layouts = tuple(
        Bytes(kind="fp8", group_size=size, block_rows=rows, scale_dtype=F32, scale_name=name)
        for name in names
    )

    # GLM's list has its own name for the indexer's projection.
    skipped = tuple(
        name.replace("indexers_proj", "indexer.weights_proj")
        for name in settings.names("modules_to_not_convert", "ignored_layers")
    )
    # An entry is the end of a name, or a pattern for whole components at its start.
    parents = settings.regex("|".join(rf"(?:{name})(?:\.|$|(?<=\.))" for name in skipped) or "$^")

    def layout_for(module: str) -> Layout | None:
        if is_head(module) or module.endswith(skipped) or parents.match(module):
            return None
        return layouts[0]

    return Scheme("fp8", layouts, layout_for)
