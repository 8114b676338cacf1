"""gpt-oss's stacked experts, in blocks of 32 e2m1 that share a power of two."""

from dataclasses import dataclass

from jspec.convert.quantization.layout import U8, Layout, Module, View
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.quantization.settings import QuantizationConfig
from jspec.convert.tensor import Quantized


def read_config(settings: QuantizationConfig) -> Scheme:
    layout = _Blocks(kind="mxfp4", group_size=32, scale_dtype=U8)
    skipped = [
        settings.regex(rf"{name}(\.|$)") for name in settings.names("modules_to_not_convert")
    ]

    def layout_for(module: str) -> Layout | None:
        wanted = ".experts." in module and not any(pattern.match(module) for pattern in skipped)
        return layout if wanted else None

    return Scheme("mxfp4", (layout,), layout_for)


@dataclass(frozen=True, kw_only=True)
class _Blocks(Layout):
    def read(self, module: Module) -> Quantized:
        blocks = module.take("blocks", [U8], (-1, -1, -1, 16))
        experts, outputs, groups, _ = blocks.shape
        views: dict[str, View] = {
            "codes": lambda: blocks.view().reshape(experts, outputs, groups * 16),
            "scales": module.take("scales", [U8], (experts, outputs, groups)).view,
        }
        return self.assemble((experts, outputs, groups * 32), U8, views)
