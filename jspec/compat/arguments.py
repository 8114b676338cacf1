"""The keywords of `LLM` as an object, and as flags of a script's own parser."""

import argparse
import dataclasses
import sys
from typing import Any, Self

from jspec.api.config.engine import ENGINE_KEYS, EngineConfig
from jspec.cli.flags import add_engine_options
from jspec.utils.errors import SetupError

_DEFAULTS = dict.fromkeys(sorted(ENGINE_KEYS.honoured)) | vars(EngineConfig())
_Fields: Any = dataclasses.make_dataclass("_Fields", list(_DEFAULTS), init=False, repr=False)


class EngineArgs(_Fields):  # type: ignore[misc]
    """`LLM` takes its `vars`, or its `dataclasses.asdict`."""

    def __init__(self, model: str | None = None, **options: Any) -> None:
        kept, problems = ENGINE_KEYS.sort({"model": model, **options})
        if problems:
            raise SetupError(*problems)
        self.__dict__.update(_DEFAULTS | kept)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_engine_options(parser)
        parser.set_defaults(**_DEFAULTS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{key: value for key, value in vars(args).items() if key in ENGINE_KEYS.known})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A flag may be written with underscores for its dashes."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def dashed(word: str) -> str:
            flag, equals, value = word.partition("=")
            known = flag.replace("_", "-")
            return known + equals + value if known in self._option_string_actions else word

        words = map(dashed, sys.argv[1:] if args is None else args)
        return super().parse_known_args(list(words), namespace)
