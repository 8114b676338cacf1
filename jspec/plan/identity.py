"""What a model is, whatever its name, so that work begun with one is not finished with another."""

import json
from typing import Any

from jspec.api.config import EngineConfig
from jspec.convert.fingerprint import tokenizer_fingerprint, weights_fingerprint
from jspec.loader.tokenizer import read_template, tokenizer_home
from jspec.methods.learned import open_target
from jspec.utils.problems import as_setup_error

WEIGHTS, TOKENIZER = "weights_fingerprint", "tokenizer_fingerprint"
CHANGES = {WEIGHTS: "other weights or configs", TOKENIZER: "another tokenizer or chat template"}
_ALTERATIONS = """chat_template_content_format generation_config hf_overrides logits_processors
    logprobs_mode override_generation_config""".split()


def identify(config: EngineConfig) -> dict[str, Any]:
    """The target's fingerprints, and the options that alter it. No weights are downloaded."""
    usual = EngineConfig()
    altered = {k: v for k in _ALTERATIONS if (v := getattr(config, k)) and v != getattr(usual, k)}
    if config.chat_template is not None:
        altered["chat_template"] = read_template(config.chat_template)
    named = json.dumps(altered, default=lambda f: getattr(f, "__name__", type(f).__name__))
    return _fingerprints(config) | json.loads(named)


def _fingerprints(config: EngineConfig) -> dict[str, str]:
    with as_setup_error():
        _, repository = open_target(config)
        weights = weights_fingerprint(repository, config.load_format)
        if config.skip_tokenizer_init:
            return {WEIGHTS: weights}
        repository = tokenizer_home(config, repository)
        return {WEIGHTS: weights, TOKENIZER: tokenizer_fingerprint(repository)}
