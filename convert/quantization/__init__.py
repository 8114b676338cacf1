"""Quantised checkpoints as they are published, brought to the one form of `Quantized`.

Each `quant_method` has a file, whose `read_config` turns its settings into a `Scheme`.
"""

from jspec.convert.quantization.detect import read_scheme
from jspec.convert.quantization.rounding import quantize
from jspec.convert.quantization.scheme import Scheme

__all__ = ["Scheme", "quantize", "read_scheme"]
