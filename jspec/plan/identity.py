"""What a model is, whatever its name, so that work begun with one is not finished with another."""

import json
from typing import Any

from jspec.api.config import EngineConfig
from jspec.convert.fingerprint import tokenizer_fingerprint, weights_fingerprint
from jspec.convert.peft import adapter_digest, read_adapter
from jspec.loader.tokenizer import named_settings, read_template, tokenizer_home
from jspec.methods.learned import open_target
from jspec.utils.problems import as_setup_error

WEIGHTS, TOKENIZER = "weights_fingerprint", "tokenizer_fingerprint"
CHANGES = {WEIGHTS: "other weights or configs", TOKENIZER: "another tokenizer or chat template"}
GENERATION = "generation_config.json"
"""The key for the settings in the one that `generation_config` names."""
_ALTERATIONS = """chat_template_content_format generation_config hf_overrides logits_processors
    logprobs_mode override_generation_config""".split()


def identify(config: EngineConfig) -> dict[str, Any]:
    """The target's fingerprints, and the options that alter it. No weights are downloaded."""
    usual = EngineConfig()
    altered = {k: v for k in _ALTERATIONS if (v := getattr(config, k)) and v != getattr(usual, k)}
    if config.chat_template is not None:
        altered["chat_template"] = read_template(config.chat_template)
    if config.generation_config not in ("auto", "vllm"):
        with as_setup_error():
            altered[GENERATION] = named_settings(config)
    named = json.dumps(altered, default=lambda f: getattr(f, "__name__", type(f).__name__))
    return _fingerprints(config) | json.loads(named)


def _fingerprints(config: EngineConfig) -> dict[str, Any]:
    with as_setup_error():
        config, repository = open_target(config)
        found = {WEIGHTS: weights_fingerprint(repository, config.load_format), **_adapters(config)}
        if config.skip_tokenizer_init:
            return found
        repository = tokenizer_home(config, repository)
        return found | {TOKENIZER: tokenizer_fingerprint(repository)}


def _adapters(config: EngineConfig) -> dict[str, Any]:
    def digest(path: str) -> str:
        return adapter_digest(read_adapter(config.open(path))).hex()[:16]

    named = {name: digest(path) for name, path in config.named_adapters.items()}
    default = config.default_lora and (
        named.get(config.default_lora) or digest(config.default_lora)
    )
    return {k: v for k, v in (("lora_modules", named), ("default_lora", default)) if v}
