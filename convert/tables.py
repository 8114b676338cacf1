"""Tables of n-gram embeddings, which checkpoints cut into shards and quantise in their own way.

    ngram_embedding.shard_0.weight    rows of floats, e4m3, int8, or pairs of e2m1
    ngram_embedding.weight_scale      for all the shards, unless each has its own

The tensors tell the format, since configs describe that of the linear layers.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization.layout import E4M3, F32, I8, MISMATCH, U8, Layout, Module, Shape
from jspec.convert.quantization.scaled import Bytes, Float4
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.tensor import Quantized, Stored, Tensor, stack_rows

Given = TypeVar("Given", bound=Stored)
_PART = re.compile(r"(.*\.ngram_embedding\.)(?:shard_(\d{1,6})\.)?(weight(?:_scale(?:_2)?)?)")
_LAYOUTS: dict[object, Layout] = {
    E4M3: Bytes(kind="fp8", group_size=None, scale_dtype=F32),
    I8: Bytes(kind="int8", group_size=None, scale_dtype=F32),
    U8: Float4(
        kind="nvfp4", group_size=16, scale_dtype=U8, codes_name="weight", gain_name="weight_scale_2"
    ),
}


def is_table(name: str) -> bool:
    return name.endswith(".ngram_embedding.weight")


def gather_tables(tensors: Mapping[str, Given]) -> tuple[dict[str, Stored], dict[str, Given]]:
    """Each table as one weight, with no data read, and all the other tensors."""
    tables: dict[str, dict[int, dict[str, Tensor]]] = {}
    others = {}
    for name, tensor in tensors.items():
        if (part := _PART.fullmatch(name)) and isinstance(tensor, Tensor):
            tables.setdefault(part[1], {}).setdefault(int(part[2] or -1), {})[part[3]] = tensor
        else:
            others[name] = tensor
    return {f"{prefix}weight": _join(prefix, parts) for prefix, parts in tables.items()}, others


def describe_table(scheme: Scheme, name: str, shape: Shape) -> Quantized | None:
    """As `Scheme.describe`. The other quantisers leave tables as they are."""
    stored = scheme.describe(name, shape) if scheme.method in ("fp8", "modelopt") else None
    return _LAYOUTS[E4M3].describe(shape) if stored and stored.kind == "fp8" else stored


def _join(prefix: str, shards: dict[int, dict[str, Tensor]]) -> Stored:
    shared = shards.pop(-1, {})
    if not shards:
        return _read(Module(prefix, shared))
    read = [
        _read(Module(f"{prefix}shard_{number}.", shared | shards.get(number, {})))
        for number in range(len(shards))
    ]
    if len({(getattr(shard, "kind", None), shard.shape[1:]) for shard in read}) > 1:
        raise CheckpointError(f"The shards of {prefix}weight are not alike. Download them again.")
    return stack_rows(read)


def _read(module: Module) -> Stored:
    if (codes := module.left.get("weight")) is None:
        raise CheckpointError(f"The checkpoint lacks {module.prefix}weight. Download it again.")
    layout = _LAYOUTS.get(codes.dtype)
    stored = layout.read(module) if layout else module.take("weight", [codes.dtype], (-1, -1))
    if module.left:
        spare = ", ".join(module.left)
        raise CheckpointError(
            f"{module.prefix}weight is {codes.dtype}, yet has {spare}. {MISMATCH}"
        )
    return stored
