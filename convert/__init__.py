"""Checkpoint files, local or on the Hugging Face Hub, as named arrays that are read on demand."""

from convert.checkpoint import Checkpoint, open_checkpoint
from convert.errors import CheckpointError
from convert.repository import Repository, open_repository
from convert.tensor import Quantized, Tensor

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Quantized",
    "Repository",
    "Tensor",
    "open_checkpoint",
    "open_repository",
]
