"""The interface of a format: how the tensors of one module become a `Quantized`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization import packing
from jspec.convert.tensor import Kind, Quantized, Tensor

Shape = tuple[int, ...]
View = Callable[[], np.ndarray]

I8, U8, I32, F16, F32 = map(np.dtype, ["int8", "uint8", "int32", "float16", "float32"])
BF16, E4M3 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOATS = (F32, F16, BF16)
MISMATCH = "The weights do not match their quantisation config. Download both again."


class Module:
    """The tensors whose names share a prefix. What a layout does not take stays in `left`."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.prefix = prefix
        self.left = dict(tensors)

    def take(self, leaf: str, dtypes: Collection[np.dtype], *shapes: Shape) -> Tensor:
        """The tensor `prefix + leaf`, if it has one of these shapes. -1 stands for any length."""
        if (tensor := self.left.pop(leaf, None)) is None:
            raise CheckpointError(f"The checkpoint lacks {self.prefix}{leaf}. {MISMATCH}")
        if tensor.dtype not in dtypes or not (
            tensor.shape in shapes or any(_fits(tensor.shape, shape) for shape in shapes)
        ):
            expected = " or ".join(str(list(shape)).replace("-1", "any") for shape in shapes)
            raise CheckpointError(
                f"{self.prefix}{leaf} is {tensor.dtype} {list(tensor.shape)}, but should be "
                f"{' or '.join(map(str, dtypes))} {expected}. {MISMATCH}"
            )
        return tensor

    def take_optional(
        self, leaf: str, dtypes: Collection[np.dtype], *shapes: Shape
    ) -> Tensor | None:
        return self.take(leaf, dtypes, *shapes) if leaf in self.left else None


def _fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        length > 0 and wanted in (-1, length) for length, wanted in zip(shape, pattern, strict=True)
    )


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """One way to store a linear weight."""

    kind: Kind
    group_size: int | None
    """None for one scale to a row."""
    scale_dtype: np.dtype
    """What the quantiser usually writes. When there are tensors, theirs is kept."""
    symmetric: bool = True
    scattered: bool = False
    """Its groups are in activation order: an index gives each input's."""

    @abstractmethod
    def read(self, module: Module) -> Quantized:
        """Take the module's tensors and check their shapes, reading no data."""

    def __str__(self) -> str:
        grain = f"groups of {self.group_size}" if self.group_size else "whole rows"
        grain += " in activation order" * self.scattered
        return f"{'' if self.symmetric else 'asymmetric '}{self.kind}, {grain}"

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def describe(self, shape: Shape) -> Quantized:
        parts = ["codes", "scales"] + ["zeros"] * (not self.symmetric)
        parts += ["gains"] * (self.kind == "nvfp4") + ["order"] * self.scattered
        return self.assemble(shape, self.scale_dtype, dict.fromkeys(parts, _absent))

    def assemble(self, shape: Shape, scale_dtype: np.dtype, views: dict[str, View]) -> Quantized:
        """Give each part the shape and dtype that `Quantized` lays down."""
        *rows, inputs = shape
        forms = {
            "codes": (
                inputs if self.kind in ("int8", "fp8") else -(-inputs // 2),
                I8 if self.kind == "int8" else U8,
            ),
            "scales": (self.groups(inputs), scale_dtype),
            "zeros": (self.groups(inputs), I8),
            "gains": (1, F32),
        }
        parts = {
            part: Tensor((*rows[:-1], 1, inputs), I32, view)
            if part == "order"
            else Tensor((*rows, forms[part][0]), forms[part][1], view)
            for part, view in views.items()
        }
        return Quantized(self.kind, shape, min(self.group_size or inputs, inputs), parts)

    def by_group(self, weight: Quantized, module: Module, leaf: str) -> Quantized:
        """`weight`, with each group's inputs together. `leaf` is the index of their groups."""
        inputs, name = weight.shape[-1], module.prefix + leaf
        take = module.take if self.scattered else module.take_optional
        if (index := take(leaf, [I32, np.dtype("int64")], (inputs,))) is None:
            return weight

        def order() -> np.ndarray:
            groups = index.view()
            found = np.argsort(groups, kind="stable") if self.scattered else np.arange(inputs)
            is_unset = (groups == -1).all()  # As compressed-tensors leaves what it did not sort.
            if is_unset or np.array_equal(groups[found], np.arange(inputs) // weight.group_size):
                return found.astype(I32)[None]
            raise CheckpointError(
                f"{name} does not give each group {weight.group_size} inputs. {MISMATCH}"
                if self.scattered
                else f"{name} is in activation order, though the config does not say so. Set the "
                'config\'s "desc_act" to true, or its "actorder" to "group".'
            )

        if not self.scattered:
            return checked(weight, order)
        codes = weight.parts["codes"]
        pick = (
            packing.take_nibbles if self.kind.endswith("4") else functools.partial(np.take, axis=1)
        )
        parts = {
            "codes": replace(codes, view=lambda: pick(codes.view(), order()[0])),
            "order": Tensor((1, inputs), I32, order),
        }
        return replace(weight, parts=weight.parts | parts)


def _absent() -> np.ndarray:
    raise CheckpointError(
        "This weight is known only from a config. Open the checkpoint to read it."
    )


def checked(weight: Quantized, check: Callable[[], object]) -> Quantized:
    """`weight`, with a check that needs data put off until any of its parts is read."""

    def guard(part: Tensor) -> Tensor:
        def view() -> np.ndarray:
            check()
            return part.view()

        return Tensor(part.shape, part.dtype, view)

    return replace(weight, parts={name: guard(part) for name, part in weight.parts.items()})
