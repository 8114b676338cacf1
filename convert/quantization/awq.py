"""AutoAWQ's `gemm` layout: `[inputs, outputs]`, eight outputs to a word, shuffled."""

from dataclasses import dataclass

import numpy as np

from jspec.convert.quantization import packing
from jspec.convert.quantization.layout import F16, FLOATS, I32, U8, Layout, Module, View
from jspec.convert.quantization.scheme import Scheme, is_head
from jspec.convert.quantization.settings import QuantizationConfig
from jspec.convert.tensor import Quantized

_NIBBLE = (0, 4, 1, 5, 2, 6, 3, 7)  # Where in its word each of eight successive outputs lies.


def read_config(settings: QuantizationConfig) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, among=["gemm"], default="gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.unsupported("backend", "jspec reads only AutoAWQ's packing")
    settings.choice("bits", "w_bit", among=[4])
    settings.choice("zero_point", among=[True], default=True)
    group_size = settings.group_size("group_size", "q_group_size")
    layout = _Gemm(kind="int4", group_size=group_size, scale_dtype=F16, symmetric=False)
    skipped = settings.names("modules_to_not_convert")

    def layout_for(module: str) -> Layout | None:
        return None if is_head(module) or any(part in module for part in skipped) else layout

    return Scheme("awq", (layout,), layout_for)


@dataclass(frozen=True, kw_only=True)
class _Gemm(Layout):
    def read(self, module: Module) -> Quantized:
        codes = module.take("qweight", [I32], (-1, -1))
        inputs, words = codes.shape
        groups = self.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, words * 8))
        zeros = module.take("qzeros", [I32], (groups, words))

        def unshuffled_zeros() -> np.ndarray:
            shuffled = packing.unpack(zeros.view(), 4).reshape(groups, words, 8)
            return packing.transpose(shuffled[..., _NIBBLE].reshape(groups, -1))

        views: dict[str, View] = {
            "codes": lambda: _repack(codes.view()),
            "scales": lambda: packing.transpose(scales.view()),
            "zeros": unshuffled_zeros,
        }
        return self.assemble((words * 8, inputs), scales.dtype, views)


def _repack(words: np.ndarray) -> np.ndarray:
    """Pair each even input's nibbles with the next input's, and transpose."""
    words = np.asarray(words)
    if len(words) % 2:
        words = np.pad(words, [(0, 1), (0, 0)])
    codes = np.empty((words.shape[1], 8, len(words) // 2), U8)
    for band in packing.bands(len(words) // 2):
        even, odd = words[0::2][band], words[1::2][band]
        for output, nibble in enumerate(_NIBBLE):
            pairs = (even >> 4 * nibble) & 15 | (odd >> 4 * nibble) << 4
            codes[:, output, band] = pairs.astype(U8).T
    return codes.reshape(-1, codes.shape[-1])
