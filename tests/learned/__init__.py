"""Tiny learned drafters in every published layout, and oracles for their draft logits."""

from tests.learned.checkpoints import describe, save
from tests.learned.layouts import LAYOUTS
from tests.learned.packaged import Packaged, load_with_speculators
from tests.learned.restated import Restated

__all__ = ["LAYOUTS", "Packaged", "Restated", "describe", "load_with_speculators", "save"]
