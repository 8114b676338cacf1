"""Checkpoint files, local, on the Hub or in an object store, as named arrays read on demand."""

from jspec.convert.checkpoint import Checkpoint, open_checkpoint, tensor_names
from jspec.convert.drafters import DrafterFormat, is_drafter, named_target, read_drafter
from jspec.convert.errors import CheckpointError
from jspec.convert.memory import HeldModel, named_tensors
from jspec.convert.places import open_repository
from jspec.convert.quantization import Scheme, quantize, read_scheme
from jspec.convert.repository import Repository
from jspec.convert.tables import describe_table, gather_tables, is_table
from jspec.convert.tensor import Quantized, Stored, Tensor, halves, regroup, take_rows, transpose

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "DrafterFormat",
    "HeldModel",
    "Quantized",
    "Repository",
    "Scheme",
    "Stored",
    "Tensor",
    "describe_table",
    "gather_tables",
    "halves",
    "is_drafter",
    "is_table",
    "named_target",
    "named_tensors",
    "open_checkpoint",
    "open_repository",
    "quantize",
    "read_drafter",
    "read_scheme",
    "regroup",
    "take_rows",
    "tensor_names",
    "transpose",
]
