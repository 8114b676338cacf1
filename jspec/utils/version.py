"""The version, apart from `jspec` itself so that any folder can import it."""

__version__ = "0.4.1"
