"""What a model is, whatever its name, so that work begun with one is not finished with another."""

from jspec.api.config import EngineConfig
from jspec.convert import open_repository
from jspec.convert.fingerprint import tokenizer_fingerprint, weights_fingerprint
from jspec.methods.learned import open_target
from jspec.utils.problems import as_setup_error

WEIGHTS, TOKENIZER = "weights_fingerprint", "tokenizer_fingerprint"
CHANGES = {WEIGHTS: "other weights or configs", TOKENIZER: "another tokenizer or chat template"}


def identify(config: EngineConfig) -> dict[str, str]:
    """The target's fingerprints. No weights are downloaded."""
    with as_setup_error():
        _, repository = open_target(config)
        weights = weights_fingerprint(repository, config.load_format)
        if config.skip_tokenizer_init:
            return {WEIGHTS: weights}
        if config.tokenizer is not None:
            repository = open_repository(config.tokenizer, None, config.download_dir)
        return {WEIGHTS: weights, TOKENIZER: tokenizer_fingerprint(repository)}
