"""LoRA adapters: room for them in a model, and each one fitted to that model."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from flax import nnx

from jspec.api.config import EngineConfig
from jspec.convert import CheckpointError, Repository, Tensor
from jspec.convert.peft import CONFIG, MERGE, Factors, adapter_digest, read_adapter
from jspec.layers import Linear
from jspec.layers.lora import LowRank
from jspec.loader.update import Change, planned_parameters
from jspec.loader.weight_mapping import list_examples, parameters, without_wrappers
from jspec.loader.weights import Weights
from jspec.models import Model
from jspec.utils.errors import SetupError
from jspec.utils.problems import as_setup_error


@dataclass(frozen=True)
class Adapter:
    """Two with the same values are the same, and so share their place and their prefixes."""

    digest: bytes
    factors: Mapping[str, Factors] = field(compare=False, repr=False)
    """By the name of the projection in the model."""


def with_base(config: EngineConfig, repository: Repository) -> tuple[EngineConfig, Repository]:
    """If `model` is an adapter, its base takes that place, and every request uses the adapter."""
    if repository.has("config.json") or not repository.has(CONFIG):
        return config, repository
    base = (repository.read_json(CONFIG) or {}).get("base_model_name_or_path")
    rank = max(len(a) for a, _ in read_adapter(repository).values())
    try:
        opened = config.open(str(base or "") or "(none is named)")
    except CheckpointError as error:
        raise SetupError(
            f"{config.model} is an adapter, and its base cannot be opened: {error} Or name the "
            "base as the model, with enable_lora, and the adapter as default_lora."
        ) from error
    folder = str(repository.folder)
    return replace(
        config,
        model=opened.name,
        revision=None,
        tokenizer=config.tokenizer or (folder if repository.has("tokenizer.json") else None),
        enable_lora=True,
        max_lora_rank=max(rank, config.max_lora_rank),
        default_lora=config.default_lora or folder,
    ), opened


def make_room(model: Model, weights: Weights, count: int, rank: int) -> Weights:
    """Give the projections of a planned model's layers empty adapters."""
    found, adapted = dict(weights.by_parameter), []
    for name, linear in list(_projections(model)):
        shape, axes, *_ = weights.declared[f"{name}.weight"]
        linear.lora = nnx.data(lora := LowRank(shape, axes, linear.place, count, rank))
        adapted.append(name)
        for part, weight in parameters(lora).items():
            zeros = functools.partial(np.zeros, weight.stored_shape, np.float32)
            found[f"{name}.lora.{part}"] = ((Tensor(weight.stored_shape, np.dtype("f4"), zeros),),)
    return replace(weights, by_parameter=found, adapted=tuple(adapted))


def _projections(model: Model) -> Iterator[tuple[str, Linear]]:
    """Those that are called on a block's tokens. Routers are not."""
    for path, module in nnx.iter_modules(model):
        if path[:1] == ("layers",) and type(module) is Linear:
            yield ".".join(map(str, path)), module


def load_adapter(name: str, config: EngineConfig, weights: Weights, dtype: np.dtype) -> Adapter:
    """Raises `SetupError` unless the engine can honour all of it."""
    with as_setup_error():
        stored = read_adapter(config.open(name))
    names = {without_wrappers(module): module for module in stored}
    factors, unused = {}, set(stored)
    for projection in weights.adapted:
        (outputs, inputs), *_, sources = weights.declared[f"{projection}.weight"]
        for source in sources:
            if module := names.get(without_wrappers(source.name).removesuffix(".weight")):
                a, b = stored[module]
                if (shape := [len(b), a.shape[1]]) != (own := [source.total or outputs, inputs]):
                    raise SetupError(
                        f"The adapter {name} is for a {module} of {shape}, and this model's is "
                        f"{own}. Use it with the model that it was trained on."
                    )
                factors[projection] = Factors(a, b if source.rows is None else b[source.rows])
                unused.discard(module)
    if unused:
        raise SetupError(
            f"The adapter {name} changes modules that this model lacks, or that jspec cannot "
            f"adapt: {list_examples(sorted(unused))}. {MERGE}"
        )
    if (rank := max(len(a) for a, _ in stored.values())) > config.max_lora_rank:
        raise SetupError(f"The adapter {name} has rank {rank}. Set max_lora_rank={rank}.")
    # Other rows multiply it by zero, which does not remove a NaN.
    with np.errstate(over="ignore"):
        if not all(np.isfinite(x.astype(dtype)).all() for pair in stored.values() for x in pair):
            raise SetupError(f"The adapter {name} is not finite in {dtype}. Use another version.")
    return Adapter(adapter_digest(stored), factors)


def place_adapters(
    model: Model, weights: Weights, adapters: Sequence[Adapter | None]
) -> list[Change]:
    """What makes the model hold these, in this order."""

    def joined(own: str, shape: tuple[int, ...]) -> Tensor:
        projection, _, part = own.rsplit(".", 2)

        def view() -> np.ndarray:
            values = np.zeros(shape, np.float32)
            rooms = np.split(values if part == "a" else values.T, len(adapters))
            for room, adapter in zip(rooms, adapters, strict=True):
                if adapter and (factors := adapter.factors.get(projection)):
                    room[: len(factors.a)] = factors.a if part == "a" else factors.b.T
            return values

        return Tensor(shape, np.dtype(np.float32), view)

    changes = []
    for name, weight in planned_parameters(model).items():
        if name.endswith((".lora.a", ".lora.b")):
            held = weights.staged.get(name, (name,))
            stages = tuple((joined(own, weight.stored_shape),) if own else () for own in held)
            changes.append(Change(weight, [stages]))
    return changes
