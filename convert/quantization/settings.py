"""Checked access to a quantisation config, which is JSON that anyone may have edited."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jspec.convert.errors import CheckpointError

USE_ANOTHER = (
    "Use the unquantised model, or a copy in a format that docs/quantization.md lists as read."
)


@dataclass(frozen=True)
class QuantizationConfig:
    """A JSON object. A null counts as absent, and several keys are one setting's spellings."""

    values: dict[str, Any]
    source: str
    model_dtype: str
    """The unquantised model's, in which some quantisers store their scales."""

    def get(self, *keys: str) -> Any:
        return self.values.get(self._spelling(keys))

    def choice(self, *keys: str, among: Sequence[Any], default: Any = None) -> Any:
        """The member of `among` that is set, whatever its case."""
        value = default if self.get(*keys) is None else self.get(*keys)
        for option in among:
            if type(value) is type(option) and str(value).lower() == str(option).lower():
                return option
        handled = ", ".join(json.dumps(option) for option in among if option is not None)
        raise self.unsupported(self._spelling(keys), f"jspec reads only {handled}")

    def flag(self, key: str, default: bool) -> bool:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, bool):
            raise self.malformed(key, "true or false")
        return value

    def group_size(self, *keys: str) -> int | None:
        """None stands for a whole row, which configs write as -1."""
        value = self.get(*keys)
        if type(value) is not int or (value < 1 and value != -1):
            raise self.malformed(self._spelling(keys), "a positive integer or -1")
        return None if value == -1 else value

    def block(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.malformed(key, "two positive integers")

    def names(self, *keys: str) -> list[str]:
        value = [] if self.get(*keys) is None else self.get(*keys)
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.malformed(self._spelling(keys), "a list of module names")
        return value

    def section(self, *keys: str) -> "QuantizationConfig":
        value = {} if self.get(*keys) is None else self.get(*keys)
        if not isinstance(value, dict):
            raise self.malformed(self._spelling(keys), "an object")
        return replace(self, values=value)

    def regex(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise CheckpointError(
                f"{self.source} picks modules by {pattern[:200]!r}, which is not a regular "
                f"expression ({error}). Correct it, or download it again."
            ) from error

    def unsupported(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._quote(key)}, but {reason}. {USE_ANOTHER}")

    def malformed(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self._quote(key)}, but it must be {expected}. Correct it, or download it again."
        )

    def _spelling(self, keys: Sequence[str]) -> str:
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def _quote(self, key: str) -> str:
        if self.get(key) is None:
            return f"{self.source} does not set {key}"
        text = json.dumps(self.get(key))
        return f"{self.source} sets {key} to {text if len(text) < 80 else text[:76] + ' ...'}"
