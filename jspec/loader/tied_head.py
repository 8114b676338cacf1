"""A config may tie the head to the embedding, while the checkpoint stores another head.

transformers then uses the stored one. Headers cannot tell that from the usual case, a mere copy.
"""

import numpy as np

from jspec.convert import Checkpoint, Tensor
from jspec.loader.weight_mapping import EMBEDDING, HEAD, without_wrappers
from jspec.models import Model

_ROWS = 4096  # Compared at a time.


def stores_another_head(model: Model, checkpoint: Checkpoint) -> bool:
    """If both are stored, this reads them, so their files must be on this machine."""
    tensors = {without_wrappers(name): tensor for name, tensor in checkpoint.tensors.items()}
    head, table = tensors.get(HEAD), tensors.get(without_wrappers(model.tensor_name(EMBEDDING)))
    if not (isinstance(head, Tensor) and isinstance(table, Tensor)):
        return False
    if head.shape != table.shape:
        return True
    a, b = head.view(), table.view()
    if a.dtype == b.dtype:  # Bits compare many times faster than 16-bit floats.
        a, b = (values.view(f"u{values.itemsize}") for values in (a, b))
    return any(
        not np.array_equal(a[row : row + _ROWS], b[row : row + _ROWS])
        for row in range(0, len(a), _ROWS)
    )
