"""What jspec raises when it refuses something. Messages give the cause and the remedy."""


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
