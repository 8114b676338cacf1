"""The text side of a checkpoint: its tokenizer, end tokens and sampling defaults."""

from dataclasses import dataclass
from typing import Any

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SamplingParams
from jspec.convert import Repository, open_repository
from jspec.loader.hf import read_tokenizer
from jspec.loader.model import text_setting
from jspec.utils.errors import RequestError, SetupError

Tokenizer = Any  # A transformers tokenizer.

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]


def plan_text(config: EngineConfig, repository: Repository, model_config: dict[str, Any]) -> Text:
    tokenizer = None
    if not config.skip_tokenizer_init:
        home, home_config = repository, model_config
        if config.tokenizer is not None:
            home = open_repository(config.tokenizer, None, config.download_dir)
            home_config = home.read_json("config.json") or {}
        tokenizer = load_tokenizer(home, home_config, config.trust_remote_code)
        if tokenizer is None and (config.tokenizer or config.load_format != "dummy"):
            raise SetupError(
                f"{home.name} has no tokenizer (none of {', '.join(_VOCABULARY_FILES)}). Name one "
                "with `tokenizer`, or set skip_tokenizer_init=True and pass token ids."
            )

    generation = repository.read_json("generation_config.json") or {}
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
        raise SetupError(f"Correct {repository.name}'s generation_config.json: {error}") from error
    return Text(tokenizer, frozenset(checked.stop_token_ids or ()), defaults)


def load_tokenizer(
    repository: Repository, config: dict[str, Any], trust_remote_code: bool
) -> Tokenizer | None:
    """None if the repository has none: transformers would make up an empty one."""
    settings = repository.read_json("tokenizer_config.json") or {}
    if not any(map(repository.has, _VOCABULARY_FILES)) and "auto_map" not in settings:
        return None
    try:
        return read_tokenizer(repository.folder, config, trust_remote_code)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        reason = " ".join(str(error).split())[:300]
        raise SetupError(
            f"Cannot load the tokenizer of {repository.name} ({reason}). Download its files "
            "again, or name another with `tokenizer`."
        ) from error
