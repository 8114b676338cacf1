"""The text side of a checkpoint: its tokenizer, end tokens and sampling defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SamplingParams
from jspec.convert import Repository
from jspec.loader.hf import read_tokenizer
from jspec.loader.model import text_setting
from jspec.loader.tiktoken import find_ranks
from jspec.utils.errors import RequestError, SetupError

Tokenizer = Any  # A transformers tokenizer.

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEMPLATES = {"deepseek_v4": "deepseek_v4", "qwen4": "qwen4", "qwen4_moe": "qwen4"}
"""Files in `templates`, for the types whose checkpoints have a program in place of a template."""
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_GENERATION_KEYS = *_SAMPLING_KEYS, "do_sample", "eos_token_id"


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]


def plan_text(config: EngineConfig, repository: Repository, model_config: dict[str, Any]) -> Text:
    tokenizer = None
    if not config.skip_tokenizer_init:
        home = tokenizer_home(config, repository)
        home_config = model_config if home is repository else home.read_json("config.json") or {}
        tokenizer = load_tokenizer(home, home_config, config.trust_remote_code)
        if tokenizer is None and (config.tokenizer or config.load_format != "dummy"):
            raise SetupError(
                f"{home.name} has no tokenizer (none of {', '.join(_VOCABULARY_FILES)}). Name one "
                "with `tokenizer`, or set skip_tokenizer_init=True and pass token ids."
            )
    if config.chat_template is not None:
        if tokenizer is None:
            raise SetupError("chat_template needs a tokenizer. Load one, or leave it out.")
        tokenizer.chat_template = read_template(config.chat_template)

    generation = _generation_config(config, repository)
    ends = generation.get("eos_token_id", text_setting(model_config, "eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        checked = SamplingParams(
            stop_token_ids=[end for end in ends if end is not None], **defaults
        )
    except RequestError as error:
        source = repository.name if config.generation_config == "auto" else config.generation_config
        also = ", or override_generation_config" * bool(config.override_generation_config)
        raise SetupError(f"Correct {source}'s generation_config.json{also}: {error}") from error
    return Text(tokenizer, frozenset(checked.stop_token_ids or ()), defaults)


def tokenizer_home(config: EngineConfig, model: Repository) -> Repository:
    if config.tokenizer is None and config.tokenizer_revision is None:
        return model
    return config.open(config.tokenizer or model.name, config.tokenizer_revision)


def read_template(given: str) -> str:
    """`given` is a template, or the name of a file with one."""
    try:
        return given if "{" in given else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"Cannot read the chat template {given} ({error}). Name a Jinja file in UTF-8."
        ) from error


def named_settings(config: EngineConfig) -> dict[str, Any]:
    """What counts of the generation_config.json that is named in place of the model's."""
    if (name := config.generation_config) in ("auto", "vllm"):
        return {}
    if (settings := config.open(name).read_json("generation_config.json")) is None:
        raise SetupError(f"{name} has no generation_config.json. Name a folder with one.")
    return {key: settings[key] for key in _GENERATION_KEYS if key in settings}


def _generation_config(config: EngineConfig, model: Repository) -> dict[str, Any]:
    """The model's end tokens hold unless others are named."""
    settings = model.read_json("generation_config.json") or {}
    if config.generation_config != "auto":
        ends = {key: settings[key] for key in settings.keys() & {"eos_token_id"}}
        settings = ends | named_settings(config)
    changes = dict(config.override_generation_config or {})
    if unknown := [key for key in changes if key not in _GENERATION_KEYS]:
        raise SetupError(
            f"override_generation_config cannot set {unknown[0]!r:.80}. Set that for each request, "
            f"or use one of: {', '.join(_GENERATION_KEYS)}."
        )
    return settings | ({"do_sample": True} if "temperature" in changes else {}) | changes


def load_tokenizer(
    repository: Repository, config: dict[str, Any], trust_remote_code: bool
) -> Tokenizer | None:
    """None if the repository has none: transformers would make up an empty one."""
    settings = repository.read_json("tokenizer_config.json") or {}
    has_files = any(map(repository.has, _VOCABULARY_FILES)) or find_ranks(repository.folder, config)
    if not has_files and "auto_map" not in settings:
        return None
    try:
        tokenizer = read_tokenizer(repository.folder, config, trust_remote_code)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        reason = " ".join(str(error).split())[:300]
        raise SetupError(
            f"Cannot load the tokenizer of {repository.name} ({reason}). Download its files "
            "again, or name another with `tokenizer`."
        ) from error
    name = _TEMPLATES.get(str(config.get("model_type")).removesuffix("_text"))
    if name and not tokenizer.chat_template:
        template = Path(__file__).with_name("templates") / f"{name}.jinja"
        tokenizer.chat_template = template.read_text("utf-8")
    return tokenizer
