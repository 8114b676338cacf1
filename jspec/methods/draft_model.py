"""A draft model, with the target's tokenizer or another."""

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.convert import (
    Repository,
)
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.translated import TranslatedDraftModel
from jspec.layers import Placement
from jspec.loader.model import build_model, read_config
from jspec.loader.tokenizer import load_tokenizer
from jspec.loader.weights import plan_weights
from jspec.methods.base import DrafterPlan, Target
from jspec.methods.vocabulary import Translation, first_difference, translate
from jspec.utils.console import notice
from jspec.utils.errors import SetupError
from jspec.utils.problems import Problems


def plan_draft_model(
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target | None,
) -> DrafterPlan:
    name, model_config = repository.name, read_config(repository)
    model = build_model(name, model_config, place)
    problems = Problems()
    limit = min(model.max_positions, speculative.max_model_len or model.max_positions)
    drafter = DraftModel(model, limit)
    with problems.collect():
        if target is not None and target.tokenizer is not None:
            own = load_tokenizer(repository, model_config, config.trust_remote_code)
            if own is not None and (difference := first_difference(target.tokenizer, own, name)):
                sizes = target.model.vocab_size, model.vocab_size
                translation = translate(target.tokenizer, own, sizes)
                _check_translation(
                    translation, f"{name} has another tokenizer", difference, speculative
                )
                drafter = TranslatedDraftModel(model, limit, *translation)
        elif target is not None and speculative.use_heterogeneous_vocab:
            raise SetupError("use_heterogeneous_vocab needs the target's tokenizer. Load it.")
    with problems.collect():
        weights = plan_weights(
            model, repository, config.load_format, speculative.quantization, place
        )
    problems.refuse_if_any()
    suspects = "it is of another family than the target, or uses another tokenizer or chat template"
    return DrafterPlan(name, drafter, model, weights, suspects=suspects)


def _check_translation(
    translation: Translation, subject: str, difference: str, speculative: SpeculativeConfig
) -> None:
    if speculative.use_heterogeneous_vocab is False:
        raise SetupError(
            f"The drafter {subject} than the target: {difference}. Use a draft model of the "
            "target's family, or leave out use_heterogeneous_vocab=False."
        )
    if speculative.use_heterogeneous_vocab is None:
        notice(
            f"The drafter {subject} than the target: {difference}. It will draft the "
            f"{translation.shared.sum():,} tokens that they share. Output is unaffected."
        )
