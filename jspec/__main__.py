"""The `jspec` command."""

import importlib
import sys
from collections.abc import Sequence

from jspec import __version__
from jspec.loader.hf import keep_torch_out

_COMMANDS = {
    "generate": ("jspec.generate", "answer prompts"),
    "merge": ("jspec.cli.merge", "join the outputs of a batch job's shards"),
    "serve": ("jspec.cli.serve", "serve a model with OpenAI's API"),
    "convert": ("jspec.cli.convert", "write a model as an Orbax checkpoint"),
    "train": ("jspec.cli.train", "train a drafter for a model"),
    "tune": ("jspec.cli.tune", "find the fastest kernel sizes for this GPU or TPU"),
    "bench": ("jspec.bench.command", "time plain decoding, speculation and transformers"),
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        if argv is None and name != "bench":  # The process is jspec's own.
            keep_torch_out()
        return int(importlib.import_module(_COMMANDS[name][0]).main(rest))
    if name == "--version":
        print(f"jspec {__version__}")
        return 0
    asked = name in ("-h", "--help")
    lines = [f"  {command:<10}{purpose}" for command, (_, purpose) in _COMMANDS.items()]
    print(
        "usage: jspec COMMAND [--help]", *lines, sep="\n", file=sys.stdout if asked else sys.stderr
    )
    return 0 if asked else 2


if __name__ == "__main__":
    sys.exit(main())
