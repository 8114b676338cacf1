"""Ways to guess tokens: one file per method, behind the interface in `base`."""

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal

__all__ = ["DraftContext", "Drafter", "Observation", "Proposal"]
