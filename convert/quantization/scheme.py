"""A checkpoint's quantisation: the layouts that it uses, and the modules that use each."""

from collections.abc import Callable
from dataclasses import dataclass

from jspec.convert.errors import CheckpointError
from jspec.convert.quantization.layout import Layout, Module, Shape
from jspec.convert.quantization.settings import USE_ANOTHER
from jspec.convert.tensor import Quantized, Tensor

_KEPT = ("bias", "k_scale", "v_scale", "kv_scale")  # The scales are for an fp8 cache.
# The rest of these serve quantised activations, which jspec does not have.
_DROPPED = frozenset(
    f"{subject}_{parameter}"
    for subject in "input output activation q k v kv prob".split()
    for parameter in ("scale", "global_scale", "zero_point")
)
# Any of these shows that a module is quantised, or changed in a way that must not be missed.
_SIGNS = frozenset(
    "qweight qzeros g_idx blocks scales weight_packed weight_scale weight_scale_inv weight_scale_2 "
    "weight_global_scale weight_zero_point weight_shape weight_g_idx pre_quant_scale".split()
)


@dataclass(frozen=True)
class Scheme:
    method: str
    """As vLLM's `quantization` option names it."""
    layouts: tuple[Layout, ...]
    layout_for: Callable[[str], Layout | None]
    """The config's choice for the linear module of this name, or None to leave it alone."""

    def __str__(self) -> str:
        kinds = " and ".join(dict.fromkeys(map(str, self.layouts))) or "with unquantised weights"
        return kinds if kinds.startswith(self.method) else f"{self.method} {kinds}"

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor | Quantized]:
        """Replace the tensors of each quantised module by one weight, reading no data."""
        gathered: dict[str, Tensor | Quantized] = {}
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            # Stacked experts are parameters, not modules, so their parts follow an underscore.
            stacked = name.endswith(("_proj_blocks", "_proj_scales"))
            start = name.rfind("_" if stacked else ".") + 1
            if name[start:] in _KEPT:
                gathered[name] = tensor
            elif name[start:] not in _DROPPED:
                modules.setdefault(name[:start], {})[name[start:]] = tensor

        for prefix, leaves in modules.items():
            if any(_is_quantized(leaf, tensor) for leaf, tensor in leaves.items()):
                name = prefix[:-1] if prefix.endswith("_") else prefix + "weight"
                gathered[name] = self._read(prefix, leaves)
            else:
                gathered.update({prefix + leaf: tensor for leaf, tensor in leaves.items()})
        return gathered

    def describe(self, name: str, shape: Shape) -> Quantized | None:
        """What the config says that a linear weight is stored as. The parts cannot be viewed."""
        module = name.removesuffix(".weight")
        if len(shape) == 3:  # Configs name experts one by one, so the first stands for the stack.
            stack, _, projection = module.rpartition(".")
            module = f"{stack}.0.{projection.replace('gate_up', 'up')}"
        layout = self.layout_for(module)
        return layout.describe(shape) if layout else None

    def _read(self, prefix: str, leaves: dict[str, Tensor]) -> Quantized:
        # Configs often name modules as some library does, not as the files do. So the tensors
        # decide, and the config's choice only goes first.
        chosen = self.layout_for(prefix[:-1]) if len(self.layouts) > 1 else None
        errors = []
        for layout in sorted(self.layouts, key=lambda layout: layout != chosen):
            module = Module(prefix, leaves)
            try:
                weight = layout.read(module)
            except CheckpointError as error:
                errors.append(error)
                continue
            if not module.left:
                return weight
            errors.append(self._unknown(prefix, module.left))
        if errors and any(leaf in _SIGNS or leaf == "weight" for leaf in leaves):
            raise errors[0]
        raise self._unknown(prefix, leaves)

    def _unknown(self, prefix: str, leaves: dict[str, Tensor]) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint holds {', '.join(prefix + leaf for leaf in leaves)}, for which "
            f"jspec knows no use in the format {self}. {USE_ANOTHER}"
        )


def _is_quantized(leaf: str, tensor: Tensor) -> bool:
    if leaf in _SIGNS:
        return True
    # Codes that lost their scales must not pass for weights. Masks may be bytes too.
    return tensor.dtype.itemsize == 1 and (leaf == "weight" or "float8" in tensor.dtype.name)


def is_head(module: str) -> bool:
    """Whether this is a language-model head, which most quantisers leave alone unasked."""
    return module.endswith(("lm_head", "shared_head.head"))
