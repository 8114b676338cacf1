"""DeepSeek-V4's `fp8`: blocks whose `scale` may be a power of two, and experts of four bits.

NVIDIA's copies have NVFP4 in place of those, except in the drafter.
"""

from dataclasses import dataclass, replace

from jspec.convert.quantization import fp8
from jspec.convert.quantization.layout import E8M0, I8, U8, Layout, Module, View
from jspec.convert.quantization.scaled import Bytes, Float4
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.quantization.settings import QuantizationConfig
from jspec.convert.tensor import Quantized

_NVFP4 = Float4(
    kind="nvfp4", group_size=16, scale_dtype=U8, codes_name="weight", gain_name="weight_scale_2"
)


def read_config(settings: QuantizationConfig) -> Scheme:
    plain = fp8.read_config(settings)
    usual = plain.layouts[0]
    assert isinstance(usual, Bytes)
    blocks = [replace(usual, scale_name="scale"), *plain.layouts]
    experts: list[Layout] = []
    if settings.choice("moe_quant_algo", among=["NVFP4", None]):
        experts.append(_NVFP4)
    if settings.choice("expert_dtype", among=["fp4", "fp8"], default="fp4") == "fp4":
        names = "scale", "weight_scale_inv"  # The second is transformers'.
        experts += [
            _MXFP4(kind="mxfp4", group_size=32, scale_dtype=U8, scale_name=n) for n in names
        ]

    def layout_for(module: str) -> Layout | None:
        if module == "head" or plain.layout_for(module) is None:
            return None
        if ".experts." not in module:
            return blocks[0]
        is_drafter = module.startswith("mtp.")
        return next(each for each in (*experts, *blocks) if not (is_drafter and each == _NVFP4))

    return Scheme("fp8", (*blocks, *experts), layout_for)


@dataclass(frozen=True, kw_only=True)
class _MXFP4(Layout):
    scale_name: str

    def read(self, module: Module) -> Quantized:
        codes = module.take("weight", [I8, U8], (-1, -1))
        outputs, inputs = codes.shape[0], codes.shape[1] * 2
        scales = module.take(self.scale_name, [E8M0, U8], (outputs, self.groups(inputs)))
        views: dict[str, View] = {
            "codes": lambda: codes.view().view(U8),
            "scales": lambda: scales.view().view(U8),
        }
        return self.assemble((outputs, inputs), U8, views)
