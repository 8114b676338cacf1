"""Tells a running command from what a killed one left: a lock ends when its process does."""

import fcntl

from jspec.utils.errors import SetupError


def lock(descriptor: int, refusal: str) -> None:
    """Until that file or folder is closed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(refusal) from None
    except OSError as error:
        raise SetupError(
            f"The output cannot be locked ({error.strerror}), so a second command could spoil it. "
            "Write to another file system, or mount this one with locks."
        ) from error
