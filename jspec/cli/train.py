"""Train a drafter for a model, on its own answers to your prompts. Run it again to resume."""

import sys
from collections.abc import Sequence
from typing import Any

from jspec.cli.flags import Parser, engine_keywords, run_command
from jspec.data.source import InputOptions
from jspec.training.options import TrainConfig
from jspec.training.run import run_training
from jspec.utils.errors import SetupError


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _train(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec train", __doc__)
    parser.add_argument("--data", required=True, metavar="FILE", help="prompts, as for a batch job")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new one")
    parser.add_fields("the data", InputOptions)
    parser.add_fields("training", TrainConfig)
    parser.add_engine_flags()
    return parser


def _train(flags: dict[str, Any]) -> int:
    if "model" not in flags:
        raise SetupError("Name the model to draft for, with --model.")
    output = run_training(flags["data"], flags["output"], flags, engine_keywords(flags))
    print(f"Wrote the drafter to {output}. Name it as the model, to use it.", file=sys.stderr)
    return 0
