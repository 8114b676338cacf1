"""Layouts that several methods share: unpacked 8-bit codes, and pairs of 4-bit floats."""

from dataclasses import dataclass

import numpy as np

from jspec.convert.quantization.layout import E4M3, E8M0, F32, FLOATS, I8, U8, Layout, Module, View
from jspec.convert.tensor import Quantized, Tensor


@dataclass(frozen=True, kw_only=True)
class Bytes(Layout):
    """`weight` holds int8 or e4m3, with a scale for the tensor, or each row, group or block."""

    block_rows: int = 1
    scale_name: str = "weight_scale"

    def __str__(self) -> str:
        if self.block_rows == 1:
            return super().__str__()
        return f"{self.kind}, blocks of {self.block_rows}x{self.group_size}"

    def read(self, module: Module) -> Quantized:
        codes = module.take("weight", [I8 if self.kind == "int8" else E4M3], (-1, -1))
        outputs, inputs = codes.shape
        groups = self.groups(inputs)
        shapes: list[tuple[int, ...]] = [(-(-outputs // self.block_rows), groups)]
        if self.group_size is None:
            shapes += [(outputs,), (1, 1), (1,), ()]
        scales = module.take(self.scale_name, [*FLOATS, np.dtype("float64"), E8M0], *shapes)
        dtype = scales.dtype if scales.dtype in FLOATS else F32

        def by_row(grid: Tensor, dtype: np.dtype) -> View:
            def view() -> np.ndarray:
                values = grid.view().reshape(-1, groups).astype(dtype, copy=False)
                if len(values) == outputs:
                    return values
                # The height comes from the config: 192 rows in 2 blocks are 128 + 64, not 96 + 96.
                height = self.block_rows if len(values) > 1 else outputs
                return values.repeat(height, axis=0)[:outputs]

            return view

        views = {
            "codes": lambda: codes.view().view(I8 if self.kind == "int8" else U8),
            "scales": by_row(scales, dtype),
        }
        if self.symmetric:
            module.left.pop("weight_zero_point", None)  # Early compressed-tensors saved its zeros.
        else:
            views["zeros"] = by_row(module.take("weight_zero_point", [I8], scales.shape), I8)
        return self.by_group(self.assemble(codes.shape, dtype, views), module, "weight_g_idx")


@dataclass(frozen=True, kw_only=True)
class Float4(Layout):
    """Two e2m1 to a byte and one byte to scale each group. NVFP4 also scales the whole tensor."""

    codes_name: str
    gain_name: str = ""
    gain_divides: bool = False

    def read(self, module: Module) -> Quantized:
        codes = module.take(self.codes_name, [U8], (-1, -1))
        outputs, inputs = codes.shape[0], codes.shape[1] * 2
        stored = E4M3 if self.kind == "nvfp4" else U8
        scales = module.take("weight_scale", [stored], (outputs, self.groups(inputs)))
        views: dict[str, View] = {"codes": codes.view, "scales": lambda: scales.view().view(U8)}
        if self.kind == "nvfp4":
            gain = module.take(self.gain_name, FLOATS, (), (1,))

            def gains() -> np.ndarray:
                value = float(gain.view().item())
                return np.full((outputs, 1), 1 / value if self.gain_divides else value, F32)

            views["gains"] = gains
        return self.assemble((outputs, inputs), U8, views)
