"""Users' logits processors: found, tried on shapes alone, and given each request's arguments."""

import functools
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.api.config import EngineConfig
from jspec.api.config.options import suggest
from jspec.sampling.custom import LogitsContext, UserFunction
from jspec.utils.errors import RequestError, SetupError

Arguments = tuple[dict[str, np.ndarray], ...]
"""For each function."""

_FORM = (
    "Write it as a JAX function (logits, context, name=default, ...) that returns the new logits: "
    "see docs/sampling.md."
)


def plan_processors(config: EngineConfig, vocab: int, max_len: int) -> tuple[UserFunction, ...]:
    given = config.logits_processors or ()
    return tuple(
        _checked(each, vocab, max_len) for each in ([given] if isinstance(given, str) else given)
    )


def arguments_for(functions: tuple[UserFunction, ...], extra_args: Mapping[str, Any]) -> Arguments:
    """Raises `RequestError`."""
    known = [name for function in functions for name in function.defaults]
    for name in extra_args:
        if name not in known:
            remedy = suggest(name, known) if known else "Give LLM one in logits_processors."
            raise RequestError(
                f"extra_args has {name!r:.80}, which no logits processor takes. {remedy}"
            )
    return tuple(
        {
            name: _like(default, name, extra_args[name]) if name in extra_args else default
            for name, default in function.defaults.items()
        }
        for function in functions
    )


def _checked(given: Any, vocab: int, max_len: int) -> UserFunction:
    name = given if isinstance(given, str) else getattr(given, "__name__", f"{given!r:.80}")
    logits, count = jax.ShapeDtypeStruct((vocab,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    context = LogitsContext(*jax.tree.leaves([count.update(shape=(max_len,)), count, count]))
    try:
        function = pkgutil.resolve_name(given) if isinstance(given, str) else given
        if inspect.isclass(function):
            raise TypeError("it is a class, like vLLM's, which runs on the host between steps")
        defaults = _defaults(function)
        with jax.enable_x64(False):
            result = jax.eval_shape(function, logits, context, **defaults)
        if getattr(result, "shape", None) != logits.shape:
            raise TypeError(f"it returns {result!r:.80}, and not an array of shape {logits.shape}")
    except Exception as error:  # Users' code can raise anything.
        reason = str(error).partition("\n")[0][:300]
        raise SetupError(f"Cannot use the logits processor {name} ({reason}). {_FORM}") from error
    return UserFunction(function, defaults)


def _defaults(function: Any) -> dict[str, np.ndarray]:
    """What `functools.partial` has set stays a Python value, such as a shape needs."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    defaults = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[2:]:
        if name not in fixed:
            if (default := np.asarray(parameter.default)).dtype.kind not in "bif":
                raise TypeError(f"its parameter {name} needs a number or an array as its default")
            defaults[name] = default.astype({"b": "?", "i": "i4", "f": "f4"}[default.dtype.kind])
    return defaults


def _like(default: np.ndarray, name: str, value: Any) -> np.ndarray:
    """A shorter list takes the place of the default's first entries."""
    result = default.copy()
    try:
        given = np.asarray(value)
        place = result[: len(given)] if given.ndim == default.ndim == 1 else result
        if given.shape != place.shape:
            raise ValueError(given.shape)
        if given.size:
            np.copyto(place, given, "same_kind")
        if default.dtype.kind == "i" and (place != given).any():
            raise ValueError("overflow")
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"extra_args has {name}={value!r:.80}. Give what its default is: {default.dtype} of "
            f"shape {default.shape}."
        ) from error
    return result
