"""Gathers what is wrong with a set-up, so that all of it is reported at once."""

import contextlib
from collections.abc import Iterator

from jspec.convert import CheckpointError
from jspec.utils.errors import SetupError


@contextlib.contextmanager
def as_setup_error() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, PermissionError) as error:
        raise SetupError(str(error)) from error


class Problems:
    def __init__(self) -> None:
        self._found: list[str] = []

    @contextlib.contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Record a refusal, and carry on after the `with` block."""
        try:
            with as_setup_error():
                yield
        except SetupError as error:
            self._found += [f"{prefix}{problem}" for problem in error.args]

    def refuse_if_any(self) -> None:
        if self._found:
            raise SetupError(*dict.fromkeys(self._found))
