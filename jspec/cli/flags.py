"""What the commands share: flags made from the option classes, and how they end."""

import argparse
import dataclasses
import json
import os
import secrets
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from jspec.api.config import EngineConfig
from jspec.api.config.engine import ENGINE_KEYS
from jspec.api.config.options import alternatives, suggest
from jspec.api.config.speculative import DEFAULT_DRAFTS, SPECULATIVE_KEYWORDS, gather_keys
from jspec.cli.dotted import set_key
from jspec.convert import is_drafter, open_repository
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.problems import as_setup_error

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHORT = {
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
}
_SWITCHES = (
    "async_",
    "disable_",
    "enable_",
    "enforce_",
    "fully_",
    "language_model_only",
    "skip_",
    "use_",
)
_OWN_PARSING: dict[str, dict[str, Any]] = {
    "lora_modules": {"action": "extend", "nargs": "+", "metavar": "NAME=FOLDER"},
    "device_ids": {"type": lambda ids: [*map(_number_or_text, ids.split(","))], "metavar": "0,1"},
}
_SPECULATIVE_HELP = {
    "spec_model": "a drafter's name or folder",
    "spec_method": "ngram, suffix, mtp or custom_class; others are inferred from --spec-model",
    "spec_tokens": f"drafts per round (default: a learned drafter's own, or {DEFAULT_DRAFTS})",
    "spec_learning_share": "let the drafter keep learning, in this share of the time, such as 0.05",
}


class Parser(argparse.ArgumentParser):
    """Flags take dashes or underscores. Those not given are left out of the result."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        words = list(sys.argv[1:] if argv is None else argv)
        end = words.index("--") if "--" in words else len(words)
        plain, dotted, flags = [], [], iter(words[:end])
        for word in flags:
            flag, equals, value = word.partition("=")
            flag, _, path = flag.partition(".")
            if " " in flag + path or not (flag.startswith("--") or flag in _SHORT.values()):
                plain.append(word)
            elif not path:
                plain.append(self._known(flag) + equals + value)
            else:
                dotted.append((self._known(flag), path, value if equals else next(flags, None)))
        parse = self.parse_args if words[end:] else self.parse_intermixed_args
        given = vars(parse([*plain, *words[end:]]))
        for setting in dotted:
            self._set_key(given, *setting)
        return given

    def _known(self, flag: str) -> str:
        if (flag := flag.replace("_", "-")) not in self._option_string_actions:
            self.error(f"There is no flag {flag}. {suggest(flag, self._option_string_actions)}")
        return flag

    def _set_key(self, given: dict[str, Any], flag: str, path: str, word: str | None) -> None:
        action = self._option_string_actions[flag]
        if action.metavar != "JSON" and not (action.help == argparse.SUPPRESS and action.type):
            self.error(f"{flag} takes no JSON, and so has no key {path}.")
        if word is None or word.startswith("--"):
            self.error(f"{flag}.{path} needs a value.")
        try:
            given[action.dest] = set_key(given.get(action.dest, {}), path.split("."), word)
        except ValueError as error:
            self.error(f"Cannot set {flag}.{path}: {error}.")

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} See {self.prog} --help.")

    def add_fields(self, title: str, cls: type, skip: Collection[str] = ()) -> Any:
        return _add_fields(self.add_argument_group(title), cls, skip)

    def add_engine_flags(self) -> None:
        add_engine_options(self).add_argument(
            "--no-speculation", action="store_true", help="run the default model without a drafter"
        )

    def add_hidden_switch(self, name: str) -> None:
        _add(self, name, action=argparse.BooleanOptionalAction)


def add_engine_options(parser: argparse.ArgumentParser) -> Any:
    """A flag for each keyword of `LLM`. Returns their group."""
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    _add_fields(group, EngineConfig, ())
    for name in SPECULATIVE_KEYWORDS:
        _add(group, name, type=_number_or_text, help=_SPECULATIVE_HELP.get(name))
    # vLLM's other flags are understood, so that each gets its own notice or refusal.
    for name in (*ENGINE_KEYS.meaningless, *ENGINE_KEYS.unsupported):
        if name.startswith(_SWITCHES) or "_disable_" in name:
            _add(group, name, action=argparse.BooleanOptionalAction)
        else:
            _add(group, name, type=_number_or_text)
    return group


def _add_fields(group: Any, cls: type, skip: Collection[str]) -> Any:
    for field in dataclasses.fields(cls):
        if field.name not in skip:
            parsing = _OWN_PARSING.get(field.name) or _parsing(field.type)
            _add(group, field.name, help=field.metadata["help"], **parsing)
    return group


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _add(group: Any, name: str, help: str | None = None, **options: Any) -> None:
    flags = [f"--{name.replace('_', '-')}", *([_SHORT[name]] if name in _SHORT else [])]
    group.add_argument(*flags, help=help or argparse.SUPPRESS, **options)


def _parsing(annotation: Any) -> dict[str, Any]:
    kinds = [kind for kind in alternatives(annotation) if kind is not type(None)]
    if kinds == [bool]:
        return {"action": argparse.BooleanOptionalAction}
    if Sequence in kinds:
        if str in kinds:  # One to a flag, or it would swallow the prompt.
            return {"action": "append", "metavar": "TEXT"}
        return {"action": "extend", "nargs": "+", "type": int, "metavar": "ID"}
    if Mapping in kinds:
        return {"type": json.loads, "metavar": "JSON"}
    if any(map(dataclasses.is_dataclass, kinds)):  # Its own check reads the text.
        return {"metavar": "JSON"}
    if int in kinds or float in kinds:
        return {"type": _number_or_text, "metavar": "N"}
    if all(isinstance(kind, str) for kind in kinds):
        return {"metavar": "|".join(kinds)}
    return {"metavar": "TEXT"}


def _number_or_text(word: str) -> int | float | str:
    """The option's own check says what is wrong with text where a number belongs."""
    try:
        return int(word) if word.lstrip("-").isdecimal() else float(word)
    except ValueError:
        return word


def fresh_seed() -> int:
    """For a command without `--seed`. It is small enough for any reader of JSON."""
    return secrets.randbits(53)


def engine_keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `LLM`. Without `--model`, the default target and its drafter."""
    keywords = {name: value for name, value in flags.items() if name in ENGINE_KEYS.known}
    separate = {name: keywords.pop(name) for name in SPECULATIVE_KEYWORDS if name in keywords}
    speculative = gather_keys(keywords.pop("speculative_config", None), separate)
    if flags.get("no_speculation"):
        if speculative:
            raise SetupError("--no-speculation contradicts the drafter's flags. Give one.")
        if "model" in keywords and _is_drafter(keywords):
            raise SetupError(
                "--no-speculation contradicts --model, which names a drafter. Name its target."
            )
    elif "model" not in keywords and not {"model", "method"} & speculative.keys():
        speculative["model"] = DEFAULT_DRAFTER
    if speculative:
        keywords["speculative_config"] = {"num_speculative_tokens": DEFAULT_DRAFTS, **speculative}
    return {"model": DEFAULT_TARGET, **keywords}


def _is_drafter(keywords: Mapping[str, Any]) -> bool:
    with as_setup_error():
        where = map(keywords.get, ("revision", "download_dir", "hf_token"))
        return is_drafter(open_repository(keywords["model"], *where).read_json("config.json") or {})


def run_command(command: Callable[[], int]) -> int:
    """The exit status. A refusal is a short message and status 2, with no traceback."""
    try:
        return command()
    except JspecError as error:
        print(f"jspec: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\njspec: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
