"""What planning any drafter takes and gives."""

from dataclasses import dataclass
from typing import Any

from jspec.api.config import SpeculativeConfig
from jspec.api.config.speculative import NEEDS_DRAFTS, DefaultDrafts
from jspec.convert import Repository
from jspec.drafters import Drafter
from jspec.drafters.learned import LearnedDrafter
from jspec.loader.tokenizer import Tokenizer
from jspec.loader.weights import Weights
from jspec.models import ALL_STREAMS, Model, StoredModule
from jspec.utils.errors import SetupError


@dataclass(frozen=True)
class Target:
    """What a drafter may have to fit."""

    repository: Repository
    config: dict[str, Any]
    model: Model
    tokenizer: Tokenizer | None = None


@dataclass(frozen=True)
class DrafterPlan:
    description: str
    drafter: Drafter
    module: StoredModule | None = None
    """The part of `drafter` that has to be loaded."""
    weights: Weights | None = None
    num_drafts: int | None = None
    """The default: what it was made for, if its checkpoint or its method says."""
    suspects: str | None = None
    """Why hardly any of its drafts might be accepted. None where that is no fault, as in lookup."""
    student: LearnedDrafter | None = None
    """If it is to keep learning: `module` as it is trained, unfused and with plain kernels."""

    @property
    def window(self) -> int:
        return self.module.window if self.module else 0

    @property
    def most_drafts(self) -> int | None:
        return self.module.most_drafts if isinstance(self.module, LearnedDrafter) else None


def refuse_inapplicable(speculative: SpeculativeConfig, method: str) -> None:
    if problems := speculative.inapplicable(method):
        raise SetupError(*problems)


def count_drafts(speculative: SpeculativeConfig | None, drafting: DrafterPlan) -> int:
    if speculative is None:
        return 0
    asked = speculative.num_speculative_tokens
    if asked is None or isinstance(asked, DefaultDrafts):
        asked = drafting.num_drafts or asked
    if asked is None:
        raise SetupError(NEEDS_DRAFTS)
    if (most := drafting.most_drafts) is not None and asked > most:
        raise SetupError(
            f"num_speculative_tokens={asked} is more than the {most} drafts that "
            f"{speculative.model} can make. Lower it, or leave it out."
        )
    if (forced := speculative.synthetic_acceptance_length or 0) > asked + 1:
        raise SetupError(
            f"synthetic_acceptance_length={forced} is more than {asked} drafts and one more token. "
            "Lower it, or raise num_speculative_tokens."
        )
    return int(asked)


def check_taps(drafter: Drafter, target: Model) -> None:
    if not all(tap in (*range(target.num_layers + 1), ALL_STREAMS) for tap in drafter.taps):
        raise SetupError(
            f"The drafter taps layers {list(drafter.taps)}, but the target has "
            f"{target.num_layers}. Use taps from 0 to {target.num_layers}."
        )


def count_nodes(speculative: SpeculativeConfig | None, drafting: DrafterPlan) -> int | None:
    """The largest tree that was asked for. None if there may be any that pay."""
    asked = speculative.tree_nodes if speculative else 0
    if asked and not drafting.drafter.branches:
        raise SetupError(
            f"{drafting.description} drafts only chains. Leave out num_tree_nodes, or have it "
            "propose trees and set branches = True."
        )
    return asked if drafting.drafter.branches else 0
