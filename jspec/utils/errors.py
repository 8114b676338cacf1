"""What jspec raises when it refuses something. Messages give the cause and the remedy."""

import contextlib
import re
from collections.abc import Iterator


class JspecError(Exception):
    """The base of every refusal."""


class SetupError(JspecError, ValueError):
    """The arguments, checkpoints or hardware cannot work together."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n- ".join([f"{len(self.args)} problems:", *self.args])


class RequestError(JspecError, ValueError):
    """A prompt or its sampling options cannot be served."""


@contextlib.contextmanager
def in_keywords() -> Iterator[None]:
    """For a function that does a command's work: its refusals name keywords, and not flags."""
    try:
        yield
    except JspecError as error:
        flag = re.compile(r"(?<!\S)--([a-z][a-z-]+)")
        error.args = tuple(flag.sub(lambda m: m[1].replace("-", "_"), str(a)) for a in error.args)
        raise
