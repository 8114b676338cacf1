class CheckpointError(Exception):
    """A checkpoint cannot be read. The message gives the cause and the remedy."""
