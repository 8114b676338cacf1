"""The scales that a checkpoint was calibrated with for an fp8 cache of keys and values."""

import numpy as np
from flax import nnx

from jspec.convert import Checkpoint, Tensor
from jspec.layers import Attention
from jspec.loader.weight_mapping import ParameterTensors, without_wrappers
from jspec.models import StoredModule
from jspec.utils.errors import SetupError

_REMEDY = 'Use kv_cache_dtype="auto", or a checkpoint that was calibrated again.'


def add_cache_scales(module: StoredModule, checkpoint: Checkpoint) -> dict[str, ParameterTensors]:
    """Give each attention layer the scales that are stored for it, as further parameters."""
    names = {without_wrappers(name): name for name in checkpoint.tensors}
    found: dict[str, ParameterTensors] = {}
    for path, layer in list(nnx.iter_modules(module)):
        if not isinstance(layer, Attention):
            continue
        prefix = ".".join(map(str, path))
        for part, attribute in ("k", "key_scale"), ("v", "value_scale"):
            weight = without_wrappers(module.tensor_name(f"{prefix}.{part}_proj.weight"))
            owner, projection, _ = weight.rsplit(".", 2)
            # As ModelOpt, compressed-tensors and AutoFP8 name them.
            leaves = f"{projection}.{part}_scale", f"{part}_scale", "kv_scale"
            if name := next(filter(None, (names.get(f"{owner}.{leaf}") for leaf in leaves)), None):
                stored = checkpoint.tensors[name]
                assert isinstance(stored, Tensor)
                found[f"{prefix}.{attribute}"] = (_by_head(name, stored, layer.kv_heads),)
                scale = layer.place.exact.weight((layer.kv_heads,), ("kv_heads",))
                setattr(layer, attribute, nnx.data(scale))
    return found


def _by_head(name: str, stored: Tensor, heads: int) -> Tensor:
    if np.prod(stored.shape) not in (1, heads):
        raise SetupError(
            f"{name} is {list(stored.shape)}, which is neither one scale nor one for each of "
            f"{heads} key heads. {_REMEDY}"
        )

    def view() -> np.ndarray:
        scales = stored.view().astype(np.float32).ravel()
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise SetupError(f"{name} is {scales.tolist()}, and must be positive. {_REMEDY}")
        return np.broadcast_to(scales, heads)

    return Tensor((heads,), np.dtype(np.float32), view)
